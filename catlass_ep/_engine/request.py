"""One prompt on its way to an answer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import onnxruntime as ort

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._engine.cache_key import CacheKey
from catlass_ep._engine.lora import Lora
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.sampling import Logits, Logprob, Sampler, logprob_of
from catlass_ep._engine.step import PromptImage, PromptInputs, StepOutputs
from catlass_ep._model.graph_names import LOGITS


class Piece(NamedTuple):
    """What a caller hears of a request: one for each token of the answer, and then a last one."""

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
    """A prompt with its settings, and its results: the fields from ``tokens`` on.

    The engine's thread fills those in ahead of the caller, so they may hold more than has been read.
    """

    prompt: list[int]
    params: SamplingParams
    limit: int  # of new tokens, which the context or the pool may lower
    sampler: Sampler
    stop_ids: frozenset[int] = frozenset()
    answer: AnswerText | None = None  # None if only token ids are wanted
    scored_from: int | None = None  # the prompt's tokens from this one on get log-probabilities too
    inputs: PromptInputs = PromptInputs()  # noqa: RUF009
    adapter: Lora | None = None
    output: str = LOGITS  # which of a step's outputs the request reads
    owner: str | None = None  # only requests of one owner share caches; None shares with nobody
    history_length: int = 0  # of the prefix that the next turn's prompt will repeat
    opening_length: int = 0  # of the prefix that comes from the chat template, and is no secret
    one_row_per_step: bool = False  # each token whose outputs are needed gets a decode step
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)  # of the answer
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    reused: int = 0  # tokens of the prompt that were in the cache already
    stopped: bool = False  # by a stop token or a stop string
    error: Exception | None = None
    cancelled: bool = False
    is_cut_short: bool = False  # the caller has not read all of the pieces
    on_cancel: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        boundaries = [self.opening_length, self.history_length, len(self.prompt)]
        boundaries += [image.end for image in self.inputs.images]
        adapter = self.adapter.digest if self.adapter else ""
        self.key = CacheKey(self.prompt, self.inputs, self.owner, adapter, boundaries)
        self._answer_position = max(self.inputs.positions, default=len(self.prompt) - 1) + 1
        self.embeddings = dict(self.inputs.embeddings)  # with those of the images that have been encoded
        # The engine's thread sets this, and the request then waits until its caller has encoded the images.
        self.awaited_images: list[PromptImage] = []
        self._image_run = ort.RunOptions() if self.inputs.images else None

    def missing_images(self, cached: int) -> list[PromptImage]:
        """The images that the steps after so many cached tokens need, and that are not yet encoded."""
        return [
            image
            for image in self.inputs.images
            if image.end > cached and image.end - 1 not in self.embeddings
        ]

    def encode_awaited_images(self) -> None:
        """Called on the caller's thread, so that the steps of other requests go on meanwhile."""
        try:
            for image in self.awaited_images:
                if not self.cancelled:
                    rows = image.embeddings(self.owner, self._image_run)
                    self.embeddings.update(zip(image.indices, rows, strict=True))
        except InputError as error:
            self.error = None if self.cancelled else error
        self.awaited_images = []

    def drop_images(self) -> None:
        self.inputs = self.inputs._replace(images=())
        self.embeddings = {}

    def position_at(self, depth: int) -> int:
        """The position of the token that has ``depth`` tokens before it."""
        if depth < len(self.inputs.positions):
            return self.inputs.positions[depth]
        return self._answer_position + depth - len(self.prompt)

    def cancel(self) -> None:
        """Any thread may call it."""
        self.cancelled = True
        if self._image_run:
            self._image_run.terminate = True
        if self.on_cancel:
            self.on_cancel()

    @property
    def cache_length(self) -> int:
        """The most tokens that its cache will hold. The last token of an answer is never stored."""
        return len(self.prompt) + max(self.limit - 1, 0)

    @property
    def done(self) -> bool:
        is_full = len(self.tokens) == self.limit and self.next_prompt_row is None
        return is_full or self.stopped or self.cancelled or self.error is not None

    @property
    def finish(self) -> str:
        if self.is_cut_short:
            return "cancelled"
        if self.stopped:
            return "stop"
        return "length" if len(self.tokens) == self.limit else "cancelled"

    @property
    def next_prompt_row(self) -> int | None:
        """The next token of the prompt whose outputs ``take_prompt_rows`` needs, if any."""
        if self.scored_from is None:
            return None
        predicted = self.scored_from + len(self.prompt_logprobs)
        return predicted - 1 if predicted < len(self.prompt) else None

    def take_prompt_rows(self, rows: Logits) -> Logits:
        """Takes the logits that predict the prompt's tokens, and returns the rest."""
        first = self.next_prompt_row
        if first is None:
            return rows
        tokens = self.prompt[first + 1 : first + 1 + len(rows)]
        for token, logits in zip(tokens, rows, strict=False):
            self.prompt_logprobs.append(logprob_of(token, logits, self.params.logprobs or 0))
        return rows[len(tokens) :]

    @property
    def max_guesses(self) -> int:
        """Guessing starts after the answer's first token, and never passes the limit."""
        return self.limit - len(self.tokens) - 1 if self.tokens and self.params.speculate is not False else 0

    def advance(self, logits: Logits) -> int | None:
        """Picks the next token, and returns it if it joins the answer."""
        token = self.sampler.pick(logits)
        if token in self.stop_ids:
            self.stopped = True
            return None
        if self.params.logprobs is not None:
            self.logprobs.append(logprob_of(token, logits, self.params.logprobs))
        self.key.add(token, self._answer_position + len(self.tokens))
        self.tokens.append(token)
        self.stopped = self.answer is not None and self.answer.add(token)
        return token

    @property
    def outputs(self) -> tuple[str, ...]:
        """All of a step's outputs that the request needs."""
        return (self.output,)

    def observe(self, outputs: StepOutputs, row: int) -> None:
        """Shows a subclass the row of the outputs from which the answer's last token was picked."""

    def take_text(self) -> str:
        """The text that has become certain since the last call."""
        return self.answer.take(self.done) if self.answer and not self.error else ""


class ForwardRequest(Request):
    """Generates nothing, and fills ``rows`` with one output of the prompt's last tokens."""

    def __init__(self, prompt: list[int], rows: Array, **fields: Any) -> None:
        params = SamplingParams(max_new_tokens=0)
        super().__init__(prompt, params, 0, Sampler(params), **fields)
        self._unfilled = rows

    @property
    def next_prompt_row(self) -> int | None:
        return len(self.prompt) - len(self._unfilled) if len(self._unfilled) else None

    def take_prompt_rows(self, rows: Logits) -> Logits:
        self._unfilled[: len(rows)] = rows
        self._unfilled = self._unfilled[len(rows) :]
        return rows[:0]
