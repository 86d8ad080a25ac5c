"""The optimizer Adam, in NumPy."""

from collections.abc import Mapping

import numpy as np

from catlass_ep._base.arrays import Array

_MEAN_DECAY = 0.9
_SQUARE_DECAY = 0.99
_EPSILON = 1e-3
_WARM_UP_STEPS = 4
# An update is several passes over its arrays, so it goes in pieces that stay in the CPU's cache.
_PIECE = 1 << 15


class Adam:
    """Changes the parameters in place. The learning rates fall to 0 as the training ends."""

    def __init__(self, parameters: Mapping[str, Array], rates: Mapping[str, float]) -> None:
        self._parameters = parameters
        self._rates = rates
        self._means = {name: np.zeros_like(parameters[name]) for name in rates}
        self._squares = {name: np.zeros_like(parameters[name]) for name in rates}
        self._steps = 0

    def step(self, gradients: Mapping[str, Array], progress: float) -> None:
        """``gradients`` are sums over a batch, and are overwritten. ``progress`` runs from 0 to 1."""
        self._steps += 1
        unbiasing = (1 - _SQUARE_DECAY**self._steps) ** 0.5 / (1 - _MEAN_DECAY**self._steps)
        # The running sums below leave out the factors that would make them averages.
        averaging = (1 - _MEAN_DECAY) / (1 - _SQUARE_DECAY) ** 0.5
        schedule = min(self._steps / _WARM_UP_STEPS, 1) * (1 - progress) * unbiasing * averaging
        for name, rate in self._rates.items():
            arrays = self._parameters[name], gradients[name], self._means[name], self._squares[name]
            flat = [array.reshape(-1) for array in arrays]
            for start in range(0, len(flat[0]), _PIECE):
                _update(rate * schedule, *(array[start : start + _PIECE] for array in flat))


def _update(rate: float, parameter: Array, gradient: Array, mean: Array, square: Array) -> None:
    # Without this, the sums of a parameter that gets no gradient would decay to slow subnormal numbers.
    gradient += 1e-12
    mean *= _MEAN_DECAY
    mean += gradient
    square *= _SQUARE_DECAY
    square += np.square(gradient, out=gradient)
    change = np.sqrt(square, out=gradient)
    change += _EPSILON
    np.divide(mean, change, out=change)
    change *= rate
    parameter -= change
