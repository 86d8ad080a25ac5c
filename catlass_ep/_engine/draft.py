"""Guesses the next tokens with a small model, the draft."""

import time
from dataclasses import dataclass, field

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep._engine.cache import Cache
from catlass_ep._engine.odds import Odds
from catlass_ep._engine.request import Request
from catlass_ep._engine.runners import CHUNK, Runner, Span, pages_for
from catlass_ep._engine.sampling import Logits, probability_of
from catlass_ep._engine.states.kind import GUESSES, Place

# In a larger batch the model's rows are no longer cheap, and nothing is guessed unless a request asks for it.
MOST_GUESSING = 4
_MOST_GUESSES = 11


def common_prefix(first: list[int], second: list[int]) -> int:
    # Nearly always they part close to the end, and lists compare far faster than a loop runs.
    most = min(len(first), len(second))
    start = max(most - 2 * _MOST_GUESSES, 0)
    start *= first[:start] == second[:start]
    differing = np.flatnonzero(np.not_equal(first[start:most], second[start:most]))
    return start + int(differing[0]) if differing.size else most


@dataclass(eq=False)
class _Shadow:
    """The draft's cache of one sequence. It outlasts its request, for a later one that starts alike."""

    cache: Cache
    place: Place
    request: Request | None = None
    tokens: list[int] = field(default_factory=list)  # that the cache holds
    confidences: list[float] = field(default_factory=list)  # of the guesses that await their check


class Drafter:
    """Serves one scheduler."""

    def __init__(self, runner: Runner, odds: Odds, vocabulary: int) -> None:
        self._runner, self.odds, self._vocabulary = runner, odds, vocabulary
        self._shadows: list[_Shadow] = []  # the one that was used last is last

    def guess(self, request: Request, tokens: list[int], most: int) -> list[int]:
        """As many tokens after these as are likely to save time."""
        odds, folder, chance = self.odds, self._runner.folder, 1.0
        guesses: list[int] = []
        most = min(most, _MOST_GUESSES, folder.context - len(tokens))
        if most < 1 or not odds.begin_round():
            return []
        shadow = self._shadow_of(request, tokens)
        pending = tokens[len(shadow.tokens) :]
        # A model's table may have more rows than its draft's, which stand for no text.
        if max(pending) >= folder.vocabulary:
            return []
        while len(guesses) < most and (not guesses or odds.is_worth_drafting(chance)):
            start = time.perf_counter()
            logits = self._extend(shadow, pending)[: self._vocabulary]
            if not guesses:
                shadow.cache.snapshot(shadow.place, GUESSES)
            token = request.foresee(logits, len(guesses))
            confidence = probability_of(token, logits)
            if len(pending) <= 2:
                odds.time_draft(time.perf_counter() - start)
            chance *= odds.chance_of(confidence)
            if not odds.is_worth_checking(chance):
                break
            guesses.append(token)
            shadow.confidences.append(confidence)
            pending = [token]
            if token in request.stop_ids:
                break
        return guesses

    def learn(self, request: Request, accepted: int) -> None:
        """So many of its guesses were right."""
        for shadow in self._shadows:
            if shadow.request is request:
                for index, confidence in enumerate(shadow.confidences[: accepted + 1]):
                    self.odds.count_guess(confidence, index < accepted)
                shadow.confidences = []

    def _shadow_of(self, request: Request, tokens: list[int]) -> _Shadow:
        """Its cache holds some of the tokens, but not the last."""
        idle = [own for own in self._shadows if own.request is None or own.request.done]
        if found := next((own for own in self._shadows if own.request is request), None):
            shadow = found
        elif idle or len(self._shadows) == MOST_GUESSING:
            shadow = max(idle or self._shadows[:1], key=lambda own: common_prefix(own.tokens, tokens))
        else:
            shadow = self._new_shadow()
        self._shadows = [*(own for own in self._shadows if own is not shadow), shadow]
        shadow.cache.roll_back(shadow.place, min(common_prefix(shadow.tokens, tokens), len(tokens) - 1))
        del shadow.tokens[shadow.place.length :]
        shadow.request, shadow.confidences = request, []
        return shadow

    def _new_shadow(self) -> _Shadow:
        context = self._runner.folder.context
        cache = Cache(self._runner, pages_for(context))
        place = cache.allocate(context, 1)
        assert place is not None
        return _Shadow(cache, place)

    def _extend(self, shadow: _Shadow, new: list[int]) -> Logits:
        """The logits after the new tokens."""
        runner, cache, place, tokens = self._runner, shadow.cache, shadow.place, shadow.tokens + new
        if runner.is_long(len(tokens)) != runner.is_long(place.length):
            cache.roll_back(place, 0)
        cache.grow(place, len(tokens))
        try:
            while True:
                end = min(place.length + runner.chunk(place.length, CHUNK), len(tokens))
                span = Span(tokens[place.length : end], end, place.pages, 1, len(tokens))
                logits: Logits = cache.run({place: span})[0]
                if end == len(tokens):
                    break
        finally:
            shadow.tokens = tokens[: place.length]
        if not np.isfinite(largest := logits.max()):
            raise InputError(f"the draft {runner.folder.path} gave a logit of {largest}")
        return logits
