"""Makes the prompt of a chat request. Every API's conversations reach the engine through here."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from catlass_ep._base.errors import ContextLengthError
from catlass_ep._engine.chat import ChatPrompt
from catlass_ep._engine.chat_input import ChatInput
from catlass_ep._engine.engine import Engine
from catlass_ep._model.messages import Message
from catlass_ep._serve.errors import context_length_exceeded
from catlass_ep._serve.json_text import check_counts
from catlass_ep._serve.models import LanguageModel, cache_owner


def chat_prompt(
    model: LanguageModel, chat: ChatInput, settings: Mapping[str, Any], key_id: str, salt: str
) -> ChatPrompt:
    _check_arguments(chat.messages)
    return ChatPrompt(model.engine, chat, settings, cache_owner(key_id, salt), model.adapter)


@contextmanager
def reporting_long_prompt(engine: Engine, param: str) -> Iterator[None]:
    """Turns a ContextLengthError into the refusal for it, which names the field ``param``."""
    try:
        yield
    except ContextLengthError as error:
        raise context_length_exceeded(engine.longest, str(error), param) from None


def _check_arguments(messages: Sequence[Message]) -> None:
    """Applies the body's size limits to the arguments of earlier calls, which are JSON inside strings."""
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    arguments = (call["function"]["arguments"] for call in calls)
    texts = (text for text in arguments if isinstance(text, str))
    check_counts("the arguments of the calls", "".join(texts).encode(errors="replace"))
