"""Makes guessing independent of the clock, which says little about a tiny model."""

from catlass_ep._engine.proposers.costs import CostModel
from catlass_ep._engine.proposers.lookup import Lookup
from catlass_ep._engine.proposers.proposer import Guess


def check_every_guess(monkeypatch):
    monkeypatch.setattr(CostModel, "is_worth_asking", lambda *_: True)
    monkeypatch.setattr(CostModel, "is_worth_checking", lambda *_: True)


def guess_with(monkeypatch, chain_after):
    """Replaces look-up with a function from a sequence's tokens to a chain of guesses."""

    def propose(lookup, sequence):
        for index, token in enumerate(chain_after(sequence.tokens)):
            yield Guess(token, index - 1, 0.8)

    check_every_guess(monkeypatch)
    monkeypatch.setattr(Lookup, "propose", propose)
