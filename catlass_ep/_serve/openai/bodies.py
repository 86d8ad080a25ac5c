"""The fields that chat completions and completions share, and the engine's settings that they stand for."""

from typing import Annotated, Any, Literal, Self, cast

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from catlass_ep._base.errors import InputError, refuse_unknown
from catlass_ep._base.validation import LONGEST_NAME, FieldError, JsonObject, ListOf, checked, must_be
from catlass_ep._engine.params import Count, SamplingParams
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json

MOST_ANSWERS = 128
MOST_STOPS = 16
LONGEST_STOP = 256
MOST_BIASES = 65_536  # over all answers, since each has its own copy
LONGEST_SALT = 1024
_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "ignore_eos", "grammar"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def not_implemented(advice: str) -> Any:
    """The type of a field that would change the answer, and so may only be empty."""

    def check(value: Any, info: ValidationInfo) -> Any:
        if value not in ("", []):
            raise ValueError(f"{info.field_name} is not implemented; {advice}")
        return None

    return BeforeValidator(check)


def _token_biases(biases: Any) -> Any:
    """The keys of a JSON object are texts, though these stand for numbers."""
    if not isinstance(biases, dict):
        return biases
    checked = {int(key) if key.isdecimal() and len(key) < 10 else key[:40]: x for key, x in biases.items()}
    SamplingParams(logit_bias=checked)
    return checked


def _stop_texts(stop: str | list[str]) -> list[str]:
    texts = [stop] if isinstance(stop, str) else stop
    if len(texts) > MOST_STOPS or any(len(text) > LONGEST_STOP for text in texts):
        raise ValueError(f"stop may have {MOST_STOPS} texts, each of up to {LONGEST_STOP} characters")
    return [text for text in texts if text]


_Stops = Annotated[str | ListOf[str], must_be("a text or a list of texts"), AfterValidator(_stop_texts)]


class Body(JsonObject):
    """These fields change no answer, so each path accepts them."""

    model: str = ""
    user: str = ""
    metadata: Json | None = None
    store: bool = False
    service_tier: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: Json | None = None
    # Only generating keeps a cache.
    cache_salt: Annotated[str, Field(max_length=LONGEST_SALT)] = ""

    @classmethod
    def read(cls, content: Json) -> Self:
        """Checks a request's body. An unknown field is refused, since it may be a mistyped one."""
        for name in (name[:LONGEST_NAME] for name, value in content.items() if value is not None):
            try:
                refuse_unknown("the request", [name], cls.model_fields)
            except InputError as error:
                raise Refusal(str(error), name) from None
        try:
            return cast(Self, checked(cls, content))
        except FieldError as error:
            raise Refusal(str(error), error.field) from None


class _StreamOptions(JsonObject):
    include_usage: bool = False
    include_obfuscation: bool = False


class _JsonSchema(JsonObject):
    name: str = ""
    description: str = ""
    strict: bool = True
    content: Json = Field({"type": "object"}, alias="schema")


class _ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    def wanted_schema(self) -> Json | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        if (wanted := self.json_schema) is None:
            raise Refusal("the request has no response_format.json_schema", "response_format.json_schema")
        return ({"description": wanted.description} if wanted.description else {}) | wanted.content


class GenerationBody(Body):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat()
    stop: _Stops = Field(default_factory=list)
    seed: int | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_token_biases)] = Field(default_factory=dict)
    temperature: float | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    # OpenAI has none of the rest.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    grammar: str | None = None

    @field_validator("temperature", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
    @classmethod
    def _in_range(cls, value: Any, info: ValidationInfo) -> Any:
        SamplingParams(**{str(info.field_name): value})
        return value

    def settings(self, prompt_count: int = 1) -> dict[str, Any]:
        """Those of ``SamplingParams`` that the body sets."""
        self._check_size(self.n * prompt_count)
        settings = self.model_dump(include=set(_SAMPLING), exclude_none=True)
        if self.top_k in (0, -1):
            settings["top_k"] = None
        if self.top_p == 0:
            # The smallest nucleus is the likeliest token alone.
            settings |= {"top_p": None, "top_k": 1}
        given = {
            "max_new_tokens": self.max_tokens
            if self.max_completion_tokens is None
            else self.max_completion_tokens,
            "seed": None if self.seed is None else self.seed % 2**64,
            "stop": self.stop,
            "logit_bias": self.logit_bias or None,
            "json_schema": self.response_format.wanted_schema(),
        }
        return settings | {name: value for name, value in given.items() if value is not None}

    def _check_size(self, answers: int) -> None:
        if answers > MOST_ANSWERS:
            raise Refusal(f"the request asks for {answers} answers, but the limit is {MOST_ANSWERS}", "n")
        if (biases := answers * len(self.logit_bias)) > MOST_BIASES:
            message = f"logit_bias has {biases:,} entries over all answers, but the limit is {MOST_BIASES:,}"
            raise Refusal(message, "logit_bias")


TextsOrTokens = Annotated[
    str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]],
    must_be("a text, a list of texts, a list of token ids, or a list of such lists"),
]


def one_or_more(param: str, value: TextsOrTokens) -> list[Any]:
    """A text, or a list of token ids, counts as one."""
    if value == []:
        raise Refusal(f"{param} is an empty list, but needs at least one text", param)
    return [value] if isinstance(value, str) or isinstance(value[0], int) else list(value)
