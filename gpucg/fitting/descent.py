"""Improve a geometry by stochastic gradient descent on the leave-one-out error of fresh blocks of neighbours."""

import time
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

import numpy as np

from gpucg.fitting.geometry import Geometry, ramps
from gpucg.fitting.neighbourhoods import LEAST_FREEDOM, LeaveOneOut, Neighbours, Sample, least_learned_ridge
from gpucg.runtime.communicator import Communicator
from gpucg_kernels.arrays import Array, namespace, on_device, to_host
from gpucg_kernels.formulas import Profile
from gpucg_kernels.threads import in_order

STRETCHES = 8
"""Pieces in each feature's warp."""
RATES = {"shared": 0.06, "ridge": 0.18, "features": 0.12, "mixing": 0.036, "slopes": 0.08}


class Freedom(IntEnum):
    SHARED = 2
    PER_FEATURE = 3
    FULL = 5
    """Each value is how many of `RATES` are learned."""


@dataclass(frozen=True)
class Guess:
    """Logarithms of inverse length scales, of slopes and of the ridge, and the mixing less the identity."""

    values: dict[str, Array]
    knots: Array | None = None
    spread: float = 1.0

    @classmethod
    def start(cls, lengthscale: Array, ridge: float, spread: float = 1.0) -> "Guess":
        return cls({"shared": np.zeros(1), "ridge": np.log([ridge]), "features": -np.log(lengthscale)}, None, spread)

    @property
    def ridge(self) -> float:
        return float(np.exp(self.values["ridge"][0]))

    @property
    def gains(self) -> Array:
        return np.exp(self.values["features"] + self.values["shared"])

    def with_warp(self, x: Array) -> "Guess":
        knots = np.quantile(to_host(x[:4096]), np.linspace(0, 1, STRETCHES + 1), axis=0)
        flat = {"mixing": np.zeros((x.shape[1],) * 2), "slopes": np.zeros((STRETCHES, x.shape[1]))}
        return replace(self, values=self.values | flat, knots=knots)

    def geometry(self, centre: Array | float = 0.0, scale: Array | float = 1.0) -> Geometry:
        if self.knots is None:
            return Geometry(centre, scale, 1 / self.gains)
        slopes, mixing = np.exp(self.values["slopes"]), np.eye(len(self.gains)) + self.values["mixing"]
        # The length scales take over the typical slope and the rows' lengths, and so keep their meaning.
        weights = (np.diff(self.knots, axis=0) > 0) + 1e-9
        typical, lengths = np.average(slopes, axis=0, weights=weights), np.linalg.norm(mixing, axis=1)
        lengthscale = 1 / (self.gains * typical * lengths)
        return Geometry(centre, scale, lengthscale, self.knots, slopes / typical, mixing / lengths[:, None])

    def gradient(self, profile: Profile, blocks: Sample) -> Array:
        """The blocks' squared error, their degrees of freedom per row, then the gradient, as one vector."""
        xp, features = namespace(blocks.x), blocks.x.shape[-1]
        x, gains = blocks.x.reshape(-1, features), self.gains
        if self.knots is None:
            points = unmixed = x * xp.asarray(gains)
        else:
            pieces = ramps(x, self.knots) * xp.asarray(gains * np.exp(self.values["slopes"]))
            unmixed, mixing = pieces.sum(axis=1), xp.asarray(np.eye(features) + self.values["mixing"])
            points = unmixed @ mixing
        fit = LeaveOneOut(profile, replace(blocks, x=points.reshape(blocks.x.shape)), self.ridge)
        by_point, by_ridge = fit.gradient()
        by_point, extra = by_point.reshape(-1, features), []
        if self.knots is not None:
            by_mixing, by_point = (unmixed.T @ by_point) * (1 - xp.eye(features)), by_point @ mixing.T
            extra = [by_mixing, (pieces * by_point[:, None, :]).sum(axis=0)]
        by_feature = (by_point * unmixed).sum(axis=0)
        parts = [fit.squares.sum(), fit.freedom.mean(), by_feature.sum(), by_ridge, by_feature, *extra]
        return to_host(xp.concatenate([xp.asarray(part).ravel() for part in parts]))


@dataclass(frozen=True)
class Descent:
    rows: int
    """In the whole fit."""
    size: int
    steps: int
    parts: int
    """Batches of blocks in a step. Threads and ranks share them out."""
    seed: int
    team: Communicator
    deadline: float

    def __call__(self, profile: Profile, sample: Sample, guess: Guess, freedom: Freedom) -> Guess:
        """Adam, with a rate that falls to zero over the second half."""
        sizes = np.cumsum([value.size for value in guess.values.values()])
        mean, square = np.zeros(sizes[-1]), np.zeros(sizes[-1])
        neighbours, began, usual_error, usual_freedom = None, time.monotonic(), 0.0, 2 * LEAST_FREEDOM
        for step in range(self.steps):
            if neighbours is None or step % (self.steps // 8 + 1) == 0:
                neighbours = Neighbours(guess.geometry()(sample.x))
            gradient = partial(self._gradient, profile, sample, guess, neighbours, step)
            total = sum(in_order(gradient, self.team.mine(range(self.parts))), np.zeros(2 + sizes[-1]))
            time_used = (time.monotonic() - began) / max(self.deadline - began, 1e-9) if self.team.leads else 0.0
            error, used_freedom, *_, time_used = total = self.team.sum(np.append(total, time_used))
            if time_used >= 1:
                break
            usual_error = 0.8 * usual_error + 0.2 * error if step else error
            usual_freedom += (used_freedom / self.parts - usual_freedom) * (0.2 if step else 1)
            slope = total[2:-1] / max(usual_error, 1e-300)
            mean, square = 0.8 * mean + 0.2 * slope, 0.95 * square + 0.05 * slope**2
            pace = min(1, 2 * (1 - max(step / self.steps, time_used)))
            moves = np.split(pace * mean / (1 - 0.8 ** (step + 1)), sizes[:-1])
            squares = np.split(square / (1 - 0.95 ** (step + 1)), sizes[:-1])
            values = dict(guess.values)
            for name, move, typical in zip(list(RATES)[:freedom], moves, squares, strict=False):
                # Sharing part of the normaliser keeps a parameter that hardly matters from wandering.
                typical = typical + (0.1 if name == "features" else 1.0) * typical.mean() * (len(typical) > 1)
                values[name] = values[name] - RATES[name] * (move / (np.sqrt(typical) + 1e-9)).reshape(
                    values[name].shape
                )
            values["ridge"] = values["ridge"].clip(np.log(least_learned_ridge(self.rows, usual_freedom)), np.log(100))
            widen = 1.15 if usual_freedom < LEAST_FREEDOM else 1 / 1.15 if usual_freedom > 2 * LEAST_FREEDOM else 1
            guess = replace(guess, values=values, spread=max(1, min(guess.spread * widen, len(sample) / self.size + 1)))
        return self.team.agree(guess)

    def _gradient(
        self, profile: Profile, sample: Sample, guess: Guess, near: Neighbours, step: int, part: int
    ) -> Array:
        count = 8 if on_device(sample.x) and len(sample) > 8 * self.size else 1
        return guess.gradient(profile, sample[near.blocks((self.seed, step, part), count, self.size, guess.spread)])
