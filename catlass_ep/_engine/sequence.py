"""A request while the scheduler has it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from catlass_ep._engine.call import Call
from catlass_ep._engine.guess_tree import GuessTree
from catlass_ep._engine.request import Request
from catlass_ep._engine.states.kind import SequenceCache
from catlass_ep._engine.step import Span, StepOutputs

_T = TypeVar("_T")


@dataclass(eq=False)
class TokenSequence:
    call: Call
    index: int  # of the request in its call
    request: Request
    tokens: list[int]  # the prompt and the answer so far
    cache: SequenceCache = field(default_factory=lambda: SequenceCache(0))
    has_long_rope: bool = False  # Runner.has_long_rope, when the cache was computed
    guesses: GuessTree = field(default_factory=GuessTree)  # for the coming step
    picked_from: StepOutputs = field(default_factory=dict)  # a row for each token that the last step picked
    snapshots: dict[str, int] = field(default_factory=dict)  # the length at which to take each, by reason
    stops: list[int] = field(default_factory=list)  # other lengths at which a step must end
    times_started: int = 0  # more than once if it was preempted
    start_number: int = 0  # 1 for the first sequence that ever started, and so on; 0 until it starts
    times_overtaken: int = 0  # by other calls, while it waited for pages
    has_ended: bool = False

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cache.length

    @property
    def is_decoding(self) -> bool:
        return self.uncached == 1

    @property
    def first_output_row(self) -> int:
        """The first token whose outputs are needed. It must be computed, even if a cache holds it."""
        row = self.request.next_prompt_row
        return len(self.tokens) - 1 if row is None else row

    def span(self, max_tokens: int, gives_every_position: bool) -> Span:
        """The next tokens to compute. Only a span that reaches the sequence's end checks the guesses."""
        request = self.request
        start = self.cache.length
        length = len(self.tokens)
        first_output_row = max(start, self.first_output_row)
        end = min(start + max_tokens, length)
        for stop in (*self.snapshots.values(), *self.stops):
            if start < stop < end:
                end = stop
        if request.one_row_per_step or not gives_every_position:
            end = min(end, first_output_row + 1)
        # Tokens that see each other must be in one step.
        end += request.inputs.ahead.get(end - 1, 0)
        tokens = self.tokens[start:end]
        parents = None
        guesses = len(self.guesses) if end == length else 0
        if guesses:
            parents = self.guesses.span_parents(len(tokens))
            tokens += self.guesses.tokens
            end += guesses
        output_rows = max(end - first_output_row, 0)
        span = Span(tokens, end, self.cache.pages, output_rows, max(end, length), parents, guesses=guesses)
        if request.adapter:
            span = span._replace(adapter=request.adapter)
        if request.inputs.positions:
            span = span._replace(positions=[request.position_at(depth) for depth in span.depths()])
        if request.embeddings and start < len(request.prompt):
            span = span._replace(
                embeddings=_part_of(request.embeddings, start, end),
                ahead=_part_of(request.inputs.ahead, start, end),
                places=_part_of(request.inputs.places, start, end),
            )
        return span

    def reusable_by(self, other: "TokenSequence") -> int:
        """How many of this sequence's first tokens the other may take from its cache."""
        if self.has_long_rope != other.has_long_rope:
            return 0
        return self.request.key.shared_length(other.request.key, self.has_ended)


def _part_of(by_index: Mapping[int, _T], start: int, end: int) -> dict[int, _T]:
    return {index - start: by_index[index] for index in range(start, end) if index in by_index}
