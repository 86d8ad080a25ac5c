"""Guesses the next tokens with a smaller model, the draft."""

from dataclasses import dataclass

from catlass_ep._base.arrays import Array
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.guess_tree import GuessTree
from catlass_ep._engine.proposers.model_proposer import MAX_NEW_TOKENS, MAX_PASS_GUESSES, ModelProposer, Pass
from catlass_ep._engine.runners import CHUNK, Runner, pages_for
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.states.kind import SequenceCache
from catlass_ep._engine.step import Span
from catlass_ep._model.graph_names import LOGITS


@dataclass(eq=False)
class _DraftCache:
    """The draft's cache of one sequence, without guesses. A later one with its prefix may take it over."""

    manager: CacheManager
    cache: SequenceCache
    sequence: TokenSequence
    has_long_rope: bool = False  # Runner.has_long_rope, when the cache was computed

    def reusable_by(self, sequence: TokenSequence) -> int:
        """A caller can time the draft too, so the draft's caches are shared no further than the model's."""
        if sequence is self.sequence:
            return self.cache.length
        return min(self.cache.length, self.sequence.reusable_by(sequence))


class Draft(ModelProposer):
    def __init__(self, runner: Runner, model_vocabulary: int, max_length: int) -> None:
        super().__init__(runner, model_vocabulary)
        self._max_length = min(max_length, runner.folder.context)
        self._caches: list[_DraftCache] = []  # the least recently used comes first

    def _room(self, sequence: TokenSequence) -> int:
        length = len(sequence.tokens)
        # Guesses must not change the rotary frequencies of the tokens before them.
        if self._runner.has_long_rope(length + MAX_PASS_GUESSES) != self._runner.has_long_rope(length):
            return 0
        return self._max_length - length - 1

    def _prepare(self, sequence: TokenSequence) -> bool:
        draft = self._cache_for(sequence)
        length = len(sequence.tokens)
        start = draft.cache.length
        # A model's table may have more rows than its draft's, which stand for no text.
        if max(sequence.tokens[start:]) >= self._runner.folder.vocabulary:
            return False
        if length - start <= MAX_NEW_TOKENS:
            return True
        # The draft reads a long prompt over several steps, so that it holds nobody up for long.
        end = min(start + CHUNK, length - 1)
        self._compute(draft, Span(sequence.tokens[start:end], end, draft.cache.pages, 1, length))
        return end == length - 1

    def _run(self, sequence: TokenSequence, tree: GuessTree, rows: Pass) -> Array:
        draft = self._caches[-1]
        logits = self._compute(draft, rows.span(tree, draft.cache, sequence.tokens[draft.cache.length :]))
        draft.manager.roll_back(draft.cache, len(sequence.tokens))
        return logits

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
        length = len(sequence.tokens)
        has_long_rope = self._runner.has_long_rope(length)
        reusable = chosen.reusable_by(sequence) if has_long_rope == chosen.has_long_rope else 0
        chosen.manager.roll_back(chosen.cache, min(reusable, length - 1))
        chosen.sequence = sequence
        chosen.has_long_rope = has_long_rope
        return chosen

    def _compute(self, draft: _DraftCache, span: Span) -> Array:
        """Runs the span, token by token where the graph needs that. Returns the last run's logits."""
        cache = draft.cache
        draft.manager.grow(cache, span.end)
        while self._runner.chunk(cache.length, len(span.tokens)) < len(span.tokens):
            first = span._replace(tokens=span.tokens[:1], end=cache.length + 1, guesses=0)
            draft.manager.run({cache: first})
            span = span._replace(tokens=span.tokens[1:], guesses=0)
        return draft.manager.run({cache: span})[LOGITS]
