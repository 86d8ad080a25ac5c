"""Makes guessing independent of the clock, which says little about a tiny model."""

from catlass_ep._engine.proposers import speculator
from catlass_ep._engine.proposers.guesser_proposer import GuesserProposer
from catlass_ep._engine.proposers.proposer import Budget
from catlass_ep._engine.proposers.record import GuessRecord
from catlass_ep._engine.step import ROOT


def check_every_guess(monkeypatch):
    """Rows and proposers cost nothing, so every guess pays."""

    def budget(self, seconds, record):
        return Budget(len(seconds) - 1, 0.01, 1e6, self._can_branch)

    monkeypatch.setattr(speculator.Speculator, "_budget", budget)
    monkeypatch.setattr(speculator, "best_count", lambda chances, *_: len(chances))
    monkeypatch.setattr(GuessRecord, "count_step", lambda *_: None)


def guess_with(monkeypatch, chain_after):
    """Replaces the guesser with a function from a sequence's tokens to a chain of guesses."""

    def propose(proposer, sequence, tree, budget):
        node = ROOT
        for token in chain_after(sequence.tokens):
            node = tree.add(token, node, 0.8)

    check_every_guess(monkeypatch)
    monkeypatch.setattr(GuesserProposer, "propose", propose)
