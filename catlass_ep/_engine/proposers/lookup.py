"""Prompt look-up: guesses that the text goes on as it did after the same tokens earlier."""

import weakref

from catlass_ep._engine.guess_tree import GuessTree
from catlass_ep._engine.proposers.proposer import Budget, Proposer
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.step import ROOT

# Shorter repeats are mostly chance.
_NGRAM = 3


class _Repeats:
    """Tracks the latest earlier copy of a growing text's end."""

    def __init__(self) -> None:
        self.copy_end = 0
        self.length = 0  # of that copy; 0 if there is none
        self._tokens_read = _NGRAM - 1
        self._ngram_ends: dict[tuple[int, ...], int] = {}

    def read(self, tokens: list[int]) -> None:
        for end in range(self._tokens_read + 1, len(tokens) + 1):
            ngram = tuple(tokens[end - _NGRAM : end])
            if self.length and tokens[self.copy_end] == ngram[-1]:
                self.copy_end += 1
                self.length += 1
            else:
                self.copy_end = self._ngram_ends.get(ngram, 0)
                self.length = _NGRAM if self.copy_end else 0
            self._ngram_ends[ngram] = end
            self._tokens_read = end


class Lookup(Proposer):
    is_free = True

    def __init__(self, model: Runner) -> None:
        # Only our graphs give a row the same bits beside other rows.
        self._is_on_by_default = model.is_ours and model.guesses_cheaply
        self._repeats: weakref.WeakKeyDictionary[TokenSequence, _Repeats] = weakref.WeakKeyDictionary()

    def propose(self, sequence: TokenSequence, tree: GuessTree, budget: Budget) -> None:
        if not (self._is_on_by_default or sequence.request.params.speculate):
            return
        repeats = self._repeats.setdefault(sequence, _Repeats())
        repeats.read(sequence.tokens)
        if not repeats.length:
            return
        node = ROOT
        copied = sequence.tokens[repeats.copy_end : repeats.copy_end + budget.max_guesses]
        for length, token in enumerate(copied, repeats.length):
            # The longer a repeat is, the likelier it goes on.
            node = tree.add(token, node, (length - 1) / (length + 2))
