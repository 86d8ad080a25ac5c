"""A request as the scheduler sees it: its tokens so far, and their place in the cache."""

from dataclasses import dataclass, field

from catlass_ep._engine.call import Call
from catlass_ep._engine.request import Request
from catlass_ep._engine.runners import PAGE_TOKENS, Span
from catlass_ep._engine.states.kind import Place


@dataclass(eq=False)
class TokenSequence:
    call: Call
    index: int  # of the request in its call
    request: Request
    tokens: list[int]  # the prompt and the answer so far
    place: Place = field(default_factory=lambda: Place(0))
    is_long: bool = False  # as the runner saw it when the cache was computed
    guesses: list[int] = field(default_factory=list)  # for this step
    snapshots: dict[str, int] = field(default_factory=dict)  # the length at which to take each, by reason
    start_number: int = 0  # counts from 1 in the order of first starts
    times_overtaken: int = 0  # by other calls, while it waited for pages
    has_ended: bool = False

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.place.length

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are needed. It must be computed, even if a cache holds it."""
        row = self.request.next_prompt_row
        return len(self.tokens) - 1 if row is None else row

    def span(self, most: int, gives_every_position: bool) -> Span:
        """Up to ``most`` of its next tokens. Only a span that reaches the end checks the guesses."""
        start = self.place.length
        length = len(self.tokens)
        first_wanted = max(start, self.first_wanted)
        end = min(start + most, length, *(stop for stop in self.snapshots.values() if stop > start))
        if self.request.one_row_per_step or not gives_every_position:
            end = min(end, first_wanted + 1)
        tokens = self.tokens[start:end]
        if end == length:
            tokens += self.guesses
            end += len(self.guesses)
        return Span(tokens, end, self.place.pages, max(end - first_wanted, 0), max(end, length))

    def reusable_by(self, other: "TokenSequence") -> int:
        """How many of its first tokens another sequence may take from its cache.

        A caller sees how much was reused, from the count or from the time. If any common start were reused,
        it could find another's prompt or answer by guessing one token after another. Only whole pages count,
        and the whole of the template's opening, a history, a prompt, or a prompt with its finished answer.
        """
        request = self.request
        if request.owner is None or request.owner != other.request.owner or self.is_long != other.is_long:
            return 0
        start = 0
        while (end := start + PAGE_TOKENS) <= len(self.tokens):
            if self.tokens[start:end] != other.tokens[start:end]:
                break
            start = end
        answered = len(self.tokens) if self.has_ended else 0
        wholes = [request.opening_length, request.history_length, len(request.prompt), answered]
        for whole in sorted(wholes, reverse=True):
            if start < whole < end and self.tokens[start:whole] == other.tokens[start:whole]:
                return whole
        return start
