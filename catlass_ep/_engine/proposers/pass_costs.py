"""What a pass of a small model costs, and how often its picks are right."""

from collections import deque
from collections.abc import Sequence

# What one more row adds to a pass, as a share of a pass with one row.
_ROW_COST = 0.06
_TIMINGS_KEPT = 9
# So many passes are made before their time counts, since a graph's first runs are slow.
_FIRST_TRIALS = 4
# A small model that does not pay is tried again after this many steps, since the text may have changed.
_RETRY_STEPS = 32

# The share of its weight that a pick keeps with each newer one.
_DECAY = 0.97
# A new record starts as if there had been this many picks, which were as good as they claimed.
_PRIOR_PICKS = 6.0
_PRIOR_ACCEPTANCE = 0.7


class PassCosts:
    def __init__(self) -> None:
        self._timings: deque[float] = deque(maxlen=_TIMINGS_KEPT)  # each as for one row
        self._steps_skipped = 0

    def time_pass(self, rows: int, seconds: float) -> None:
        self._timings.append(seconds / _relative_cost(rows))
        self._steps_skipped = 0

    def pays(self, rows: int, saved_seconds: float, is_first_in_step: bool) -> bool:
        if is_first_in_step:
            self._steps_skipped += 1
        if len(self._timings) < _FIRST_TRIALS or self._steps_skipped > _RETRY_STEPS:
            return True
        # Noise only adds time, so the fastest timing is the truest.
        return saved_seconds >= min(self._timings) * _relative_cost(rows)


def _relative_cost(rows: int) -> float:
    return 1 + _ROW_COST * (rows - 1)


class PickRecord:
    """How often a small model's favourite was one sequence's next token."""

    def __init__(self) -> None:
        self._picks = _PRIOR_PICKS
        self._right = self._expected = _PRIOR_PICKS * _PRIOR_ACCEPTANCE
        self._open: tuple[int, int, float] | None = None  # the index, token and confidence of the last pick

    def expect(self, index: int, token: int, confidence: float) -> None:
        self._open = index, token, confidence

    def check(self, tokens: Sequence[int]) -> None:
        if self._open is None or self._open[0] >= len(tokens):
            return
        index, token, confidence = self._open
        self._open = None
        self._picks = _DECAY * self._picks + 1
        self._right = _DECAY * self._right + (1 if tokens[index] == token else 0)
        self._expected = _DECAY * self._expected + confidence

    @property
    def acceptance(self) -> float:
        return self._right / self._picks

    def trusted(self, confidence: float) -> float:
        """Lowers a confidence as far as the earlier ones have promised too much."""
        return confidence * min(self._right / self._expected, 1)
