"""Asks the proposers for as many guesses as pay, and learns from how those turned out."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from catlass_ep._engine.guess_tree import GuessTree
from catlass_ep._engine.proposers.costs import CostModel, ProposerRecord
from catlass_ep._engine.proposers.proposer import Proposer
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.step import ROOT

# In a larger batch the model's rows are no longer cheap, and nothing is guessed unless a request asks for it.
MAX_GUESSING_BATCH = 4
_MAX_GUESSES = 11


class _Offer(NamedTuple):
    """A guess that a proposer made, whether or not the step checks it."""

    record: ProposerRecord
    path: list[int]  # the tokens from the sequence's end up to and including the guess
    confidence: float


class Speculator:
    def __init__(self, proposers: Sequence[Proposer]) -> None:
        self.outputs = {name for proposer in proposers for name in proposer.outputs}
        self._records = {proposer: ProposerRecord() for proposer in proposers}
        self._costs = CostModel()
        self._offers: dict[TokenSequence, list[_Offer]] = {}
        self._guessing_seconds = 0.0

    def guess(self, sequence: TokenSequence, batch_size: int) -> GuessTree:
        """Merges all proposers' guesses into one tree."""
        tree = GuessTree()
        request = sequence.request
        max_guesses = min(request.max_guesses, _MAX_GUESSES)
        for proposer, record in self._records.items():
            may_run = batch_size <= MAX_GUESSING_BATCH or (proposer.is_free and request.params.speculate)
            # A later proposer helps only if the earlier ones have the next token wrong.
            covered = sum(tree.chances[node] for node, parent in enumerate(tree.parents) if parent == ROOT)
            if may_run and len(tree) < max_guesses and self._costs.is_worth_starting(record, 1 - covered):
                self._ask(proposer, sequence, tree, max_guesses)
        return tree

    def _ask(self, proposer: Proposer, sequence: TokenSequence, tree: GuessTree, max_guesses: int) -> None:
        record = self._records[proposer]
        guesses = proposer.propose(sequence)
        # For each of the proposer's guesses so far, its node in the tree and its path.
        known: dict[int, tuple[int, list[int]]] = {ROOT: (ROOT, [])}
        while True:
            start = time.perf_counter()
            guess = next(guesses, None)
            seconds = time.perf_counter() - start
            self._guessing_seconds += seconds
            if guess is None:
                return
            record.time_guess(seconds)
            parent, parent_path = known[guess.parent]
            path = [*parent_path, guess.token]
            self._offers.setdefault(sequence, []).append(_Offer(record, path, guess.confidence))
            chance = tree.chances[parent] * record.chance_of(guess.confidence)
            if not self._costs.is_worth_checking(chance):
                return
            known[len(known) - 1] = (tree.add(guess.token, parent, chance), path)
            if len(tree) == max_guesses or not self._costs.is_worth_asking(record, chance):
                return

    def learn(self, new_tokens: dict[TokenSequence, list[int]], rows: int, seconds: float | None) -> None:
        """Called after each step. ``seconds`` is None if the step was no plain decode step."""
        for sequence, tokens in new_tokens.items():
            for record, path, confidence in self._offers.get(sequence, ()):
                # A guess counts only if all before it were right.
                if len(path) <= len(tokens) and path[:-1] == tokens[: len(path) - 1]:
                    record.count_guess(confidence, path[-1] == tokens[len(path) - 1])
        if seconds is not None and len(new_tokens) <= MAX_GUESSING_BATCH:
            self._costs.time_step(rows, sum(map(len, new_tokens.values())), seconds, self._guessing_seconds)
        self._offers.clear()
        self._guessing_seconds = 0.0
