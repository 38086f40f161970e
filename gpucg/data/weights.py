"""Counting and sampling rows of unequal weight."""

import numpy as np

from gpucg_kernels.arrays import Array


def effective_count(weights: Array) -> float:
    """How many rows of equal weight would give as sure a mean."""
    return float(weights.sum() ** 2 / (weights @ weights))


def priority_sample(importance: Array, count: int, seed: int | np.random.Generator = 0) -> tuple[Array, Array]:
    """Up to `count` sorted positions, drawn by importance, and how many rows each stands for."""
    if len(importance) <= count:
        return np.arange(len(importance)), np.ones(len(importance))
    priority = importance / (1 - np.random.default_rng(seed).random(len(importance)))
    order = np.argpartition(-priority, count)
    drawn = np.sort(order[:count])
    return drawn, np.maximum(1, priority[order[count]] / importance[drawn])
