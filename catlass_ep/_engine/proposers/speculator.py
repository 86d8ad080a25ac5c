"""Asks the proposers for guesses, and chooses as many of them as pay for their rows."""

import time
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from catlass_ep._engine.bindings import QUICK_TOKENS
from catlass_ep._engine.guess_tree import GuessTree
from catlass_ep._engine.proposers.costs import CostModel
from catlass_ep._engine.proposers.proposer import Budget, Proposer
from catlass_ep._engine.proposers.record import GuessRecord
from catlass_ep._engine.sequence import TokenSequence

_MAX_GUESSES = 23
# In a batch that fills a step plan's rows, a request that insists on guessing still gets this many.
_MIN_GUESSES = 3
# A guess has a chance of paying if it pays for the average row of a tree of about this size.
_USUAL_GUESSES = 8


class _Attempt(NamedTuple):
    """One sequence's guessing for the step that is running."""

    expected: float  # the number of right guesses
    cost: float  # as in GuessRecord.count_step


class Speculator:
    def __init__(self, proposers: Sequence[Proposer], can_branch: bool) -> None:
        self.outputs = {name for proposer in proposers for name in proposer.outputs}
        self._proposers = proposers
        self._can_branch = can_branch
        self._costs = CostModel()
        self._records: weakref.WeakKeyDictionary[TokenSequence, GuessRecord] = weakref.WeakKeyDictionary()
        self._attempts: dict[TokenSequence, _Attempt] = {}

    def guess(self, sequence: TokenSequence, batch_size: int) -> GuessTree:
        insists = sequence.request.params.speculate
        proposers = [p for p in self._proposers if batch_size <= p.max_batch or (p.is_free and insists)]
        tree = GuessTree()
        if not proposers:
            return tree
        record = self._records.get(sequence) or self._records.setdefault(sequence, GuessRecord())
        if record.steps_to_rest:
            record.steps_to_rest -= 1
            return tree
        start = time.perf_counter()
        share_of_rows = max(QUICK_TOKENS // batch_size - 1, _MIN_GUESSES)
        most = min(sequence.request.max_guesses, share_of_rows, _MAX_GUESSES)
        # The other sequences are taken to check as many guesses as this one, and each bears its share.
        seconds = self._costs.shares(batch_size, most + 1)
        budget = self._budget(seconds, record)
        for proposer in proposers:
            proposer.setup_seconds = 0
            proposer.propose(sequence, tree, budget)
            start += proposer.setup_seconds
        chances = tree.chances(record.trust)
        ranked = tree.likeliest_first(chances) if self._can_branch else tree.best_branch(chances)
        count = best_count([chances[node] for node in ranked[:most]], seconds, budget.token_seconds)
        chosen = tree.subtree(ranked[:count])
        extra_seconds = time.perf_counter() - start + seconds[count] - seconds[0]
        self._attempts[sequence] = _Attempt(sum(chosen.chances()), extra_seconds / seconds[0])
        return chosen

    def _budget(self, seconds: list[float], record: GuessRecord) -> Budget:
        """``seconds`` has the time of a step for each number of guesses."""
        most = len(seconds) - 1
        usual = min(most, _USUAL_GUESSES)
        row_seconds = (seconds[usual] - seconds[0]) / usual
        # The more tokens a step gives, the more rows it has, and the less time each token takes.
        token_seconds = min(seconds[usual] / record.tokens_per_step, seconds[0])
        return Budget(most, row_seconds / token_seconds / record.trust, token_seconds, self._can_branch)

    def learn(self, gained: Mapping[TokenSequence, int], rows: int, seconds: float | None) -> None:
        """Called after each step with each sequence's number of new tokens.

        ``seconds`` is None if the step was no plain decode step.
        """
        for sequence, attempt in self._attempts.items():
            if gained.get(sequence):
                self._records[sequence].count_step(gained[sequence] - 1, *attempt)
        if seconds is not None and self._attempts:
            self._costs.time_step(len(gained), rows, seconds)
        self._attempts.clear()


def best_count(chances: Sequence[float], seconds: Sequence[float], token_seconds: float) -> int:
    """How many of the guesses, likeliest first, save the most time."""
    savings = [0.0]
    for count, chance in enumerate(chances, 1):
        savings.append(savings[-1] + chance * token_seconds - (seconds[count] - seconds[count - 1]))
    return savings.index(max(savings))
