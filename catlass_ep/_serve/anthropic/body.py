"""The body of a request to /v1/messages."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from catlass_ep._base.validation import JsonObject, ListOf, must_be
from catlass_ep._engine.params import Count
from catlass_ep._model.templates.choice import ReasoningEffort
from catlass_ep._serve.bodies import NO_FILES, by_type, not_implemented, text_as_list
from catlass_ep._serve.json_text import Json
from catlass_ep._serve.sampling import SamplingBody, Stops

_AS_TEXT_BLOCK = text_as_list(type="text")


class Text(JsonObject):
    text: str


class _ImageData(JsonObject):
    data: str


class Image(JsonObject):
    source: Annotated[_ImageData, by_type({"base64": _ImageData}, "the server fetches and stores no image")]


class Thinking(JsonObject):
    thinking: str = ""
    signature: str = Field("", validation_alias=AliasChoices("signature", "data"))


class ToolUse(JsonObject):
    id: str
    name: str
    input: Json


class ToolReference(JsonObject):
    """Names a tool with ``defer_loading``, which the model is shown from then on."""

    type: Literal["tool_reference"]
    name: str = Field(validation_alias=AliasChoices("tool_name", "name"))


_ResultBlock = Annotated[
    Text | Image | ToolReference,
    by_type({"text": Text, "image": Image, "tool_reference": ToolReference}, NO_FILES),
]


class ToolResult(JsonObject):
    tool_use_id: str
    content: Annotated[ListOf[_ResultBlock], _AS_TEXT_BLOCK] = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class ToolChange(JsonObject):
    type: Literal["tool_addition", "tool_removal"]
    tool: ToolReference


Block = Text | Image | Thinking | ToolUse | ToolResult | ToolChange
_BLOCKS: dict[str, type[JsonObject]] = {
    "text": Text,
    "image": Image,
    "thinking": Thinking,
    "redacted_thinking": Thinking,
    "tool_use": ToolUse,
    "tool_result": ToolResult,
    "tool_addition": ToolChange,
    "tool_removal": ToolChange,
}


class _Effort(JsonObject):
    effort: ReasoningEffort | None = None


class Message(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[ListOf[Annotated[Block, by_type(_BLOCKS, NO_FILES)]], _AS_TEXT_BLOCK]
    # Only a system message has these two.
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _Effort = _Effort()


class Tool(JsonObject):
    name: str
    description: str = ""
    input_schema: Json
    input_examples: ListOf[Json] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False


class _ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(JsonObject):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: str = "summarized"


class _Format(JsonObject):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")


class _OutputConfig(_Effort):
    format: _Format | None = None
    task_budget: Annotated[None, not_implemented("limit each answer with max_tokens")] = None


class _ThinkingTurns(JsonObject):
    type: Literal["thinking_turns", "all"] = "thinking_turns"
    value: Annotated[int, Field(ge=1)] = 1


class _ClearThinking(JsonObject):
    keep: Annotated[Literal["all"] | _ThinkingTurns, must_be("all, or a number of thinking_turns")] = (
        _ThinkingTurns()
    )


_Edit = Annotated[
    _ClearThinking, by_type({"clear_thinking_20251015": _ClearThinking}, "shorten messages yourself")
]


class _ContextManagement(JsonObject):
    edits: ListOf[_Edit] = Field(default_factory=list)


class _Resumption(JsonObject):
    type: Literal["disabled"]


_SystemBlock = Annotated[Text, by_type({"text": Text}, "a system prompt has only text")]
_OwnTool = Annotated[Tool, by_type({"custom": Tool}, "the server has no tools of its own", "custom")]


class Body(SamplingBody):
    messages: Annotated[ListOf[Message], Field(min_length=1)]
    system: Annotated[ListOf[_SystemBlock], _AS_TEXT_BLOCK] = Field(default_factory=list)
    max_tokens: Count | None = None
    stop_sequences: Stops | None = None
    tools: ListOf[_OwnTool] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # the older name of output_config.format
    context_management: _ContextManagement = _ContextManagement()
    chat_template_kwargs: Json = Field(default_factory=dict)
    resumption: _Resumption | None = None
    compaction: Annotated[None, not_implemented("shorten messages yourself")] = None
    container: Annotated[None, not_implemented("the server runs no code")] = None
    mcp_servers: Annotated[None, not_implemented("give their tools as tools")] = None
    thread: Annotated[None, not_implemented("send the whole conversation in messages")] = None
    # The remaining fields cannot change the answer.
    billing_policy: Json | None = None
    cache_control: Json | None = None
    diagnostics: Json | None = None
    fallback_credit_token: Any = None
    fallbacks: Any = None  # these are tried only after a refusal by policy, which we never give
    inference_geo: str = ""
    metadata: Json | None = None
    server_timeout_minutes: int = 0
    service_tier: str = ""
    speed: str = ""

    def settings(self) -> dict[str, Any]:
        """The keywords for ``SamplingParams`` that this body sets."""
        wanted = self.output_config.format or self.output_format
        schema = wanted.content if wanted else None
        return self.sampling_settings(
            max_new_tokens=self.max_tokens, stop=self.stop_sequences, json_schema=schema
        )
