"""Small blocks of neighbouring rows.

A block of neighbours is as dense as the data, so it shows the fine structure that the full fit will see and a
uniform subsample of the same size would not. Its error stands in for the full fit's at a tiny fraction of the cost.
"""

import numpy as np

from gpucg_kernels.arrays import Array, namespace, on_device, squared_norms

LEAST_FREEDOM = 1 / 16
"""A block that uses fewer degrees of freedom per row spans too little of the target to judge a length scale by."""


class Neighbours:
    def __init__(self, points: Array) -> None:
        self.xp = namespace(points)
        self.points = points - points.mean(axis=0)
        self.half_norms = squared_norms(self.points) / 2

    def blocks(self, seed: tuple[int, ...], count: int, size: int, spread: float = 1.0) -> Array:
        """(count, size) row numbers: each block is drawn from the `spread` · `size` rows nearest a random one."""
        xp, random, rows = self.xp, np.random.default_rng(seed), len(self.points)
        size, reach = min(size, rows), min(int(size * spread), rows)
        if reach == rows:
            return xp.asarray(np.stack([random.choice(rows, size, replace=False) for _ in range(count)]))
        distances = self.half_norms - self.points[xp.asarray(random.integers(rows, size=count))] @ self.points.T
        # CuPy's partition is made for a handful of neighbours, and its sort is quick.
        order = xp.argsort(distances, axis=1) if on_device(distances) else np.argpartition(distances, reach, axis=1)
        nearest = xp.sort(order[:, :reach], axis=1)
        return nearest[:, xp.asarray(random.choice(reach, size, replace=False))]
