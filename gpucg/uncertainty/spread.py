"""A second fit: how far below and above zero residuals reach, as a smooth function of some inputs.

It is a few small networks, trained on the interval score. Each leaves out one part of the rows, so that every row has
a prediction from networks that never saw it.
"""

from dataclasses import dataclass

import numpy as np

from gpucg.metric.adam import Adam, Rate
from gpucg.uncertainty.scales import Scale, scale
from gpucg_kernels.arrays import Array, namespace

COVERAGE = 0.9
"""Of the interval whose shape is learned. Those of other coverages are multiples of it."""
PARTS, NETWORKS_PER_PART, HIDDEN_UNITS = 4, 2, 32
BATCH_ROWS, EPOCHS, MOST_STEPS = 128, 30, 1500
RATE, DECAY = 0.02, 0.03
WIDEST_RATIO = 1e4
"""Between any reach and the usual one."""
ROWS_AT_ONCE = 2**14


@dataclass(frozen=True)
class Spread:
    scales: list[Scale]
    layers: dict[str, Array]
    """On the host, each with the networks along its first axis."""

    def __call__(self, inputs: Array) -> Array:
        """(rows, 2): the logarithms of the reach downwards and upwards."""
        parts = (inputs[start : start + ROWS_AT_ONCE] for start in range(0, len(inputs), ROWS_AT_ONCE))
        return namespace(inputs).concatenate([self._outputs(part).mean(axis=0) for part in parts])

    def unseen(self, inputs: Array, parts: Array) -> Array:
        """The same for the training rows, each by the networks that left it out."""
        by_part = self._outputs(inputs).reshape(PARTS, NETWORKS_PER_PART, -1, 2).mean(axis=1)
        return by_part[parts, np.arange(len(parts))]

    def _outputs(self, inputs: Array) -> Array:
        layers = {name: namespace(inputs).asarray(layer) for name, layer in self.layers.items()}
        return _forward(layers, scale(inputs, self.scales))[1].astype(float)


def learn_spread(inputs: Array, scales: list[Scale], residuals: Array, weights: Array, parts: Array) -> Spread:
    """The residuals are in units of their usual reach, and `parts` numbers each row's part."""
    random, networks = np.random.default_rng(0), PARTS * NETWORKS_PER_PART
    scaled, residuals = scale(inputs, scales), residuals.astype(np.float32)
    layers = {
        "hidden": random.standard_normal((networks, scaled.shape[1], HIDDEN_UNITS), np.float32)
        / scaled.shape[1] ** 0.5,
        "output": np.zeros((networks, HIDDEN_UNITS, 2), np.float32),
        "bias": np.zeros((networks, 1, 2), np.float32),
    }
    steps = min(EPOCHS * len(inputs) // BATCH_ROWS, MOST_STEPS)
    chances = [weights * (parts != part) for part in range(PARTS)]
    batches = [random.choice(len(own), (steps, NETWORKS_PER_PART, BATCH_ROWS), p=own / own.sum()) for own in chances]
    adam = Adam(dict.fromkeys(layers, Rate(RATE)))
    for step, rows in enumerate(np.concatenate(batches, axis=1)):
        pace = 1 - step / steps
        layers = adam.step(layers, _gradient(layers, scaled[rows], residuals[rows]), pace)
        for name in ("hidden", "output"):
            layers[name] *= 1 - pace * RATE * DECAY
    return Spread(scales, layers)


def interval_scores(reach: Array, residuals: Array) -> Array:
    """The width, plus a multiple of any miss. The true quantiles make its mean least."""
    misses = (sides(residuals) - reach).clip(0)
    return (reach + misses * 2 / (1 - COVERAGE)).sum(axis=-1)


def sides(residuals: Array) -> Array:
    """How far each residual goes downwards and upwards, on a new last axis."""
    return np.stack([-residuals, residuals], axis=-1)


def _forward(layers: dict[str, Array], scaled: Array) -> tuple[Array, Array]:
    hidden, limit = (scaled @ layers["hidden"]).clip(0), float(np.log(WIDEST_RATIO))
    return hidden, (hidden @ layers["output"] + layers["bias"]).clip(-limit, limit)


def _gradient(layers: dict[str, Array], scaled: Array, residuals: Array) -> dict[str, Array]:
    hidden, outputs = _forward(layers, scaled)
    reach = np.exp(outputs)
    by_output = reach - reach * (sides(residuals) > reach) * (2 / (1 - COVERAGE))
    by_output /= np.sqrt(reach.sum(axis=-1, keepdims=True))  # or the narrow intervals would hardly count
    by_hidden = (by_output @ layers["output"].swapaxes(1, 2)) * (hidden > 0)
    return {
        "hidden": scaled.swapaxes(1, 2) @ by_hidden,
        "output": hidden.swapaxes(1, 2) @ by_output,
        "bias": by_output.sum(axis=1, keepdims=True),
    }
