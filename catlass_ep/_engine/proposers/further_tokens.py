"""Guesses the next tokens with the model's own layer for further tokens (multi-token prediction).

A row of that layer is a token, with the hidden state from which the token was picked. For a guess, that is
the layer's own hidden state of the guess's parent. Its cache starts with the answer, since a step gives no
hidden states for a prompt.
"""

from dataclasses import dataclass

from catlass_ep._base.arrays import Array
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.guess_tree import GuessTree
from catlass_ep._engine.proposers.model_proposer import MAX_PASS_GUESSES, ModelProposer, Pass
from catlass_ep._engine.runners import Runner, pages_for
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.states.kind import SequenceCache
from catlass_ep._engine.step import ROOT
from catlass_ep._model.graph_names import HIDDEN_STATES, LOGITS

# A cache with more tokens than this starts anew, which bounds its memory and the time of a pass.
_MAX_CACHED = 4096


@dataclass
class _LayerCache:
    """The layer's cache of one sequence. It lacks the tokens of steps after which the layer did not run."""

    cache: SequenceCache
    length: int = 0  # of the sequence, when the layer last ran


class FurtherTokens(ModelProposer):
    outputs = (HIDDEN_STATES,)
    needs_parents_output = True

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner, runner.folder.vocabulary)
        self._manager = CacheManager(runner, self.max_batch * pages_for(_MAX_CACHED))
        self._caches: dict[TokenSequence, _LayerCache] = {}  # the least recently used comes first
        self._hidden_states: dict[int, Array] = {}  # the layer's own, by node of the present tree

    def _room(self, sequence: TokenSequence) -> int:
        return MAX_PASS_GUESSES if sequence.picked_from else -1

    def _prepare(self, sequence: TokenSequence) -> bool:
        manager = self._manager
        layer = self._caches.pop(sequence, None) or _LayerCache(manager.allocate(_MAX_CACHED))
        for other in list(self._caches):
            if other.has_ended or len(self._caches) >= self.max_batch:
                manager.free(self._caches.pop(other).cache)
        self._caches[sequence] = layer
        new_tokens = len(sequence.picked_from[HIDDEN_STATES])
        if layer.length == len(sequence.tokens):  # the sequence's last step was called off
            manager.roll_back(layer.cache, layer.cache.length - new_tokens)
        if layer.cache.length + new_tokens + MAX_PASS_GUESSES > _MAX_CACHED:
            manager.roll_back(layer.cache, 0)
        layer.length = len(sequence.tokens)
        self._hidden_states.clear()
        return True

    def _run(self, sequence: TokenSequence, tree: GuessTree, rows: Pass) -> Array:
        cache = self._caches[sequence].cache
        picked_from = list(sequence.picked_from[HIDDEN_STATES]) if ROOT in rows.nodes else []
        first = len(sequence.tokens) - len(picked_from)
        span = rows.span(tree, cache, sequence.tokens[first:])
        hidden_states = picked_from + [self._hidden_states[tree.parents[node]] for node in rows.guesses]
        positions = [first + depth - cache.length for depth in span.depths()]
        span = span._replace(embeddings=dict(enumerate(hidden_states)), positions=positions)
        self._manager.grow(cache, span.end)
        outputs = self._manager.run({cache: span}, None, (LOGITS, HIDDEN_STATES))
        self._manager.roll_back(cache, span.end - span.guesses)
        self._hidden_states.update(zip(rows.nodes, outputs[HIDDEN_STATES].copy(), strict=True))
        return outputs[LOGITS]
