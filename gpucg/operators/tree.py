"""A tree of planes that divides space into overlapping cells.

A point's *excess* over a cell is its distance past the farthest of the cell's planes. It is negative inside the cell.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np

from gpucg.runtime.records import Axes
from gpucg_kernels.arrays import Array

OVERLAP = 0.3
"""A cell also takes this many of the nearest rows outside it for each row inside."""
AXIS_ROWS = 512
POWER_STEPS = 8


class Visit(NamedTuple):
    """The points that are in or near one cell."""

    cell: int
    rows: Array
    excess: Array


@dataclass(frozen=True)
class Tree:
    """Node 0 is the root. A point goes to a node's second child if `direction` · point exceeds its `threshold`."""

    directions: Annotated[Array, Axes("np")]
    thresholds: Annotated[Array, Axes("n")]
    children: Annotated[Array, Axes("nc")]
    """Both are 0 at a leaf."""
    margins: Annotated[Array, Axes("n")]
    """The excess up to which a node takes rows. No child's is more than its parent's."""

    def __post_init__(self) -> None:
        later = self.children > np.arange(len(self.children))[:, None]
        sound = (later & (self.children < len(self.children))).all(axis=1) | ~self.children.any(axis=1)
        if not (sound.all() and (self.margins > 0).all()):
            raise ValueError("its tree is malformed")

    @property
    def leaves(self) -> list[int]:
        return list(map(int, np.flatnonzero(self.children[:, 0] == 0)))

    def visits(self, points: Array, reach: float = 1.0) -> Iterator[Visit]:
        """The leaves that any of these host points lie in or near: within `reach` times the leaf's margin."""
        pending = [(0, points, np.arange(len(points), dtype=np.int32), np.full(len(points), -np.inf))]
        while pending:
            node, own, rows, excess = pending.pop()
            if not self.children[node, 0]:
                yield Visit(node, rows, excess)
                continue
            offsets = own @ self.directions[node] - self.thresholds[node]
            for child, side in zip(self.children[node].tolist(), (offsets, -offsets), strict=True):
                beyond = np.maximum(excess, side)
                near = np.flatnonzero(beyond < reach * self.margins[child])
                if len(near):
                    pending.append((child, own.take(near, axis=0), rows[near], beyond[near]))

    def outward(self, leaf: int, points: Array) -> Array:
        """The gradient of each point's excess over a leaf: the outer normal of the plane that it is farthest past."""
        normals, offsets, node = [np.zeros(points.shape[1])], [np.full(len(points), -np.inf)], leaf
        while node:
            (parent,), (second,) = np.nonzero(self.children == node)
            sign, node = -1 if second else 1, int(parent)
            normals.append(sign * self.directions[parent])
            offsets.append(points @ normals[-1] - sign * self.thresholds[parent])
        return np.array(normals)[np.argmax(offsets, axis=0)]

    def coarser(self, levels: int) -> tuple["Tree", dict[int, list[int]]]:
        """Without its lowest levels, and the leaves that each new leaf stands for. Nodes keep their numbers."""
        heights, below = np.zeros(len(self.children), int), {leaf: [leaf] for leaf in self.leaves}
        children = self.children.copy()
        for node in reversed(range(len(children))):  # children come after their parents
            first, second = children[node].tolist()
            heights[node] = 1 + max(heights[first], heights[second]) if first else 0
            if first and heights[node] <= levels:
                below[node], children[node] = below.pop(first) + below.pop(second), 0
        return Tree(self.directions, self.thresholds, children, self.margins), below


def grow_tree(points: Array, regions: int, halvings: int) -> Tree:
    """Cut host points along their principal axes into `regions` equal parts, and halve each that many times."""
    nodes: list[tuple[Array, float, tuple[int, int], float]] = []

    def grow(rows: Array, excess: Array, leaves: int, margin: float) -> int:
        """`rows` are those in or near the node."""
        inside = excess <= 0
        outside = np.sort(excess[~inside])
        if len(outside) > (room := int(OVERLAP * inside.sum())):
            margin = min(margin, outside[room])
        rows, excess, node = rows[excess < margin], excess[excess < margin], len(nodes)
        direction, threshold, first_leaves = _split(points[rows[excess <= 0]], leaves, 2**halvings)
        nodes.append((direction, threshold, (0, 0), margin))
        if first_leaves:
            offsets = points[rows] @ direction - threshold
            inherited = min(margin, float(np.abs(offsets).max()))
            first = grow(rows, np.maximum(excess, offsets), first_leaves, inherited)
            second = grow(rows, np.maximum(excess, -offsets), leaves - first_leaves, inherited)
            nodes[node] = direction, threshold, (first, second), margin
        return node

    grow(np.arange(len(points)), np.full(len(points), -np.inf), regions << halvings, np.finfo(float).max)
    return Tree(*map(np.array, zip(*nodes, strict=True)))


def _split(points: Array, leaves: int, leaves_per_region: int) -> tuple[Array, float, int]:
    """A plane, and how many of the leaves go before it. That is none if there is nothing to split."""
    if leaves < 2 or len(points) < 2:
        return np.zeros(points.shape[1]), 0.0, 0
    unit = leaves_per_region if leaves > leaves_per_region else 1
    first_leaves = leaves // unit // 2 * unit
    direction = _principal_axis(points[:: -(-len(points) // AXIS_ROWS)])
    positions = np.sort(points @ direction)
    # The plane lies between two distinct positions, so that rounding cannot put equal points on both sides of it.
    gaps = np.flatnonzero(np.diff(positions) > 1e-9 * (positions[-1] - positions[0]))
    if not len(gaps):
        return direction, 0.0, 0
    gap = gaps[np.abs(gaps + 1 - len(points) * first_leaves / leaves).argmin()]
    first_leaves = int(np.clip(round(leaves * (gap + 1) / len(points) / unit) * unit, unit, leaves - unit))
    return direction, float(positions[gap : gap + 2].mean()), first_leaves


def _principal_axis(points: Array) -> Array:
    centred = points - np.median(points, axis=0)
    lengths = np.linalg.norm(centred, axis=1)
    axis = centred[lengths.argmax()]
    # A few far points must not decide where all the others are cut.
    centred *= np.minimum(1, 3 * lengths.mean() / np.maximum(lengths, 1e-300))[:, None]
    for _ in range(POWER_STEPS):
        axis = (centred @ axis) @ centred
        axis /= np.linalg.norm(axis) or 1
    return axis
