"""How well guessing has gone for one sequence. No other sequence gains or loses by that."""

# The share of its weight that a step keeps with each newer one.
_DECAY = 0.97
# Until a sequence has a record, the confidences are believed as if this many guesses had borne them out.
_PRIOR_GUESSES = 4
_PRIOR_TOKENS_PER_STEP = 1.5
# Guessing rests once it has lost the time of this many tokens, and each rest is twice as long as the last.
_MAX_LOSS = 0.5
_FIRST_REST = 12
_LONGEST_REST = 64
# Old gains do not excuse new losses for long.
_MAX_CREDIT = 2.0
_WEIGHT_OF_EXPECTED = 0.8


class GuessRecord:
    def __init__(self) -> None:
        self.tokens_per_step = _PRIOR_TOKENS_PER_STEP
        self.steps_to_rest = 0
        self._right = 0.0
        self._expected = 0.0
        self._credit = 0.0
        self._next_rest = _FIRST_REST

    @property
    def trust(self) -> float:
        """How many guesses were right, over how many the confidences promised."""
        return (self._right + _PRIOR_GUESSES) / (self._expected + _PRIOR_GUESSES)

    def count_step(self, right: int, expected: float, cost: float) -> None:
        """``cost`` is the time of making and checking the guesses, over that of a step without them."""
        self._right = _DECAY * self._right + right
        self._expected = _DECAY * self._expected + expected
        self.tokens_per_step += (1 - _DECAY) * (1 + right - self.tokens_per_step)
        # What could be expected counts too, so that a few unlucky steps start no rest.
        gain = (1 - _WEIGHT_OF_EXPECTED) * right + _WEIGHT_OF_EXPECTED * expected * min(self.trust, 1) ** 2
        self._credit = min(self._credit + gain - cost, _MAX_CREDIT)
        if self._credit == _MAX_CREDIT:
            self._next_rest = _FIRST_REST
        elif self._credit < -_MAX_LOSS:
            self.steps_to_rest = self._next_rest
            self._next_rest = min(2 * self._next_rest, _LONGEST_REST)
            self._credit = -_MAX_LOSS / 2
