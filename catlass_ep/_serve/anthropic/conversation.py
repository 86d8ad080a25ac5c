"""Translates the body of a request to /v1/messages into a ``ChatInput``."""

import json
from collections.abc import Iterator, Sequence

from catlass_ep._engine.chat_input import ChatInput
from catlass_ep._model.messages import as_paragraphs
from catlass_ep._serve.anthropic.body import (
    Body,
    Image,
    Message,
    Text,
    Thinking,
    Tool,
    ToolChange,
    ToolReference,
    ToolResult,
    ToolUse,
)
from catlass_ep._serve.blocks import unsealed
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.history import History, Part, function_tool, image_part
from catlass_ep._serve.json_text import Json

# Claude Code starts its system prompt with this line for Anthropic's accounts. It differs between
# conversations, so nothing after it could be reused from the cache.
_BILLING_LINE = "x-anthropic-billing-header:"
_ROLE_OF_BLOCK = {
    Image: "user",
    Thinking: "assistant",
    ToolUse: "assistant",
    ToolResult: "user",
    ToolChange: "system",
}


def chat_input(body: Body, thinks_by_default: bool) -> ChatInput:
    messages = _messages(body)
    prefill = _take_prefill(messages)
    thinks = body.thinking.type != "disabled" if body.thinking else thinks_by_default and not prefill
    if thinks and prefill:
        raise Refusal("thinking cannot go with a last message from the assistant, which starts the answer")
    return ChatInput(
        messages=messages,
        tools=list(map(_function, _shown_tools(body))),
        tool_choice=_tool_choice(body),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        template_variables=body.chat_template_kwargs,
        reasoning_effort=_effort(body) if thinks else "none",
        reasoning_budget=body.thinking.budget_tokens if body.thinking else None,
        prefill=prefill,
    )


def _messages(body: Body) -> list[Json]:
    history = History()
    texts = (block.text for block in body.system if not block.text.startswith(_BILLING_LINE))
    if system := as_paragraphs(*texts):
        history.add_message("system", [system])
    last_user = max((i for i, message in enumerate(body.messages) if message.role == "user"), default=0)
    for index, message in enumerate(body.messages):
        _check_roles(index, message)
        if message.clear_at == "never" or index >= last_user:
            _add_message(history, message)
    kept = [edit.keep for edit in body.context_management.edits if edit.keep != "all"]
    if counts := [turns.value for turns in kept if turns.type == "thinking_turns"]:
        history.forget_reasoning(min(counts))
    return history.messages()


def _check_roles(index: int, message: Message) -> None:
    for place, block in enumerate(message.content):
        role = _ROLE_OF_BLOCK.get(type(block), message.role)
        if role != message.role:
            where = f"messages[{index}].content[{place}]"
            raise Refusal(f"{where} is in a message of the {message.role}, but needs the role {role}", where)


def _add_message(history: History, message: Message) -> None:
    parts = []
    for block in message.content:
        match block:
            case Text() | Image():
                parts.append(_part_of(block))
            case Thinking():
                history.add_reasoning(block.thinking or unsealed(block.signature))
            case ToolUse():
                history.add_call(block.id, block.name, block.input)
            case ToolResult():
                history.add_result(block.tool_use_id, _result_parts(block))
    if parts:
        history.add_message(message.role, parts)


def _part_of(block: Text | Image | ToolReference) -> Part:
    if isinstance(block, Image):
        return image_part(f"data:;base64,{block.source.data}")
    return block.text if isinstance(block, Text) else f"You can now call the tool {block.name}."


def _result_parts(result: ToolResult) -> list[Part]:
    parts = list(map(_part_of, result.content))
    has_failed = result.is_error or result.status == "failed"
    return ["The call failed.", *parts] if has_failed else parts


def _take_prefill(messages: list[Json]) -> str:
    """Removes a last message of the assistant, and returns its text, which the model continues."""
    if not messages or messages[-1]["role"] != "assistant":
        return ""
    last = messages.pop()
    if last.keys() != {"role", "content"}:
        raise Refusal("the last of the messages is the assistant's, so it may have only text", "messages")
    return str(last["content"])


def _shown_tools(body: Body) -> list[Tool]:
    is_shown = dict(_tool_changes(body.messages))
    return [tool for tool in body.tools if is_shown.get(tool.name, not tool.defer_loading)]


def _tool_changes(messages: Sequence[Message]) -> Iterator[tuple[str, bool]]:
    """The name of each tool that the conversation adds or removes, with whether it is added."""
    for block in (block for message in messages for block in message.content):
        if isinstance(block, ToolChange):
            yield block.tool.name, block.type == "tool_addition"
        elif isinstance(block, ToolResult):
            yield from ((part.name, True) for part in block.content if isinstance(part, ToolReference))


def _function(tool: Tool) -> Json:
    examples = (f"Example: {json.dumps(example, ensure_ascii=False)}" for example in tool.input_examples)
    return function_tool(
        tool.name, as_paragraphs(tool.description, *examples), tool.input_schema, tool.strict
    )


def _tool_choice(body: Body) -> str:
    choice = body.tool_choice
    return {"any": "required", "tool": choice.name}.get(choice.type, choice.type)


def _effort(body: Body) -> str:
    """A system message may change the effort for the turns after it."""
    configs = [body.output_config, *(message.output_config for message in body.messages)]
    return next((config.effort for config in reversed(configs) if config.effort), "medium")
