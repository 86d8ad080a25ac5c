"""What a pass of a small model costs, and how often its picks are right."""

from collections.abc import Sequence

from catlass_ep._engine.proposers.costs import CostModel

# So many passes are made whatever they cost. Only the fastest counts, since a graph's first runs are slow.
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
        self._model = CostModel()
        self._trials: list[tuple[float, int]] = []  # seconds and rows
        self._steps_skipped = 0

    def time_pass(self, rows: int, seconds: float) -> None:
        self._steps_skipped = 0
        if len(self._trials) < _FIRST_TRIALS:
            self._trials.append((seconds, rows))
            if len(self._trials) < _FIRST_TRIALS:
                return
            seconds, rows = min(self._trials)
        self._model.time_step(1, rows, seconds)

    def seconds(self, rows: int) -> float:
        return self._model.seconds(rows)

    def start_step(self) -> None:
        self._steps_skipped += 1

    @property
    def needs_trial(self) -> bool:
        return len(self._trials) < _FIRST_TRIALS or self._steps_skipped > _RETRY_STEPS


class PickRecord:
    """How often a small model's favourite was one sequence's next token."""

    def __init__(self) -> None:
        self._picks = _PRIOR_PICKS
        self._right = self._expected = _PRIOR_PICKS * _PRIOR_ACCEPTANCE
        self.length = 0  # of the sequence, when the small model last picked
        self._open: tuple[int, float] | None = (
            None  # the token and confidence of that pick, until it is checked
        )

    def expect(self, length: int, token: int, confidence: float) -> None:
        self.length = length
        self._open = token, confidence

    def check(self, tokens: Sequence[int]) -> None:
        if self._open is None or self.length == len(tokens):
            return
        token, confidence = self._open
        self._open = None
        self._picks = _DECAY * self._picks + 1
        self._right = _DECAY * self._right + (1 if tokens[self.length] == token else 0)
        self._expected = _DECAY * self._expected + confidence

    @property
    def acceptance(self) -> float:
        return self._right / self._picks

    @property
    def trust(self) -> float:
        """How many picks were right, over how many their confidences promised. It is at most 1."""
        return min(self._right / self._expected, 1)
