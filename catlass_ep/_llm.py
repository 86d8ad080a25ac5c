"""``LLM``: text generation from Python."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal, overload

from catlass_ep._adapters import AdapterCache, AdapterSource
from catlass_ep._base.errors import InputError, refuse_unknown
from catlass_ep._engine.chat import ChatPrompt, ChatResult, ChatStream
from catlass_ep._engine.chat_input import ChatInput
from catlass_ep._engine.engine import BATCH_SIZE, PREFIX_MB, run_to_end, tokens_of
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.sampling import Logits, largest_logits
from catlass_ep._engine.saved_prompts.folder import PROMPT_CACHE_MB
from catlass_ep._model.messages import Message
from catlass_ep._opening import open_engine
from catlass_ep._provider.options import Options

_STREAM_SETTINGS = (
    *("max_new_tokens", "ignore_eos", "temperature", "top_k", "top_p"),
    *("seed", "speculate", "adapter"),
)


class LLM:
    """A decoder on this provider, from a hub id, our export, or one by onnxruntime-genai or optimum.

    A GGUF file runs as it is, and ``owner/name:Q4_K_M`` names one on the hub.

    A hub id is exported once into a cache. Our exports answer up to ``batch_size`` prompts at once, on a
    cache of ``pool_tokens`` tokens in all. With ``paged``, a model that cannot do so is refused.

    Several threads may use one LLM, and their calls share one batch. Up to ``prefix_mb`` MB of finished
    calls' caches are kept, for later prompts that start with the same tokens. With the folder
    ``prompt_cache``, up to ``prompt_cache_mb`` MB of long prompts' caches also outlast the process.

    Each method takes an ``adapter``: the folder or hub id of a LoRA adapter that PEFT saved.

    ``draft`` is a smaller model with the same tokenizer. Its guesses bring the same answer sooner.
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
        prefix_mb: int = PREFIX_MB,
        draft: str | os.PathLike[str] | None = None,
        prompt_cache: str | os.PathLike[str] | None = None,
        prompt_cache_mb: int = PROMPT_CACHE_MB,
    ) -> None:
        self._engine = open_engine(
            folder_or_hub_id,
            options,
            threads,
            paged=paged,
            batch_size=batch_size,
            pool_tokens=pool_tokens,
            prefix_mb=prefix_mb,
            draft=draft,
            prompt_cache=prompt_cache,
            prompt_cache_mb=prompt_cache_mb,
        )
        self._adapters = AdapterCache(self._engine)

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
        adapter: AdapterSource | Sequence[AdapterSource] = None,
        **sampling: Any,
    ) -> str | list[str]:
        """Answers a prompt, or each of a list of prompts.

        A prompt becomes a user's turn if the model has a chat template and ``chat_template`` is true. The
        answer ends before any ``stop`` string. ``adapter`` may be a list, with one for each prompt. The other
        keywords, such as ``temperature``, are listed in the manual.
        """
        settings = {"max_new_tokens": max_new_tokens, "stop": stop, **sampling}
        params = SamplingParams.from_settings("generate", settings, ["system", "chat_template", "adapter"])
        engine = self._engine
        if isinstance(prompt_or_prompts, Mapping | set | bytes) or not isinstance(
            prompt_or_prompts, Iterable
        ):
            raise InputError(
                f"the prompt is a {type(prompt_or_prompts).__name__}, but must be text or a list of texts"
            )
        prompts = [prompt_or_prompts] if isinstance(prompt_or_prompts, str) else prompt_or_prompts
        # A grammar holds from the first token, which therefore must not lie inside the model's reasoning.
        encoded = [
            engine.tokenizer.encode(prompt, chat_template, system, skip_reasoning=params.has_grammar)
            for prompt in prompts
        ]
        # Everything is checked before the first answer is computed.
        adapters = self._adapters.get_each(adapter, len(encoded))
        requests = [
            engine.request(ids, params, text=True, adapter=lora)
            for ids, lora in zip(encoded, adapters, strict=True)
        ]
        texts: list[list[str]] = [[] for _ in requests]
        with closing(engine.follow(requests)) as pieces:
            for index, piece in pieces:
                texts[index].append(piece.text)
        answers = list(map("".join, texts))
        return answers[0] if isinstance(prompt_or_prompts, str) else answers

    @overload
    def chat(self, messages: Sequence[Message], *, stream: Literal[True], **settings: Any) -> ChatStream: ...

    @overload
    def chat(
        self, messages: Sequence[Message], *, stream: Literal[False] = False, **settings: Any
    ) -> ChatResult: ...

    def chat(
        self,
        messages: Sequence[Message],
        *,
        stream: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str = "auto",
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
        adapter: AdapterSource = None,
        **sampling: Any,
    ) -> ChatResult | ChatStream:
        """The assistant's next turn. With ``stream``, what is returned yields the text as it comes.

        For a model that can see, a message's ``content`` may list images among its texts: OpenAI's
        ``image_url`` parts, paths, a file's bytes, or Pillow images.

        ``tool_choice`` is ``auto``, ``none``, ``required`` or a tool's name. The other keywords are those of
        ``generate``, but their defaults are the model's own, and an answer may fill the context.
        """
        chat = ChatInput(
            messages,
            tools,
            tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            template_variables=template_variables,
            reasoning_effort=reasoning_effort,
            image_folder=Path(),
        )
        turn = ChatPrompt(self._engine, chat, sampling, adapter=self._adapters.get(adapter)).turn()
        answer = ChatStream(turn, self._engine.follow([turn.request]))
        return answer if stream else answer.result()

    def score(
        self, context: str, continuations: Sequence[str], *, adapter: AdapterSource = None
    ) -> list[float]:
        """The total log-probability of each continuation after the context. No chat template is used."""
        is_list = isinstance(continuations, list | tuple)
        if not is_list or not all(isinstance(text, str) for text in continuations):
            raise InputError(f"continuations is {continuations!r:.40}, but must be a list of texts")
        engine = self._engine
        if not (start := engine.tokenizer.encode(context, False)):
            raise InputError("the context has no tokens, and needs at least one")
        texts = (start + engine.tokenizer.encode_continuation(text) for text in continuations)
        lora = self._adapters.get(adapter)
        # The context's last token is computed for each continuation, since its logits are needed.
        requests = [
            engine.request(
                ids, SamplingParams(0), scored_from=len(start), adapter=lora, history_length=len(start) - 1
            )
            for ids in texts
        ]
        scored = [request for request in requests if not request.done]
        # The first leaves the context in the cache for the others.
        for group in (scored[:1], scored[1:]):
            run_to_end(engine.follow(group))
        return [math.fsum(token.logprob for token in request.prompt_logprobs) for request in requests]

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
        speculate: bool | None = None,
        adapter: AdapterSource = None,
        **unknown: Any,
    ) -> Iterator[int]:
        """Yields one token id at a time, until a stop token (not yielded), the limit or a full context.

        The choice is greedy unless ``temperature``, ``top_k`` or ``top_p`` is given; ``seed`` repeats it.
        ``speculate=False`` turns guessing off. The tokens are the same either way.
        """
        refuse_unknown("stream", unknown, _STREAM_SETTINGS)
        params = SamplingParams(max_new_tokens, ignore_eos, (), temperature, top_k, top_p, seed, speculate)
        request = self._engine.request(token_ids, params, owner=None, adapter=self._adapters.get(adapter))
        return tokens_of(self._engine.follow([request]))

    def logits(self, token_ids: Sequence[int], *, adapter: AdapterSource = None) -> Logits:
        """The logits after each token: float32 [len(token_ids), vocabulary]."""
        logits = self._engine.forward(token_ids, adapter=self._adapters.get(adapter))
        largest_logits(logits)
        return logits
