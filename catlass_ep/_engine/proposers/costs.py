"""The cost model: learns how a step's time grows with its rows, on this machine and with this model.

Timing decides only how many guesses a step checks. It never changes a token.
"""

import math

import numpy as np

from catlass_ep._engine.bindings import QUICK_TOKENS

# All figures are for the logarithm of a step's time, so they are shares of that time.
# Before anything is measured: what one more row adds, and how far that may be off.
_PRIOR_ROW_COST = 0.025
_PRIOR_DEVIATION = 0.02
# Rows that are about this far apart have similar costs, and a tile's edge makes a single row differ.
_SIMILAR_ROWS = 6
_EDGE_DEVIATION = 0.015
# A row that seemed dear is not tried again, so each step moves the estimates this far back to the prior.
_FORGETTING = 0.002
_MIN_ROW_COST = 0.005
# The noise of one timing, and how much all times drift in a step, as the context grows or the load changes.
_NOISE = 0.05
_DRIFT = 0.02
# A step that is further from its estimate than this was interrupted, and counts as being only this far.
_MAX_SURPRISE = 0.15
# Once the estimates have settled, only every few steps' timings are used, which saves their arithmetic.
_SETTLING_STEPS = 64
_STEPS_BETWEEN_UPDATES = 4


class CostModel:
    """A Kalman filter. Its state is the time of a step with one row, and then what each further row adds."""

    def __init__(self) -> None:
        rows = np.arange(QUICK_TOKENS)
        similarity = np.exp(-np.square((rows[:, None] - rows) / _SIMILAR_ROWS))
        self._prior_covariance = _PRIOR_DEVIATION**2 * similarity + _EDGE_DEVIATION**2 * np.eye(len(rows))
        self._prior_covariance[0] = self._prior_covariance[:, 0] = 0
        self._covariance = self._prior_covariance.copy()
        self._state = np.full(len(rows), _PRIOR_ROW_COST)
        self._state[0] = 0
        self._steps = 0
        self._sequences = 0  # in the step that was timed last
        self._seconds = self._estimates()

    def seconds(self, rows: int) -> float:
        """The expected time of a decode step. Past the table, where rows are dearest, each costs the same."""
        if rows <= QUICK_TOKENS:
            return self._seconds[rows - 1]
        return self._seconds[-1] * rows / QUICK_TOKENS

    def shares(self, sequences: int, most_rows: int) -> list[float]:
        """One sequence's share of a step's time, if all have one row, two rows, and so on."""
        if sequences == 1 and most_rows <= QUICK_TOKENS:
            return self._seconds[:most_rows]
        return [self.seconds(sequences * rows) / sequences for rows in range(1, most_rows + 1)]

    def time_step(self, sequences: int, rows: int, seconds: float) -> None:
        self._steps += 1
        is_due = self._steps <= _SETTLING_STEPS or self._steps % _STEPS_BETWEEN_UPDATES == 0
        if rows > QUICK_TOKENS or not is_due:
            return
        surprise = math.log(seconds) - self._state[:rows].sum()
        if sequences == self._sequences:
            self._update(rows, min(max(surprise, -_MAX_SURPRISE), _MAX_SURPRISE))
        else:
            # Each sequence reads a cache of its own, so another batch says nothing about the cost of rows.
            self._state[0] += surprise
            self._covariance[0, 0] += _MAX_SURPRISE**2
            self._sequences = sequences
        self._seconds = self._estimates()

    def _update(self, rows: int, surprise: float) -> None:
        covariance = self._covariance
        covariance += _FORGETTING * (self._prior_covariance - covariance)
        covariance[0, 0] += _DRIFT**2
        if abs(surprise) == _MAX_SURPRISE:
            # A change of the load is likelier than so large an error in the cost of rows.
            covariance[0, 0] += _NOISE**2
        shared = covariance[:rows].sum(axis=0)
        gain = shared / (shared[:rows].sum() + _NOISE**2)
        covariance -= np.outer(gain, shared)
        self._state += surprise * gain
        self._state[1:] += _FORGETTING * (_PRIOR_ROW_COST - self._state[1:])

    def _estimates(self) -> list[float]:
        costs = np.maximum(self._state, _MIN_ROW_COST)
        costs[0] = self._state[0]
        seconds: list[float] = np.exp(costs.cumsum()).tolist()
        return seconds
