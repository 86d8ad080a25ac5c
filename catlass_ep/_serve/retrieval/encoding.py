"""What embedding and reranking share: the fields for prompts and truncation, and the limits."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._base.validation import must_be
from catlass_ep._model.encoder_texts import EncoderInput, Prompt, Truncation
from catlass_ep._model.tokenizer import check_unicode
from catlass_ep._serve.errors import Refusal, context_length_exceeded
from catlass_ep._serve.models import EncoderModel
from catlass_ep._serve.openai.bodies import Body
from catlass_ep._serve.work import TokenCounts, Work

MOST_TEXTS = 2048
# These limits are in characters, so that they need no tokenizing. This allows 2,048 texts of 512 tokens.
MOST_CHARACTERS = 4_000_000
LONGEST_TEXT = 400_000
LONGEST_PROMPT = 10_000

_Side = Annotated[
    Literal["left", "right"], BeforeValidator(lambda side: side.lower() if isinstance(side, str) else side)
]
_Truncate = Annotated[bool | Literal["NONE", "START", "END"], must_be("true, false, NONE, START or END")]
# vLLM's clients send -1 for the model's own limit.
_TokenLimit = Annotated[
    Annotated[int, Field(ge=1)] | Literal[-1], must_be("a positive number of tokens, or -1")
]


class EncodingBody(Body):
    """Each server has its own names for these fields, and we take those of all."""

    prompt_name: Annotated[str, Field(max_length=LONGEST_PROMPT)] | None = None
    instruction: Annotated[str, Field(max_length=LONGEST_PROMPT)] | None = None
    truncate: _Truncate | None = None
    truncation: bool | None = None
    truncate_prompt_tokens: _TokenLimit | None = None
    truncation_side: _Side | None = None
    truncation_direction: _Side | None = None

    def may_truncate(self, by_default: bool) -> bool:
        given = [x for x in (self.truncate, self.truncation, self.truncate_prompt_tokens) if x is not None]
        return any(choice not in (False, "NONE") for choice in given) if given else by_default

    def wanted_truncation(self) -> Truncation:
        side = self.truncation_side or self.truncation_direction
        if self.truncate in ("START", "END"):
            side = "left" if self.truncate == "START" else "right"
        return Truncation(None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens, side)


class Encoding(Work):
    """A request whose texts are checked and tokenized first, and then run batch by batch."""

    def __init__(self, model: EncoderModel, body: EncodingBody) -> None:
        self._model = model
        self._texts = model.runner.texts
        self._may_truncate = body.may_truncate(model.truncates)
        self._inputs: list[EncoderInput] = []
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True

    def token_counts(self) -> TokenCounts:
        return TokenCounts(sum(len(entry.ids) for entry in self._inputs))

    def _usage(self) -> dict[str, int]:
        return dict.fromkeys(["prompt_tokens", "total_tokens"], self.token_counts().prompt)

    def _run(self) -> Array:
        return self._model.run(self._inputs, lambda: self._is_cancelled)

    def _chosen_prompt(self, body: EncodingBody) -> Prompt:
        body.only_one_of("prompt_name", "instruction")
        with naming_field("instruction" if body.prompt_name is None else "prompt_name"):
            return self._texts.prompt(body.prompt_name, body.instruction)

    def _check_texts(self, param: str, texts: Sequence[str], repeated: int) -> None:
        """``repeated`` counts the characters that go with each text, such as a query's."""
        if len(texts) > MOST_TEXTS:
            raise Refusal(f"{param} has {len(texts):,} texts, but the limit is {MOST_TEXTS:,}", param)
        count = sum(map(len, texts)) + repeated * len(texts)
        if count > MOST_CHARACTERS:
            message = (
                f"{param} comes to {count:,} characters, but the limit is {MOST_CHARACTERS:,} in one request"
            )
            raise Refusal(message, param)
        for index, text in enumerate(texts):
            self._check_text(param, f"{param}[{index}]", text)

    def _check_text(self, param: str, name: str, text: str) -> None:
        if len(text) > LONGEST_TEXT:
            problem = f"{name} has {len(text):,} characters, past the limit of {LONGEST_TEXT:,}"
            raise context_length_exceeded(self._texts.max_tokens, problem, param)
        with naming_field(param):
            check_unicode(name, text)

    def _take_inputs(self, param: str, inputs: Iterable[EncoderInput]) -> None:
        with naming_field(param):
            for index, entry in enumerate(inputs):
                self._check_input(param, f"{param}[{index}]", entry)
                self._inputs.append(entry)

    def _check_input(self, param: str, name: str, entry: EncoderInput) -> None:
        if entry.is_truncated and not self._may_truncate:
            problem = f"{name} comes to more; split it, set truncate to true, or serve with --truncate"
            raise context_length_exceeded(self._texts.max_tokens, problem, param)
        if not entry.ids.size:
            raise Refusal(f"{name} has no tokens", param)


@contextmanager
def naming_field(param: str) -> Iterator[None]:
    """Turns an InputError into a refusal that names this field of the body."""
    try:
        yield
    except InputError as error:
        raise Refusal(str(error), param) from None
