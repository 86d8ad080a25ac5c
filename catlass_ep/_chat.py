"""A conversation that keeps its cache between turns."""

from collections.abc import Iterator
from typing import Any

from catlass_ep._context import Context
from catlass_ep._llm import LLM
from catlass_ep._request import Request


class Chat:
    """Each turn renders the whole conversation, and computes it from the first token that the cache lacks."""

    def __init__(self, llm: LLM, system: str | None, **settings: Any) -> None:
        llm._tokenizer.require_template()
        llm._request([0], **settings)
        self._llm, self._settings = llm, settings
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = list(self._opening)
        self._context = Context(llm._decoder, llm._folder.context)

    def reset(self) -> None:
        self._messages = list(self._opening)

    def ask(self, text: str) -> tuple[Request, Iterator[int]]:
        """The turn and its tokens. A refused one leaves the conversation as it was."""
        turn = {"role": "user", "content": text}
        request = self._llm._request(
            self._llm._tokenizer.encode_chat([*self._messages, turn]), **self._settings
        )
        self._messages.append(turn)
        return request, self._llm._tokens(request, self._context)

    def record(self, answer: str) -> None:
        self._messages.append({"role": "assistant", "content": answer})
