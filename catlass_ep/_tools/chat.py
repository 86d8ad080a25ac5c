"""A conversation on the command line."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from catlass_ep._engine.chat import ChatPrompt, Turn
from catlass_ep._engine.chat_input import ChatInput
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.lora import Lora
from catlass_ep._engine.params import SamplingParams
from catlass_ep._model.messages import opening_with, question_about


class Chat:
    """Each turn renders the whole conversation. The engine computes only what its cache lacks."""

    def __init__(
        self,
        engine: Engine,
        system: str | None,
        params: SamplingParams,
        adapter: Lora | None = None,
        images: Sequence[Path] = (),
    ) -> None:
        """The first turn asks about the ``images``, also after a reset."""
        # What is wrong for every turn is said before the first.
        engine.tokenizer.template()
        engine.request([0], params)
        self._engine = engine
        self._adapter = adapter
        self._images = images
        # All settings are given, since the command's defaults hold here, and not the model's.
        self._settings = asdict(params)
        self._opening = opening_with(system)
        self._messages = list(self._opening)

    def reset(self) -> None:
        self._messages = list(self._opening)

    def ask(self, text: str) -> Turn:
        """A turn that is refused leaves the conversation as it was."""
        is_first = len(self._messages) == len(self._opening)
        messages = [*self._messages, question_about(text, self._images if is_first else ())]
        chat = ChatInput(messages, image_folder=Path())
        turn = ChatPrompt(self._engine, chat, self._settings, adapter=self._adapter).turn()
        self._messages = messages
        return turn

    def record(self, turn: Turn) -> None:
        self._messages.append(turn.result().message)
