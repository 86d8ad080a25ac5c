"""A conversation that keeps its cache between turns."""

from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.request import Request


class Chat:
    """Each turn renders the whole conversation, and computes it from the first token that the cache lacks."""

    def __init__(self, engine: Engine, system: str | None, params: SamplingParams) -> None:
        # What is wrong for every turn is said before the first.
        engine.tokenizer.require_template()
        engine.request([0], params)
        self._engine = engine
        self._params = params
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = list(self._opening)

    def reset(self) -> None:
        self._messages = list(self._opening)

    def ask(self, text: str) -> Request:
        """A turn that is refused leaves the conversation as it was."""
        turn = {"role": "user", "content": text}
        prompt = self._engine.tokenizer.encode_chat([*self._messages, turn])
        request = self._engine.request(prompt, self._params, text=True, history_length=len(prompt))
        self._messages.append(turn)
        return request

    def record(self, answer: str) -> None:
        self._messages.append({"role": "assistant", "content": answer})
