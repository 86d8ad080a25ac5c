"""Guesses the next tokens with a small model, the draft."""

import time
from dataclasses import dataclass, field

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep._engine.cache import Cache
from catlass_ep._engine.draft_costs import DraftCostModel
from catlass_ep._engine.runners import CHUNK, Runner, Span, pages_for
from catlass_ep._engine.sampling import Logits, probability_of
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.states.kind import GUESSES, Place

# In a larger batch the model's rows are no longer cheap, and nothing is guessed unless a request asks for it.
MOST_GUESSING = 4
_MOST_GUESSES = 11


@dataclass(eq=False)
class _DraftCache:
    """The draft's cache of one sequence. It outlasts the sequence, for a later one that starts alike."""

    cache: Cache
    place: Place
    sequence: TokenSequence
    tokens: list[int] = field(default_factory=list)  # that the cache holds
    certain: int = 0  # the tokens after so many are guesses
    is_long: bool = False  # as the runner saw it when the cache was computed
    confidences: list[float] = field(default_factory=list)  # of the guesses that await their check

    def valid_length(self) -> int:
        """How many of its tokens the sequence has too."""
        tokens = self.sequence.tokens
        length = min(self.certain, len(self.tokens))
        while length < min(len(self.tokens), len(tokens)) and self.tokens[length] == tokens[length]:
            length += 1
        return length

    def reusable_by(self, sequence: TokenSequence) -> int:
        """The time that the draft takes can be seen too, so the rule for the model's caches holds here."""
        if sequence is self.sequence:
            return self.valid_length()
        return min(self.valid_length(), self.sequence.reusable_by(sequence))


class Drafter:
    """Serves one scheduler, whose sequences have up to ``longest`` tokens."""

    def __init__(self, runner: Runner, vocabulary: int, longest: int) -> None:
        self.costs = DraftCostModel()
        self._runner = runner
        self._vocabulary = vocabulary
        self._longest = min(longest, runner.folder.context)
        self._caches: list[_DraftCache] = []  # the one that was used last is last

    def guess(self, sequence: TokenSequence) -> list[int]:
        """As many of its next tokens as are likely to save time."""
        request = sequence.request
        costs = self.costs
        most = min(request.most_guesses, _MOST_GUESSES, self._longest - len(sequence.tokens))
        if most < 1 or not costs.begin_round():
            return []
        cached = self._cache_for(sequence)
        pending = sequence.tokens[len(cached.tokens) :]
        # A model's table may have more rows than its draft's, which stand for no text.
        if max(pending) >= self._runner.folder.vocabulary:
            return []
        if len(pending) > CHUNK:
            # The draft reads a long prompt over several steps, so that it holds nobody up for long.
            self._extend(cached, pending[:CHUNK], len(sequence.tokens))
            return []
        guesses: list[int] = []
        chance = 1.0
        while len(guesses) < most and (not guesses or costs.is_worth_drafting(chance)):
            start = time.perf_counter()
            logits = self._extend(cached, pending, len(sequence.tokens) + len(guesses))[: self._vocabulary]
            if not guesses:
                cached.cache.snapshot(cached.place, GUESSES)
            token = request.sampler.foresee(logits, len(guesses))
            confidence = probability_of(token, logits)
            if len(pending) <= 2:
                costs.time_draft(time.perf_counter() - start)
            chance *= costs.chance_of(confidence)
            if not costs.is_worth_checking(chance):
                break
            guesses.append(token)
            cached.confidences.append(confidence)
            pending = [token]
            if token in request.stop_ids:
                break
        return guesses

    def learn(self, sequence: TokenSequence, accepted: int) -> None:
        """So many of its guesses were right."""
        for cached in self._caches:
            if cached.sequence is sequence:
                for index, confidence in enumerate(cached.confidences[: accepted + 1]):
                    self.costs.count_guess(confidence, index < accepted)
                cached.confidences = []

    def _cache_for(self, sequence: TokenSequence) -> _DraftCache:
        """One that holds some of the sequence's tokens, but not the last."""
        in_use = [cached for cached in self._caches if cached.sequence is sequence]
        idle = [cached for cached in self._caches if cached.sequence.has_ended]
        oldest = self._caches[:1] if len(self._caches) == MOST_GUESSING else []
        if candidates := in_use or idle or oldest:
            chosen = max(candidates, key=lambda cached: cached.reusable_by(sequence))
            self._caches.remove(chosen)
        else:
            cache = Cache(self._runner, pages_for(self._longest))
            chosen = _DraftCache(cache, cache.allocate(self._longest), sequence)
        self._caches.append(chosen)
        chosen.cache.roll_back(chosen.place, min(chosen.reusable_by(sequence), len(sequence.tokens) - 1))
        del chosen.tokens[chosen.place.length :]
        chosen.sequence = sequence
        chosen.certain = len(sequence.tokens)
        chosen.confidences = []
        return chosen

    def _extend(self, cached: _DraftCache, new: list[int], planned: int) -> Logits:
        """The logits after the new tokens, of a sequence that will have ``planned`` tokens."""
        runner = self._runner
        place = cached.place
        tokens = cached.tokens + new
        if runner.is_long(planned) != cached.is_long:
            cached.cache.roll_back(place, 0)
            cached.is_long = runner.is_long(planned)
        cached.cache.grow(place, len(tokens))
        try:
            while place.length < len(tokens):
                end = min(place.length + runner.chunk(place.length, CHUNK), len(tokens))
                span = Span(tokens[place.length : end], end, place.pages, 1, planned)
                logits: Logits = cached.cache.run({place: span})[0]
        finally:
            cached.tokens = tokens[: place.length]
        if not np.isfinite(largest := logits.max()):
            raise InputError(f"the draft {runner.folder.path} gave a logit of {largest}")
        return logits
