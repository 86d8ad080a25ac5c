"""Proposes what a grammar forces, and then what the model's guesser expects."""

import weakref

import numpy as np

from catlass_ep._engine.guess_tree import SURE, GuessTree
from catlass_ep._engine.guesser import Guesser, History
from catlass_ep._engine.proposers.proposer import Budget, Proposer
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.step import ROOT
from catlass_ep._model.graph_names import HIDDEN_STATES

_NO_HIDDEN_STATE = np.zeros(0, np.float32)


class GuesserProposer(Proposer):
    max_batch = 8
    is_free = True

    def __init__(self, model: Runner, guesser: Guesser) -> None:
        self.outputs = (HIDDEN_STATES,) if guesser.has_head else ()
        self._guesser = guesser
        # Only our graphs give a row the same bits beside other rows.
        self._is_on_by_default = model.is_ours and model.guesses_cheaply
        self._histories: weakref.WeakKeyDictionary[TokenSequence, History] = weakref.WeakKeyDictionary()

    def propose(self, sequence: TokenSequence, tree: GuessTree, budget: Budget) -> None:
        if not (self._is_on_by_default or sequence.request.params.speculate):
            return
        sampler = sequence.request.sampler
        forced = sampler.forced_tokens()[: budget.max_guesses]
        nodes = {ROOT: ROOT}  # in the tree, by the index of the guesser's guess
        for token in forced:
            nodes[ROOT] = tree.add(token, nodes[ROOT], SURE)
        guesses = self._guesser.guess(
            self._histories.get(sequence) or self._histories.setdefault(sequence, History()),
            sequence.tokens,
            sequence.picked_from[HIDDEN_STATES][-1] if self.outputs else _NO_HIDDEN_STATE,
            forced,
            sampler.allowed_bits(),
            (budget.max_guesses - len(forced), budget.min_chance, budget.can_branch),
            (sampler.temperature, sampler.key, sampler.position),
        )
        for index, (token, parent, confidence) in enumerate(guesses):
            nodes[index] = tree.add(token, nodes[parent], confidence)
