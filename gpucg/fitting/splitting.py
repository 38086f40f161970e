"""The first stage of a fit: merge copies of rows, and draw the folds."""

from dataclasses import dataclass

from gpucg.data.copies import find_copies
from gpucg.data.folds import Fold, draw_folds, is_splitter
from gpucg.data.merging import keep_copies_together, merge_copies
from gpucg.data.rows import Data
from gpucg.fitting.settings import Settings
from gpucg.runtime.runtime import Runtime
from gpucg_kernels.arrays import Array


@dataclass(frozen=True)
class Split:
    data: Data
    folds: tuple[Fold, ...]
    places: Array | None
    """Each of the user's rows' place in `data`, if any were merged."""


def split(data: Data, settings: Settings, runtime: Runtime) -> Split:
    validates = settings.cv is not None or settings.stopping.validates or settings.solver.name == "local"
    copies = None
    if validates or settings.kernel.learns_scales:
        copies = runtime.comm.broadcast(lambda: find_copies(data.X, data.y, settings.seed))
    merged = merge_copies(data, copies, keep_rows=not settings.merges_rows)

    def draw() -> tuple[Fold, ...]:
        if copies is None or not is_splitter(settings.cv):
            return draw_folds(settings.cv, merged.data, settings.seed)
        as_given = draw_folds(settings.cv, data, settings.seed)
        return keep_copies_together(as_given, data, copies, merged, settings.seed)

    folds = runtime.decide("folds", tuple[Fold, ...], draw) if validates else ()
    return Split(merged.data, folds, merged.places)
