"""One prompt on its way to an answer."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from catlass_ep._answer import Answer
from catlass_ep._context import Context
from catlass_ep._decoder import Logits
from catlass_ep._errors import InputError
from catlass_ep._lookup import Lookup
from catlass_ep._sampling import Sampler


@dataclass(eq=False)
class Request:
    prompt: list[int]
    limit: int  # of new tokens
    sampler: Sampler
    stop_ids: frozenset[int]
    answer: Answer | None = None
    speculates: bool = False
    tokens: list[int] = field(default_factory=list)
    reused: int = 0  # tokens of the prompt that were in the cache already
    stopped: bool = False  # by a stop token or a stop string
    error: InputError | None = None

    @property
    def room(self) -> int:
        """The most tokens that its cache will hold."""
        return len(self.prompt) + max(self.limit - 1, 0)

    @property
    def done(self) -> bool:
        return self.stopped or self.error is not None or len(self.tokens) == self.limit

    def advance(self, logits: Logits) -> bool:
        """Picks the next token, and returns whether it joins the answer."""
        try:
            token = self.sampler.pick(logits)
        except InputError as error:
            self.error = error
            return False
        if token in self.stop_ids:
            self.stopped = True
            return False
        self.tokens.append(token)
        self.stopped = self.answer is not None and self.answer.add(token)
        return True

    def alone(self, context: Context) -> Iterator[int]:
        """Yields each new token. What the context holds of the prompt is not computed again."""
        pairs = zip(context.tokens, self.prompt[:-1], strict=False)
        kept = next(
            (i for i, (old, new) in enumerate(pairs) if old != new),
            min(len(context.tokens), len(self.prompt) - 1),
        )
        del context.tokens[kept:]
        self.reused = kept
        if not self.done and self.advance(context.last_logits(self.prompt[kept:])):
            yield self.tokens[-1]
        lookup = Lookup(self.prompt + self.tokens) if self.speculates else None
        while not self.done:
            guesses = lookup.guess(self.limit - len(self.tokens) - 1) if lookup else []
            rows = context.logits_after_each([self.tokens[-1], *guesses])
            # The logits after a guess count only if the guess is what was picked.
            for logits, guess in zip(rows, [*guesses, None], strict=False):
                if not self.advance(logits):
                    break
                if lookup:
                    lookup.add(self.tokens[-1])
                yield self.tokens[-1]
                if self.done or self.tokens[-1] != guess:
                    break
            del context.tokens[len(self.prompt) + len(self.tokens) - 1 :]

    def raise_error(self) -> None:
        if self.error:
            raise self.error
