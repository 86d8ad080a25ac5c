"""The body of a request to /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from catlass_ep._base.validation import JsonObject, ListOf, must_be
from catlass_ep._engine.params import Count
from catlass_ep._model.templates.choice import ReasoningEffort
from catlass_ep._serve.bodies import NO_FILES, by_type, not_implemented, text_as_list
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json
from catlass_ep._serve.openai.bodies import Body, NamedSchema, Verbosity
from catlass_ep._serve.sampling import SamplingBody

_NOT_STORED = "the server stores nothing, so send the whole conversation in input"
_NO_HOSTED_TOOLS = "the server has no tools of its own"
_NO_LOGPROBS = "/v1/chat/completions gives log-probabilities"


class Text(JsonObject):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class Image(JsonObject):
    file_id: Annotated[None, not_implemented("give the image itself, as a data: URL in image_url")] = None
    image_url: str


_PART_TYPES: dict[str, type[JsonObject]] = {
    **dict.fromkeys(["input_text", "output_text", "text", "refusal"], Text),
    "input_image": Image,
}
_Parts = Annotated[
    ListOf[Annotated[Text | Image, by_type(_PART_TYPES, NO_FILES)]], text_as_list(type="input_text")
]


class Message(JsonObject):
    role: Literal["user", "assistant", "system", "developer"]
    content: _Parts = Field(validation_alias=AliasChoices("content", "text"))


class Reasoning(JsonObject):
    content: ListOf[Text] = Field(default_factory=list)
    summary: ListOf[Text] = Field(default_factory=list)
    encrypted_content: str = ""


class FunctionName(JsonObject):
    name: str
    namespace: str = ""


class FunctionCall(FunctionName):
    call_id: str
    arguments: str


class FunctionCallOutput(JsonObject):
    call_id: str = ""
    output: _Parts


Item = Message | Reasoning | FunctionCall | FunctionCallOutput
_ITEMS: dict[str, type[JsonObject]] = {
    "message": Message,
    "reasoning": Reasoning,
    "function_call": FunctionCall,
    "function_call_output": FunctionCallOutput,
}
_Items = Annotated[
    ListOf[Annotated[Item, by_type(_ITEMS, f"{_NOT_STORED}, with store false", "message")]],
    Field(min_length=1),
    text_as_list(role="user"),
]


class Function(JsonObject):
    type: Literal["function"]
    name: Annotated[str, Field(min_length=1)]
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class Namespace(JsonObject):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: ListOf[Function]


class _OfflineSearch(JsonObject):
    """Codex always offers a search in the pages that the server has cached. We have none, so we omit it."""

    type: Literal["web_search"]
    external_web_access: Annotated[Literal[False], must_be(f"false, since {_NO_HOSTED_TOOLS}")] = Field(
        True, validate_default=True
    )


_TOOLS: dict[str, type[JsonObject]] = {
    "function": Function,
    "namespace": Namespace,
    "web_search": _OfflineSearch,
}
_Tool = Annotated[Function | Namespace | _OfflineSearch, by_type(_TOOLS, "no other is implemented")]


class ChosenFunction(FunctionName):
    type: Literal["function"]


class AllowedTools(JsonObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: ListOf[ChosenFunction]


class _Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class _TextOptions(JsonObject):
    format: _Format = _Format()
    verbosity: Verbosity | None = None


class _ReasoningOptions(JsonObject):
    effort: ReasoningEffort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"


class ResponseBody(SamplingBody, Body):
    input: _Items
    instructions: str = ""
    max_output_tokens: Count | None = None
    tools: ListOf[_Tool] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | ChosenFunction | AllowedTools,
        must_be("auto, none, required, or an object of the type function or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    include: ListOf[str] = Field(default_factory=list)
    metadata: dict[str, str] | None = None
    chat_template_kwargs: Json = Field(default_factory=dict)
    background: Annotated[Literal[False], must_be("false, since the server stores no responses")] = False
    top_logprobs: Annotated[Literal[0], must_be(f"0; {_NO_LOGPROBS}")] = 0
    previous_response_id: Annotated[None, not_implemented(_NOT_STORED)] = None
    conversation: Annotated[None, not_implemented(_NOT_STORED)] = None
    prompt: Annotated[None, not_implemented(_NOT_STORED)] = None
    context_management: Annotated[None, not_implemented("shorten input yourself")] = None
    moderation: Annotated[None, not_implemented("the server has no model for that")] = None
    # The remaining fields cannot change the answer.
    access_programs: Json | None = None
    background_options: Json | None = None
    client_metadata: Json | None = None
    image: Json | None = None
    max_tool_calls: int = 0  # counts only the calls of the server's own tools
    storage_routing: Json | None = None
    stream_options: Json | None = None
    truncation: Literal["auto", "disabled"] = "disabled"  # a prompt that is too long is refused either way

    def settings(self) -> dict[str, Any]:
        """The keywords for ``SamplingParams`` that this body sets."""
        if "message.output_text.logprobs" in self.include:
            raise Refusal(f"include asks for logprobs, but only {_NO_LOGPROBS}", "include")
        wanted = self.text.format
        schema = None if wanted.type == "text" else wanted.described_schema()
        is_prewarming = (self.prompt_cache_options or {}).get("prewarm") is True
        limit = 0 if is_prewarming else self.max_output_tokens
        return self.sampling_settings(max_new_tokens=limit, json_schema=schema)
