"""One prompt on its way to an answer."""

from dataclasses import dataclass, field

from catlass_ep._base.errors import InputError
from catlass_ep._engine.answer import Answer
from catlass_ep._engine.lookup import Lookup
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.sampling import Logits, Sampler


@dataclass(eq=False)
class Request:
    """``Engine.request`` makes one, and running it fills in the fields from ``tokens`` on."""

    prompt: list[int]
    params: SamplingParams
    limit: int  # of new tokens, which the model's context may lower
    stop_ids: frozenset[int]
    answer: Answer | None  # None if only token ids are wanted
    tokens: list[int] = field(default_factory=list)
    reused: int = 0  # tokens of the prompt that were in the cache already
    stopped: bool = False  # by a stop token or a stop string
    error: InputError | None = None

    def __post_init__(self) -> None:
        self._sampler = Sampler(self.params)
        self._lookup = Lookup(self.prompt) if self.params.speculate else None

    @property
    def room(self) -> int:
        """The most tokens that its cache will hold. The last token of an answer is never stored."""
        return len(self.prompt) + max(self.limit - 1, 0)

    @property
    def done(self) -> bool:
        return self.stopped or self.error is not None or len(self.tokens) == self.limit

    def guesses(self) -> list[int]:
        """The tokens that may come next, if it speculates."""
        return self._lookup.guess(self.limit - len(self.tokens) - 1) if self._lookup and self.tokens else []

    def advance(self, logits: Logits) -> int | None:
        """Picks the next token, and returns it if it joins the answer."""
        try:
            token = self._sampler.pick(logits)
        except InputError as error:
            self.error = error
            return None
        if token in self.stop_ids:
            self.stopped = True
            return None
        self.tokens.append(token)
        if self._lookup:
            self._lookup.add(token)
        self.stopped = self.answer is not None and self.answer.add(token)
        return token

    def take_text(self) -> str:
        """The text that has become certain since the last call. It raises the request's error, if any."""
        if self.error:
            raise self.error
        return self.answer.take(last=self.done) if self.answer else ""
