"""The cost model: learns what guesses cost and how often they are right, and so how many are worth making.

Timing decides only how many guesses a step checks. It never changes a token.
"""

from collections import deque

_CONFIDENCE_BINS = 8
# Until a proposer has a record, its own confidence weighs as much as this many checked guesses.
_PRIOR_GUESSES = 4
_PRIOR_ACCEPTANCE = 0.7
# The share of its weight that an observation keeps with each newer one.
_GUESS_DECAY = 0.99
_STEP_DECAY = 0.97
# What one more row costs, as a share of a step: before it is measured, and at the least.
_PRIOR_ROW_COST = 0.05
_MIN_ROW_COST = 0.02
# The weight of that prior, as a variance of the row counts.
_PRIOR_ROW_VARIANCE = 0.25
# A proposer that does not pay is asked again after this many steps, since the text may have changed.
_RETRY_STEPS = 32
# A proposer makes this many guesses before its speed counts, since the first ones read the prompt.
_FIRST_TRIALS = 4
_TIMINGS_KEPT = 9


class ProposerRecord:
    """How often one proposer's guesses were right, and how long they took."""

    def __init__(self) -> None:
        self.timings: deque[float] = deque(maxlen=_TIMINGS_KEPT)
        self.trials_left = _FIRST_TRIALS
        self.steps_skipped = 0
        self._accepted = [0.0] * _CONFIDENCE_BINS
        self._counted = [0.0] * _CONFIDENCE_BINS

    def time_guess(self, seconds: float) -> None:
        self.timings.append(seconds)
        self.trials_left = max(self.trials_left - 1, 0)
        self.steps_skipped = 0

    def count_guess(self, confidence: float, is_right: bool) -> None:
        self._accepted = [_GUESS_DECAY * count for count in self._accepted]
        self._counted = [_GUESS_DECAY * count for count in self._counted]
        self._counted[_bin_of(confidence)] += 1
        if is_right:
            self._accepted[_bin_of(confidence)] += 1

    def chance_of(self, confidence: float) -> float:
        """The chance that a guess is right, to judge by earlier ones of about the same confidence."""
        index = _bin_of(confidence)
        return (self._accepted[index] + _PRIOR_GUESSES * confidence) / (self._counted[index] + _PRIOR_GUESSES)

    @property
    def acceptance(self) -> float:
        accepted = sum(self._accepted) + _PRIOR_GUESSES * _PRIOR_ACCEPTANCE
        return accepted / (sum(self._counted) + _PRIOR_GUESSES)


class CostModel:
    """Weighs what a right guess saves (one token's time) against its making and its row in the step."""

    def __init__(self) -> None:
        self._token_seconds = 1.0
        self._row_seconds = _PRIOR_ROW_COST
        # Moving averages over the decode steps.
        self._weight = 0.0
        self._rows = self._seconds = self._tokens = self._guessing_seconds = 0.0
        self._row_variance = self._covariance = 0.0

    def time_step(self, rows: int, tokens: int, seconds: float, guessing_seconds: float) -> None:
        """A decode step checked ``rows`` tokens in ``seconds``, and gave ``tokens``."""
        if self._weight:
            # A step that the system interrupted says nothing about the cost of rows.
            seconds = min(seconds, 2 * self._seconds)
            guessing_seconds = min(guessing_seconds, 2 * self._seconds)
        self._weight = _STEP_DECAY * self._weight + 1
        rate = 1 / self._weight
        extra_rows = rows - self._rows
        self._rows += rate * extra_rows
        self._seconds += rate * (seconds - self._seconds)
        self._tokens += rate * (tokens - self._tokens)
        self._guessing_seconds += rate * (guessing_seconds - self._guessing_seconds)
        self._row_variance += rate * (extra_rows * (rows - self._rows) - self._row_variance)
        self._covariance += rate * (extra_rows * (seconds - self._seconds) - self._covariance)
        # The least-squares slope of seconds over rows, which stays near the prior while the rows vary little.
        prior = _PRIOR_ROW_VARIANCE * _PRIOR_ROW_COST * self._seconds
        slope = (self._covariance + prior) / (self._row_variance + _PRIOR_ROW_VARIANCE)
        self._row_seconds = max(slope, _MIN_ROW_COST * self._seconds)
        seconds_per_token = (self._seconds + self._guessing_seconds) / max(self._tokens, 1)
        one_row_seconds = self._seconds - (self._rows - 1) * self._row_seconds
        # The floor keeps a long run of right guesses from making the guesses after it seem worthless.
        self._token_seconds = min(max(seconds_per_token, one_row_seconds / 3), self._seconds)

    def is_worth_asking(self, record: ProposerRecord, chance: float) -> bool:
        """Whether to ask for one more guess, which can only help with this ``chance``."""
        if record.trials_left:
            return True
        # Noise only adds time, so the fastest timing is the truest.
        cost = min(record.timings) + self._row_seconds
        return chance * record.acceptance * self._token_seconds >= cost

    def is_worth_starting(self, record: ProposerRecord, chance: float) -> bool:
        """The same for a proposer's first guess in a step."""
        record.steps_skipped += 1
        return record.steps_skipped > _RETRY_STEPS or self.is_worth_asking(record, chance)

    def is_worth_checking(self, chance: float) -> bool:
        return chance * self._token_seconds >= self._row_seconds


def _bin_of(confidence: float) -> int:
    return min(int(confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)
