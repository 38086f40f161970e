"""What the two CUDA engines share when they launch kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from gpucg_kernels.problem import EngineError, Progress

T = TypeVar("T")


def launches(parts: Sequence[T], progress: Progress | None) -> Iterator[T]:
    """Yield the equal parts of a GPU product, waiting between them so that progress and Ctrl-C keep up."""
    import cupy

    previous = None
    for done, part in enumerate(parts):
        yield part
        if done + 1 < len(parts):
            # Waiting for the launch before the latest one keeps the device busy.
            latest = cupy.cuda.get_current_stream().record()
            if previous is not None:
                previous.synchronize()
                if progress:
                    progress(done / len(parts))
            previous = latest


@contextmanager
def engine_errors() -> Iterator[None]:
    """Compilers and drivers raise many kinds of error, and all of them mean: try the next engine."""
    try:
        yield
    except (MemoryError, EngineError):
        raise
    except Exception as error:
        raise EngineError(f"{type(error).__name__}: {str(error).strip()[-300:]}") from error
