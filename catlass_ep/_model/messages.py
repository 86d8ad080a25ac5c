"""The messages and tools of a conversation, in the form that chat templates expect."""

import contextlib
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from catlass_ep._base.errors import InputError
from catlass_ep._base.validation import AnyMapping, JsonObject, ListOf, checked, must_be
from catlass_ep._model.images.parts import GivenImage, image_in, slot_for

Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
# The names under which clients send a model's reasoning. Templates read the first or the second.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # further variables for the chat template
    prefill: str = ""  # the start of the assistant's answer, which the model continues
    images: Sequence[GivenImage] = ()  # the messages hold their slots


# These five classes check only the fields that we read. Any other field reaches the template unchecked.
class _CalledFunction(JsonObject):
    name: str
    arguments: Annotated[str | AnyMapping, must_be("JSON text or an object")]


class CallFields(JsonObject):
    function: _CalledFunction


class MessageFields(JsonObject):
    role: str
    content: Annotated[str | list[Any], must_be("a text or a list of parts")] = Field(
        "", validation_alias=AliasChoices("content", "refusal")
    )
    reasoning: str | None = Field(None, validation_alias=AliasChoices(*REASONING_FIELDS))
    tool_calls: Annotated[ListOf[CallFields] | None, BeforeValidator(lambda calls: calls or None)] = None


class FunctionFields(JsonObject):
    name: Annotated[str, Field(min_length=1)]
    parameters: AnyMapping | None = None


class _ToolFields(JsonObject):
    function: FunctionFields


def conversation_of(messages: Sequence[Any]) -> Conversation:
    """Checks and normalizes messages. Each gets a ``content``: a text, or a list of parts that have texts."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of objects with a role and a content")
    images: list[GivenImage] = []
    all_fields = checked(ListOf[MessageFields], list(messages), "messages")
    normalized = [
        _normalized(given, fields, images) for given, fields in zip(messages, all_fields, strict=True)
    ]
    return Conversation(normalized, images=images)


def opening_with(system: str | None) -> list[Message]:
    """The messages that come before a user's first."""
    return [] if system is None else [{"role": "system", "content": system}]


def question_about(text: str, images: Sequence[Any]) -> Message:
    """A user's message. The images come first, so that other questions about them share their cache."""
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def checked_tools(tools: Any) -> dict[str, Mapping[str, Any]]:
    """Checks tools in OpenAI's form, and returns the ``function`` of each by its name."""
    is_list = isinstance(tools, Collection) and not isinstance(tools, Mapping | str)
    checked(ListOf[_ToolFields], list(tools) if is_list else tools, "tools")
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    if len(functions) < len(tools):
        raise InputError("two of the tools have the same name, but each needs its own")
    return functions


def text_of(message: Message) -> str:
    """The message's content as one text, with a line for each part."""
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def as_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def with_instruction(messages: Sequence[Message], text: str) -> list[Message]:
    """Appends the text to the opening system message, which is added if there is none."""
    first = messages[0]
    if first["role"] != "system":
        return [*opening_with(text), *messages]
    return [{**first, "content": as_paragraphs(text_of(first), text)}, *messages[1:]]


def _normalized(given: Message, fields: MessageFields, images: list[GivenImage]) -> Message:
    """Adds the message's images to ``images``."""
    # Drop nulls, because some templates test only whether a field is present.
    message = {key: value for key, value in given.items() if value is not None and key != "refusal"}
    if not given.keys() & {"content", "tool_calls", "function_call", "refusal", *REASONING_FIELDS}:
        raise InputError(f"the message {given!r:.60} has no content")
    if "function_call" in message:
        raise InputError("a message has a function_call, which is outdated; send it in tool_calls")
    message["role"] = _normalized_role(fields.role)
    message["content"] = fields.content or ""
    if isinstance(message["content"], list):
        message["content"] = [_normalized_part(part, message["role"], images) for part in fields.content]
    if message["role"] not in _ROLES:
        message["content"] = text_of(message)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_normalized_call, calls))
    if fields.reasoning is not None:
        message = {"thinking": fields.reasoning, **message, "reasoning_content": fields.reasoning}
    return message


def _normalized_call(call: Message) -> Message:
    """Templates expect a call's arguments as an object, but OpenAI's clients send them as JSON text."""
    name = call["function"]["name"]
    arguments = call["function"]["arguments"]
    with contextlib.suppress(ValueError, RecursionError):
        arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    if not isinstance(arguments, Mapping):
        raise InputError(
            f"the arguments of a call of {name!r:.40} are {arguments!r:.60}, but must be a JSON object"
        )
    return {"type": "function", **call, "function": {"name": name, "arguments": dict(arguments)}}


def _normalized_role(given: str) -> str:
    """Normalizes the spelling of a known role. Some templates drop a message with a role such as "User"."""
    role = given.strip().lower().replace("developer", "system")
    return role if role in _ROLES else given


def _normalized_part(part: Any, role: str, images: list[GivenImage]) -> dict[str, str]:
    if image := image_in(part, f"image {len(images) + 1}"):
        images.append(image)
        # Templates take images only from the user. In another's message, the slot stands in the text.
        return {"type": "image" if role == "user" else "text", "text": slot_for(len(images) - 1)}
    text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise InputError(f"a message has the part {part!r:.40}, but only texts and images can be read")
    return {"type": "text", "text": text}
