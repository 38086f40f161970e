"""One source of CPU threads. BLAS is held to one thread while ours run, so the two never fight over cores."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

from joblib import cpu_count
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
U = TypeVar("U")

thread_cap: ContextVar[int | None] = ContextVar("thread_cap", default=None)
"""Set where several processes divide one host's cores."""

_cores = cache(cpu_count)  # heeds CPU affinity and container quotas
_controller = cache(ThreadpoolController)
_lock, _limit = threading.Lock(), ExitStack()
_holders = 0
_busy: set[int] = set()
"""The helper threads that are at work."""


def thread_count() -> int:
    settings = (os.environ.get(name, "").split(",")[0] for name in ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"))
    limits = [_cores(), thread_cap.get(), *(int(setting) for setting in settings if setting.isdecimal())]
    return min(limit for limit in limits if limit)


@contextmanager
def serial_blas() -> Iterator[None]:
    """The limit is process-wide, so the last of several concurrent holders lifts it."""
    global _holders
    with _lock:
        if not _holders:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.close()


@contextmanager
def threaded_blas() -> Iterator[None]:
    """For one large factorisation, which only BLAS can spread over the cores."""
    with serial_blas():
        _controller().limit(limits=thread_count(), user_api="blas")
        try:
            yield
        finally:
            _controller().limit(limits=1, user_api="blas")


def in_order(function: Callable[[T], U], items: Sequence[T], threaded: bool = True) -> Iterator[U]:
    """`map` on all threads. Results keep their order, so that sums of them do not depend on timing."""
    threads = min(thread_count(), len(items)) if threaded else 1
    # Work that waits behind busy helpers stays in their queue, with its arrays, even once it is cancelled.
    if threads <= 1 or len(_busy) >= thread_count() - 1:
        yield from map(function, items)
        return
    pool, pending, submitted = _helpers(thread_count() - 1, os.getpid()), deque[Future[U]](), 0
    with serial_blas():
        try:
            for first in range(len(items)):
                while submitted < min(len(items), first + 4 * threads):
                    pending.append(pool.submit(_helping, function, items[submitted]))
                    submitted += 1
                # This thread takes back work that no helper has begun. Sleeping and waking would cost more.
                for ahead in range(len(pending)):
                    if pending[0].done():
                        break
                    if pending[ahead].cancel():
                        pending[ahead] = _done(function, items[first + ahead])
                yield pending.popleft().result()
        finally:
            wait([future for future in pending if not future.cancel()])


def _helping(function: Callable[[T], U], item: T) -> U:
    _busy.add(threading.get_ident())
    try:
        return function(item)
    finally:
        _busy.discard(threading.get_ident())


def _done(function: Callable[[T], U], item: T) -> Future[U]:
    future = Future[U]()
    try:
        future.set_result(function(item))
    except Exception as error:  # raised in its turn, so that the same error always comes first
        future.set_exception(error)
    return future


@cache
def _helpers(count: int, process: int) -> ThreadPoolExecutor:
    """Kept between calls, and shared by concurrent fits. A forked process gets its own."""
    return ThreadPoolExecutor(count, "gpucg")
