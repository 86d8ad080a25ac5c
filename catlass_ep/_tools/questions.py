"""Encodes a single prompt of a command, which may ask about images."""

from collections.abc import Sequence
from pathlib import Path

from catlass_ep._base.errors import InputError
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.step import PromptInputs
from catlass_ep._model.messages import conversation_of, opening_with, question_about


def encode_question(
    engine: Engine,
    text: str,
    images: Sequence[str | Path],
    system: str | None,
    uses_template: bool,
    image_folder: Path,
) -> tuple[list[int], PromptInputs]:
    if not images:
        return engine.tokenizer.encode(text, uses_template, system), PromptInputs()
    if not uses_template:
        raise InputError("an image needs the chat template, and none is in use")
    messages = [*opening_with(system), question_about(text, images)]
    return engine.encode_chat(conversation_of(messages), image_folder)
