"""One prompt on its way to an answer."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from catlass_ep._base.errors import InputError
from catlass_ep._engine.lookup import Lookup
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.sampling import Logits, Logprob, Sampler, TokenFilter, logprob_of


class Piece(NamedTuple):
    token: int | None  # None in the last piece
    text: str


class AnswerText(Protocol):
    """Turns an answer's tokens into text. Both methods are called on the engine's thread."""

    def add(self, token: int) -> bool:
        """Returns whether the answer ends here."""

    def take(self, last: bool) -> str:
        """The text that has become certain since the call before."""


@dataclass(eq=False)
class Request:
    """``Engine.request`` makes one, and running it fills in the fields from ``tokens`` on."""

    prompt: list[int]
    params: SamplingParams
    limit: int  # of new tokens, which the model's context may lower
    stop_ids: frozenset[int]
    answer: AnswerText | None  # None if only token ids are wanted
    constraint: TokenFilter | None = None
    scored_from: int | None = None  # the prompt's tokens from this one on get log-probabilities too
    looks_up: bool = False  # it guesses tokens from its earlier text
    owner: str = ""  # caches are shared only between requests with the same owner
    history_length: int = 0  # so many of the prompt's first tokens will also start the next turn's prompt
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # of the answer
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    cancelled: bool = False  # any thread may set it
    reused: int = 0  # tokens of the prompt that were in the cache already
    stopped: bool = False  # by a stop token or a stop string
    error: InputError | None = None

    def __post_init__(self) -> None:
        self._sampler = Sampler(self.params, self.prompt, self.constraint)
        self._lookup = Lookup(self.prompt) if self.looks_up and self.limit > 2 else None

    def cancel(self) -> None:
        """Any thread may call it."""
        self.cancelled = True

    @property
    def room(self) -> int:
        """The most tokens that its cache will hold. The last token of an answer is never stored."""
        return len(self.prompt) + max(self.limit - 1, 0)

    @property
    def done(self) -> bool:
        is_full = len(self.tokens) == self.limit and self.first_unscored is None
        return is_full or self.stopped or self.cancelled or self.error is not None

    @property
    def finish(self) -> str:
        return "stop" if self.stopped else "length" if len(self.tokens) == self.limit else "cancelled"

    @property
    def first_unscored(self) -> int | None:
        """The place of the prompt's next token that needs a log-probability."""
        place = len(self.prompt) if self.scored_from is None else self.scored_from + len(self.prompt_logprobs)
        return place if place < len(self.prompt) else None

    def score(self, rows: list[Logits]) -> list[Logits]:
        """Takes the logits that predict the prompt's own tokens, and returns the rest."""
        if (first := self.first_unscored) is None:
            return rows
        tokens = self.prompt[first : first + len(rows)]
        try:
            for token, logits in zip(tokens, rows, strict=False):
                self.prompt_logprobs.append(logprob_of(token, logits, self.params.logprobs or 0))
        except InputError as error:
            self.error = error
        return [] if self.done else rows[len(tokens) :]

    @property
    def most_guesses(self) -> int:
        return self.limit - len(self.tokens) - 1 if self.tokens and self.params.speculate is not False else 0

    def guesses(self) -> list[int]:
        """The tokens that may come next, to judge by its earlier text."""
        return self._lookup.guess(self.most_guesses) if self._lookup else []

    def foresee(self, logits: Logits, ahead: int) -> int:
        return self._sampler.foresee(logits, ahead)

    def advance(self, logits: Logits) -> int | None:
        """Picks the next token, and returns it if it joins the answer."""
        try:
            token = self._sampler.pick(logits)
            if self.params.logprobs is not None and token not in self.stop_ids:
                self.logprobs.append(logprob_of(token, logits, self.params.logprobs))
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
        return self.answer.take(self.done) if self.answer else ""
