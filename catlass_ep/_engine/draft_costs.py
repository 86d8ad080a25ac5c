"""Learns what a draft's guesses cost and how often they are right, and so how many are worth making.

Timing decides only how many tokens a step checks. It never changes a token.
"""

from collections import deque

_BINS = 8  # of the draft's confidence
_PRIOR_GUESSES = 4
_FADING = 0.99
_REMEMBERED_STEPS = 64
_REMEMBERED_DRAFTS = 9
# What one more row costs, as a share of a step: at first, and at the least.
_ROW_COST = 0.05
_LEAST_ROW_COST = 0.02
_PRIOR_SPREAD = 8
# A draft that does not pay is tried again after so many steps, since the text may have changed.
_RETRY_STEPS = 32
# A draft's first steps also make its plan.
_FIRST_TIMINGS = 3


def _bin_of(confidence: float) -> int:
    return min(int(confidence * _BINS), _BINS - 1)


class DraftCostModel:
    def __init__(self) -> None:
        self._right = [0.0] * _BINS
        self._tried = [0.0] * _BINS
        self._steps: deque[tuple[int, int, float]] = deque(maxlen=_REMEMBERED_STEPS)
        self._drafts: deque[float] = deque(maxlen=_REMEMBERED_DRAFTS)
        self._draft_seconds = self._row_seconds = self._token_seconds = 0.0
        self._idle_steps = 0
        self._owed_timings = _FIRST_TIMINGS  # of the draft, whatever it seems to be worth

    def count_guess(self, confidence: float, is_right: bool) -> None:
        self._right = [_FADING * count for count in self._right]
        self._tried = [_FADING * count for count in self._tried]
        self._right[index := _bin_of(confidence)] += is_right
        self._tried[index] += 1

    def chance_of(self, confidence: float) -> float:
        index = _bin_of(confidence)
        prior = 0.25 + 0.7 * confidence
        return (self._right[index] + _PRIOR_GUESSES * prior) / (self._tried[index] + _PRIOR_GUESSES)

    def time_draft(self, seconds: float) -> None:
        self._drafts.append(seconds)
        # Noise only adds time, and a draft that seems slow is seldom timed again.
        self._draft_seconds = min(self._drafts)
        self._owed_timings = max(self._owed_timings - 1, 0)

    def time_step(self, rows: int, tokens: int, seconds: float) -> None:
        """A decode step of the model checked ``rows`` tokens, and gave ``tokens``."""
        self._steps.append((rows, tokens, seconds))
        steps = list(self._steps)
        all_rows, all_tokens, all_seconds = map(sum, zip(*steps, strict=True))
        mean_rows = all_rows / len(steps)
        mean_seconds = all_seconds / len(steps)
        # The slope of a fitted line, drawn towards the first guess while the row counts vary little.
        rise = sum(
            (count - mean_rows) * (min(taken, 2 * mean_seconds) - mean_seconds) for count, _, taken in steps
        )
        spread = sum((count - mean_rows) ** 2 for count, _, _ in steps)
        slope = (rise + _PRIOR_SPREAD * _ROW_COST * mean_seconds) / (spread + _PRIOR_SPREAD)
        self._row_seconds = max(slope, _LEAST_ROW_COST * mean_seconds)
        drafting = (all_rows - len(steps)) * self._draft_seconds
        self._token_seconds = min((all_seconds + drafting) / max(all_tokens, 1), mean_seconds)

    def begin_round(self) -> bool:
        """Whether to draft at all for the coming step."""
        self._idle_steps += 1
        if self._idle_steps > _RETRY_STEPS:
            self._owed_timings = 1
        if drafts := self.is_worth_drafting(1):
            self._idle_steps = 0
        return drafts

    def is_worth_drafting(self, chance: float) -> bool:
        """``chance`` is that of all earlier guesses being right."""
        if self._owed_timings:
            return True
        typical = (sum(self._right) + _PRIOR_GUESSES * 0.7) / (sum(self._tried) + _PRIOR_GUESSES)
        return chance * typical * self._token_seconds >= self._draft_seconds + self._row_seconds

    def is_worth_checking(self, chance: float) -> bool:
        return chance * self._token_seconds >= self._row_seconds
