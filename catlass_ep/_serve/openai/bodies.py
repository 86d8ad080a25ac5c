"""The request fields that several of OpenAI's paths share."""

from typing import Annotated, Any, Literal

from pydantic import Field

from catlass_ep._base.validation import JsonObject, ListOf, must_be
from catlass_ep._engine.params import Count
from catlass_ep._serve.bodies import RequestBody
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json
from catlass_ep._serve.sampling import SamplingBody, Stops

MOST_ANSWERS = 128
Verbosity = Literal["low", "medium", "high"]


class Body(RequestBody):
    """The fields that all of OpenAI's paths accept. None of them changes the answer."""

    user: str = ""
    metadata: Json | None = None
    store: bool = False
    service_tier: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    prompt_cache_options: Json | None = None


class _StreamOptions(JsonObject):
    include_usage: bool = False
    include_obfuscation: bool = False


class NamedSchema(JsonObject):
    name: str = ""
    description: str = ""
    strict: bool = True
    content: Json = Field(default={"type": "object"}, alias="schema")

    def described_schema(self) -> Json:
        return ({"description": self.description} if self.description else {}) | self.content


class _ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    def wanted_schema(self) -> Json | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        if self.json_schema is None:
            raise Refusal("the request has no response_format.json_schema", "response_format.json_schema")
        return self.json_schema.described_schema()


class GenerationBody(SamplingBody, Body):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_ANSWERS)] = 1
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat()
    stop: Stops | None = None

    def settings(self, prompt_count: int = 1) -> dict[str, Any]:
        """The keywords for ``SamplingParams`` that this body sets."""
        answers = self.n * prompt_count
        if answers > MOST_ANSWERS:
            raise Refusal(f"the request asks for {answers} answers, but the limit is {MOST_ANSWERS}", "n")
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        schema = self.response_format.wanted_schema()
        return self.sampling_settings(answers, max_new_tokens=limit, stop=self.stop, json_schema=schema)


TextsOrTokens = Annotated[
    str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]],
    must_be("a text, a list of texts, a list of token ids, or a list of such lists"),
]


def one_or_more(param: str, value: TextsOrTokens) -> list[Any]:
    """Returns a list of inputs. A single text, or a flat list of token ids, is one input."""
    if value == []:
        raise Refusal(f"{param} is an empty list, but needs at least one text", param)
    return [value] if isinstance(value, str) or isinstance(value[0], int) else list(value)
