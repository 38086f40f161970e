"""Everything about a fit that is settled before its solver is chosen."""

import json
import math
import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import check_random_state

from gpucg.backends.devices import array_module, free_memory
from gpucg.backends.guard import Product
from gpucg.backends.routes import Route
from gpucg.fitting.data import Data
from gpucg.fitting.folds import draw_folds
from gpucg.fitting.geometry import Geometry, centre_and_scale, fences
from gpucg.fitting.journal import Entry, Journal
from gpucg.fitting.lengthscales import Search
from gpucg.fitting.neighbourhoods import Sample
from gpucg.fitting.plan import Size
from gpucg.fitting.progress import Display
from gpucg.fitting.sampling import CANDIDATES_PER_ROW, choose_rows
from gpucg.fitting.scaling import choose_geometry
from gpucg.fitting.settings import Settings, fixed_ridge, to_bytes
from gpucg.operators.inputs import find_profile
from gpucg.operators.runs import Fold, Runs
from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import Array, move
from gpucg_kernels.formulas import Profile
from gpucg_kernels.threads import thread_count

SAMPLE_VALUES = 2**23
SAMPLE_ROWS = 2**17


@dataclass
class Task:
    settings: Settings
    data: Data
    team: Communicator
    journal: Journal | None = None
    began: float = field(default_factory=time.monotonic)
    latest_product: Product | None = None
    samples: "dict[int, Task]" = field(default_factory=dict)

    def __post_init__(self) -> None:
        settings, data = self.settings, self.data
        self.xp: ModuleType = array_module(settings.backend)
        self.display = Display(bool(settings.verbose) and self.team.leads)
        self.deadline = self.began + (settings.max_time or math.inf)
        self.seed: int = self.decide(self._draw_seed)
        data.check(self.team)
        free = int(0.8 * free_memory(self.xp)) // (self.team.neighbours if self.xp is np else 1)
        # Sizes that shape the model follow the user's limit alone, since free memory varies from run to run.
        self.limit = to_bytes(settings.max_memory or 2**62)
        self.most_drawn = self.limit // 400  # NumPy may shuffle 50 row numbers for each one that it draws
        self.budget = min(self.team.gather(min(free, self.limit)))
        self.runs = self._lay_out_runs()
        variants, problems = self.runs.shape
        held, ranks, threads = self.runs.held.shape[1], self.team.shard.count, self.team.agree(thread_count())
        self.size = Size(self.runs.rows, data.X.shape[1], variants, problems, held, ranks, self.xp is not np, threads)

    def recall(self, compute: Callable[[], Entry]) -> Entry:
        return self.journal.recall(compute) if self.journal else compute()

    def decide(self, decision: Callable[[], Any]) -> Any:
        """A choice that may depend on timing. All ranks take the leader's, and a resumed fit the recorded one."""
        return json.loads(str(self.recall(lambda: {"json": np.array(json.dumps(self.team.agree(decision())))})["json"]))

    @cached_property
    def profile(self) -> Profile | None:
        kernel = self.kernel
        return None if kernel == "precomputed" else find_profile(kernel, self.settings.degree, self.settings.coef0)

    @property
    def kernel(self) -> str | Profile:
        return self._learned[0] if self.settings.kernel == "auto" else self.settings.kernel

    @property
    def geometry(self) -> Geometry:
        return self._learned[2]

    @property
    def learned_ridge(self) -> float | None:
        return self._learned[1] or None

    @cached_property
    def sample(self) -> Sample:
        """Rows outside the first fold, as the kernel sees them."""
        return replace(self._raw[1], x=self.geometry(self._raw[1].x))

    @cached_property
    def points(self) -> Array:
        """All rows, labelled and not, as the kernel sees them."""
        parts = [self.geometry(move(X, self.xp)) for X in (self.data.X, self.data.unlabelled) if X is not None]
        return parts[0] if len(parts) == 1 else self.xp.concatenate(parts)

    def points_at(self, rows: Array) -> Array:
        return self.geometry(self.data.take(rows, self.xp).x)

    def product(self, x: Array, z: Array | None, precision: str, route: Route | None = None, **more: Any) -> Product:
        assert self.profile is not None
        return Product(x, z, self.profile, 1.0, self.settings.backend, precision, route, **more)

    def full_product(self, precision: str, route: Route | None = None) -> Product:
        """This rank's share of the product with all rows. The planner's is kept for the solver."""
        if not (self.latest_product and self.latest_product.route == route and self.team.shard.count == 1):
            self.latest_product = self.product(self.points, None, precision, route, shard=self.team.shard)
        return self.latest_product

    def sampled(self, count: int, team: Communicator) -> "Task":
        """This fit on a sample of `count` rows that `team` agrees on, or with 0 on all. It keeps the geometry."""
        if not count:
            return self
        if count not in self.samples or team.shard.count > 1:
            rows, folds = team.decide(lambda: self._choose_rows(count))
            task = copy(self)
            vars(task).pop("points", None)
            task.data, task.latest_product, task.samples = self.data.subset(rows), None, {}
            task.runs = replace(self.runs, y=task.data.y, weight=task.data.unit_weight, folds=folds)
            task.size = replace(self.size, rows=len(rows), held=task.runs.held.shape[1])
            self.samples = {count: task}
        return self.samples[count]

    def _choose_rows(self, count: int) -> tuple[Array, tuple[Fold, ...]]:
        candidates = self.data.draw(self.seed, max(count, min(CANDIDATES_PER_ROW * count, self.most_drawn)))
        return choose_rows(candidates, count, self.points_at, self.runs.folds, self.seed)

    def _draw_seed(self) -> int:
        state = self.settings.random_state
        return int(state if isinstance(state, (int, np.integer)) else check_random_state(state).randint(2**31)) % 2**32

    def _lay_out_runs(self) -> Runs:
        settings, data = self.settings, self.data
        weight = data.unit_weight
        validates = settings.stopping == "auto" and not fixed_ridge(settings)
        folds: tuple[Fold, ...] = ()
        if validates or settings.cv is not None:
            entry = self.recall(lambda: self.team.agree(self._draw_folds(weight)))
            folds = tuple(Fold(entry[f"held{i}"], entry[f"excluded{i}"]) for i in range(len(entry) // 2))
        offset = data.mean_target(self.team) if settings.standardize else np.zeros(data.y.shape[1])
        unlabelled = 0 if data.unlabelled is None else len(data.unlabelled)
        padded = (False,) if not unlabelled else (False, True) if validates and folds else (True,)
        return Runs(self.xp, data.y, offset, weight, folds, unlabelled, padded)

    def _draw_folds(self, weight: Array | None) -> Entry:
        classes = isinstance(self.settings, ClassifierMixin)
        folds = draw_folds(self.settings.cv, self.data.y, self.data.groups, weight, self.seed, classes)
        return {f"{name}{i}": rows for i, fold in enumerate(folds) for name, rows in vars(fold).items()}

    @cached_property
    def _raw(self) -> tuple[Sample, Sample]:
        """A sample for the scaling, and the part of it to learn from, whose targets are standardised."""
        values = min(SAMPLE_VALUES, self.limit // 160)
        xp, rows = self.xp, self.data.draw(self.seed, min(SAMPLE_ROWS, max(values // self.size.features, 4096)))
        everything = self.data.take(rows, xp)
        if self.team.leads:
            self.data.warn_of_outliers(everything.y)
        own = everything[xp.asarray(self.data.learnable(rows, self.runs.folds))]
        centre, scale = map(xp.asarray, centre_and_scale(own.y, own.weight))
        y = (xp.clip(own.y, *fences(own.y)) - (centre if self.settings.standardize else 0)) / scale
        return everything, Sample(own.x, y, own.weight / own.weight.mean())

    @cached_property
    def _learned(self) -> tuple[str, float, Geometry]:
        if self.settings.kernel == "precomputed":
            return "precomputed", 0.0, Geometry(np.zeros(0), np.ones(0), np.ones(0))
        entry = dict(self.recall(lambda: self.team.agree(self._learn())))
        return str(entry.pop("kernel")), float(entry.pop("ridge")), Geometry(**entry)

    def _learn(self) -> Entry:
        deadline = self.began + (self.deadline - self.began) / 4
        search = Search(self.size.rows, self.seed, self.team, deadline)
        profile, geometry, ridge = choose_geometry(self.settings, *self._raw, search)
        arrays = {name: value for name, value in vars(geometry).items() if value is not None}
        return {"kernel": np.array(getattr(profile, "__name__", "")), "ridge": np.array(ridge or 0.0), **arrays}
