"""Text generation."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np

from catlass_ep._decoder import Context, Decoder, Logits, open_decoder_session
from catlass_ep._errors import InputError, check_count
from catlass_ep._model_folder import open_folder
from catlass_ep._sampling import Sampler
from catlass_ep._session import Options, checked_options
from catlass_ep._tokenizer import Tokenizer, until_stop


class LLM:
    """A decoder on this provider, from our export, one by onnxruntime-genai, or a hub id.

    A hub id is exported once into a cache.
    Calls share no state, so several threads may use one LLM.
    """

    def __init__(
        self,
        folder_or_hub_id: str | os.PathLike[str],
        options: Options | None = None,
        threads: int | None = None,
    ) -> None:
        checked = checked_options({**(options or {}), **({} if threads is None else {"threads": threads})})
        self._folder = open_folder(folder_or_hub_id)
        self._decoder = Decoder(self._folder, open_decoder_session(self._folder, checked))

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
        single = isinstance(prompt_or_prompts, str)
        prompts = [prompt_or_prompts] if isinstance(prompt_or_prompts, str) else prompt_or_prompts
        # Everything is checked before the first answer is computed.
        encoded = [self._encode(prompt, chat_template, system) for prompt in prompts]
        texts = [self._text(ids, self.stream(ids, max_new_tokens, **sampling), stop) for ids in encoded]
        answers = ["".join(text) for text in texts]
        return answers[0] if single else answers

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
    ) -> Iterator[int]:
        """Yields one token id at a time, until a stop token (not yielded), the limit or a full context.

        The choice is greedy unless ``temperature``, ``top_k`` or ``top_p`` is given; ``seed`` repeats it.
        """
        prompt = self._checked(token_ids)
        count = min(check_count("max_new_tokens", max_new_tokens, 0), self._folder.context - len(prompt) + 1)
        stop_ids = frozenset() if ignore_eos else self._folder.stop_ids
        return self._tokens(prompt, count, Sampler(temperature, top_k, top_p, seed), stop_ids)

    def logits(self, token_ids: Sequence[int]) -> Logits:
        """The logits after each token: float32 [len(token_ids), vocabulary]."""
        tokens = self._checked(token_ids)
        return Context(self._decoder, len(tokens)).all_logits(tokens)

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder.path)

    def _encode(self, prompt: str, chat_template: bool, system: str | None) -> list[int]:
        if not isinstance(prompt, str):
            raise InputError(
                f"a prompt is a {type(prompt).__name__}, but must be text; stream takes token ids"
            )
        return self._tokenizer.encode(prompt, chat_template, system)

    def _text(self, prompt: Sequence[int], tokens: Iterable[int], stop: str | Sequence[str]) -> Iterator[str]:
        stops = [stop] if isinstance(stop, str) else list(stop)
        if "" in stops:
            raise InputError("a stop string is empty")
        return until_stop(self._tokenizer.pieces(prompt, tokens), stops)

    def _tokens(
        self, prompt: list[int], count: int, sampler: Sampler, stop_ids: frozenset[int]
    ) -> Iterator[int]:
        context = Context(self._decoder, len(prompt) + max(count - 1, 0))
        for _ in range(count):
            token = sampler.pick(context.last_logits(prompt))
            if token in stop_ids:
                return
            yield token
            prompt = [token]

    def _checked(self, token_ids: Sequence[int]) -> list[int]:
        ids, folder = np.asarray(token_ids), self._folder
        if ids.size == 0:
            raise InputError("the prompt has no tokens, and needs at least one")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InputError(
                f"token ids must be a flat list of integers, but are {ids.dtype} {list(ids.shape)}"
            )
        if len(ids) > folder.context:
            raise InputError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {folder.context}"
            )
        if (outside := ids[(ids < 0) | (ids >= folder.vocabulary)]).size:
            raise InputError(f"token id {outside[0]} is outside the vocabulary, 0 to {folder.vocabulary - 1}")
        return list(ids.tolist())
