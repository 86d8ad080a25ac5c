"""The request fields that several of OpenAI's paths share, and their translation to ``SamplingParams``."""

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
MOST_BIASES = 65_536  # entries of logit_bias times answers, since each answer has its own copy
LONGEST_SALT = 1024
# Fields that have the same name and the same limits in SamplingParams.
_SAME_LIMITS = ("temperature", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


def not_implemented(advice: str) -> Any:
    """For a field that we do not implement: refuses any value but an empty one, rather than ignore it."""

    def check(value: Any, info: ValidationInfo) -> Any:
        if value not in ("", []):
            raise ValueError(f"{info.field_name} is not implemented; {advice}")
        return None

    return BeforeValidator(check)


def _token_biases(biases: Any) -> Any:
    """Converts the keys of logit_bias, which JSON writes as strings, to token ids, and checks the limits."""
    if not isinstance(biases, dict):
        return biases
    by_id = {int(key) if key.isdecimal() and len(key) < 10 else key: bias for key, bias in biases.items()}
    return SamplingParams(logit_bias=by_id).logit_bias


def _stop_texts(stop: str | list[str]) -> list[str]:
    texts = [stop] if isinstance(stop, str) else stop
    if len(texts) > MOST_STOPS or any(len(text) > LONGEST_STOP for text in texts):
        raise ValueError(f"stop may have {MOST_STOPS} texts, each of up to {LONGEST_STOP} characters")
    return [text for text in texts if text]


_Stops = Annotated[str | ListOf[str], must_be("a text or a list of texts"), AfterValidator(_stop_texts)]


class Body(JsonObject):
    """The fields that every path accepts. None of them changes the answer."""

    model: str = ""
    user: str = ""
    metadata: Json | None = None
    store: bool = False
    service_tier: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: Json | None = None
    # Requests with different salts share no cached prompts. /v1/embeddings has no cache, and ignores this.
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
        wanted = self.json_schema
        if wanted is None:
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
    # The remaining fields are extensions, which OpenAI's API lacks.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    grammar: str | None = None

    @field_validator(*_SAME_LIMITS)
    @classmethod
    def _check_limits(cls, value: Any, info: ValidationInfo) -> Any:
        SamplingParams(**{str(info.field_name): value})
        return value

    def settings(self, prompt_count: int = 1) -> dict[str, Any]:
        """The keywords for ``SamplingParams`` that this body sets."""
        self._check_size(self.n * prompt_count)
        same_names = {*_SAME_LIMITS, "top_p", "top_k", "ignore_eos", "grammar"}
        settings = self.model_dump(include=same_names, exclude_none=True)
        if self.top_k in (0, -1):
            settings["top_k"] = None
        if self.top_p == 0:
            # A top_p of 0 keeps only the likeliest token. SamplingParams refuses 0, so use top_k instead.
            settings |= {"top_p": None, "top_k": 1}
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        given = {
            "max_new_tokens": limit,
            "seed": None if self.seed is None else self.seed % 2**64,
            "stop": self.stop,
            "logit_bias": self.logit_bias or None,
            "json_schema": self.response_format.wanted_schema(),
        }
        return settings | {name: value for name, value in given.items() if value is not None}

    def _check_size(self, answers: int) -> None:
        if answers > MOST_ANSWERS:
            raise Refusal(f"the request asks for {answers} answers, but the limit is {MOST_ANSWERS}", "n")
        biases = answers * len(self.logit_bias)
        if biases > MOST_BIASES:
            message = f"logit_bias has {biases:,} entries over all answers, but the limit is {MOST_BIASES:,}"
            raise Refusal(message, "logit_bias")


TextsOrTokens = Annotated[
    str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]],
    must_be("a text, a list of texts, a list of token ids, or a list of such lists"),
]


def one_or_more(param: str, value: TextsOrTokens) -> list[Any]:
    """Returns a list of inputs. A single text, or a flat list of token ids, is one input."""
    if value == []:
        raise Refusal(f"{param} is an empty list, but needs at least one text", param)
    return [value] if isinstance(value, str) or isinstance(value[0], int) else list(value)
