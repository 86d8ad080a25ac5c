"""``LLM``: text generation from Python."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

from catlass_ep._base.errors import InputError, refuse_unknown
from catlass_ep._engine.engine import BATCH_SIZE
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.sampling import Logits, largest_logits
from catlass_ep._opening import open_engine
from catlass_ep._provider.options import Options

_STREAM_SETTINGS = ("max_new_tokens", "ignore_eos", "temperature", "top_k", "top_p", "seed", "speculate")


class LLM:
    """A decoder on this provider, from a hub id, our export, or one by onnxruntime-genai or optimum.

    A hub id is exported once into a cache, with pages if ``paged`` is true. A paged export answers up to
    ``batch_size`` prompts at once, on a cache of ``pool_tokens`` tokens in all.

    Calls share no state, so several threads may use one LLM.
    """

    def __init__(
        self,
        folder_or_hub_id: str | os.PathLike[str],
        options: Options | None = None,
        threads: int | None = None,
        *,
        paged: bool = False,
        batch_size: int = BATCH_SIZE,
        pool_tokens: int | None = None,
    ) -> None:
        self._engine = open_engine(
            folder_or_hub_id, options, threads, paged=paged, batch_size=batch_size, pool_tokens=pool_tokens
        )

    @overload
    def generate(self, prompt_or_prompts: str, max_new_tokens: int = 64, **settings: Any) -> str: ...

    @overload
    def generate(
        self, prompt_or_prompts: Sequence[str], max_new_tokens: int = 64, **settings: Any
    ) -> list[str]: ...

    def generate(
        self,
        prompt_or_prompts: str | Sequence[str],
        max_new_tokens: int = 64,
        *,
        system: str | None = None,
        chat_template: bool = True,
        stop: str | Sequence[str] = (),
        **sampling: Any,
    ) -> str | list[str]:
        """Answers a prompt, or each of a list of prompts.

        A prompt becomes a user's turn if the model has a chat template and ``chat_template`` is true. The
        answer ends before any ``stop`` string. The other keywords, such as ``temperature``, are those of
        ``stream``.
        """
        settings = {"max_new_tokens": max_new_tokens, "stop": stop, **sampling}
        engine, params = (
            self._engine,
            SamplingParams.from_settings("generate", settings, ["system", "chat_template"]),
        )
        if isinstance(prompt_or_prompts, Mapping | set | bytes) or not isinstance(
            prompt_or_prompts, Iterable
        ):
            raise InputError(
                f"the prompt is a {type(prompt_or_prompts).__name__}, but must be text or a list of texts"
            )
        prompts = [prompt_or_prompts] if isinstance(prompt_or_prompts, str) else prompt_or_prompts
        # Everything is checked before the first answer is computed.
        encoded = [engine.tokenizer.encode(prompt, chat_template, system) for prompt in prompts]
        requests = [engine.request(ids, params, text=True) for ids in encoded]
        if isinstance(prompt_or_prompts, str):
            list(engine.stream(requests[0]))
            return requests[0].take_text()
        for request in requests:
            engine.check_fits_pool(request)
        answers = {request: request.take_text() for request in engine.complete(requests)}
        return [answers[request] for request in requests]

    def stream(
        self,
        token_ids: Sequence[int],
        max_new_tokens: int = 64,
        ignore_eos: bool = False,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        speculate: bool = False,
        **unknown: Any,
    ) -> Iterator[int]:
        """Yields one token id at a time, until a stop token (not yielded), the limit or a full context.

        The choice is greedy unless ``temperature``, ``top_k`` or ``top_p`` is given; ``seed`` repeats it.
        ``speculate`` gives the same tokens, and sooner where the answer repeats earlier text.
        """
        refuse_unknown("stream", unknown, _STREAM_SETTINGS)
        params = SamplingParams(max_new_tokens, ignore_eos, (), temperature, top_k, top_p, seed, speculate)
        return self._engine.stream(self._engine.request(token_ids, params))

    def logits(self, token_ids: Sequence[int]) -> Logits:
        """The logits after each token: float32 [len(token_ids), vocabulary]."""
        logits = self._engine.logits(token_ids)
        largest_logits(logits)
        return logits
