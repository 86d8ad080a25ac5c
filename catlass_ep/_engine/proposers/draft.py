"""Guesses the next tokens with a small model, the draft."""

from dataclasses import dataclass, field

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.guess_tree import GuessTree
from catlass_ep._engine.proposers.proposer import Budget, Proposer
from catlass_ep._engine.runners import CHUNK, Runner, pages_for
from catlass_ep._engine.sampling import Logits, probability_of
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.states.kind import GUESSES, SequenceCache
from catlass_ep._engine.step import ROOT, Span
from catlass_ep._model.graph_names import LOGITS


@dataclass(eq=False)
class _DraftCache:
    """The draft's cache of one sequence. A later sequence with the same prefix may take it over."""

    manager: CacheManager
    cache: SequenceCache
    sequence: TokenSequence
    tokens: list[int] = field(default_factory=list)  # those in the cache
    certain: int = 0  # the number of leading tokens that were no guesses
    has_long_rope: bool = False  # Runner.has_long_rope, when the cache was computed

    def reusable_by(self, sequence: TokenSequence) -> int:
        """A caller can time the draft too, so the draft's caches are shared no further than the model's."""
        actual = self.sequence.tokens
        length = min(self.certain, len(self.tokens))
        while length < min(len(self.tokens), len(actual)) and self.tokens[length] == actual[length]:
            length += 1
        return length if sequence is self.sequence else min(length, self.sequence.reusable_by(sequence))


class Draft(Proposer):
    def __init__(self, runner: Runner, model_vocabulary: int, max_length: int) -> None:
        self._runner = runner
        self._model_vocabulary = model_vocabulary
        self._max_length = min(max_length, runner.folder.context)
        self._caches: list[_DraftCache] = []  # the least recently used comes first

    def propose(self, sequence: TokenSequence, tree: GuessTree, budget: Budget) -> None:
        length = len(sequence.tokens)
        if length >= self._max_length:
            return
        draft = self._cache_for(sequence)
        pending = sequence.tokens[len(draft.tokens) :]
        # A model's table may have more rows than its draft's, which stand for no text.
        if max(pending) >= self._runner.folder.vocabulary:
            return
        if len(pending) > CHUNK:
            # The draft reads a long prompt over several steps, so that it holds nobody up for long.
            self._extend(draft, pending[:CHUNK], length)
            return
        node = ROOT
        for index in range(min(self._max_length - length, budget.max_guesses)):
            logits = self._extend(draft, pending, length + index)[: self._model_vocabulary]
            if index == 0:
                draft.manager.snapshot(draft.cache, GUESSES)
            best = sequence.request.sampler.likeliest(logits, index, 1)
            if not best:
                return
            token, _ = best[0]
            # The model agrees with an unsure draft more often than the draft's own probability says.
            node = tree.add(token, node, 0.25 + 0.7 * probability_of(token, logits))
            if token in sequence.request.stop_ids or tree.chances()[node] < 4 * budget.min_chance:
                return
            pending = [token]

    def _cache_for(self, sequence: TokenSequence) -> _DraftCache:
        """A cache that holds some of the sequence's tokens, but not the last."""
        in_use = [draft for draft in self._caches if draft.sequence is sequence]
        idle = [draft for draft in self._caches if draft.sequence.has_ended]
        oldest = self._caches[:1] if len(self._caches) == self.max_batch else []
        if candidates := in_use or idle or oldest:
            chosen = max(candidates, key=lambda draft: draft.reusable_by(sequence))
            self._caches.remove(chosen)
        else:
            manager = CacheManager(self._runner, pages_for(self._max_length))
            chosen = _DraftCache(manager, manager.allocate(self._max_length), sequence)
        self._caches.append(chosen)
        chosen.manager.roll_back(chosen.cache, min(chosen.reusable_by(sequence), len(sequence.tokens) - 1))
        del chosen.tokens[chosen.cache.length :]
        chosen.sequence = sequence
        chosen.certain = len(sequence.tokens)
        return chosen

    def _extend(self, draft: _DraftCache, new_tokens: list[int], final_length: int) -> Logits:
        """Runs the draft on the new tokens, and returns the logits after the last."""
        runner = self._runner
        cache = draft.cache
        tokens = draft.tokens + new_tokens
        if runner.has_long_rope(final_length) != draft.has_long_rope:
            draft.manager.roll_back(cache, 0)
            draft.has_long_rope = runner.has_long_rope(final_length)
        draft.manager.grow(cache, len(tokens))
        try:
            while cache.length < len(tokens):
                end = min(cache.length + runner.chunk(cache.length, CHUNK), len(tokens))
                span = Span(tokens[cache.length : end], end, cache.pages, 1, final_length)
                logits: Logits = draft.manager.run({cache: span})[LOGITS][0]
        finally:
            draft.tokens = tokens[: cache.length]
        if not np.isfinite(logits.max()):
            raise InputError(f"the draft {runner.folder.path} gave a logit of {logits.max()}")
        return logits
