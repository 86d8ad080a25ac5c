"""Text generation."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from catlass_ep._answer import Answer
from catlass_ep._context import Context
from catlass_ep._decoder import Decoder, Logits, open_decoder_session
from catlass_ep._errors import InputError, check_count, refuse_unknown
from catlass_ep._machine import memory_bytes
from catlass_ep._model_folder import open_folder
from catlass_ep._pool import PAGE_TOKENS, pages_for
from catlass_ep._request import Request
from catlass_ep._sampling import Sampler, largest_logits
from catlass_ep._scheduler import Scheduler
from catlass_ep._session import Options, checked_options
from catlass_ep._tokenizer import Tokenizer

BATCH_SIZE = 32
_POOL_SHARE_OF_MEMORY = 0.25
_STREAM_SETTINGS = ("max_new_tokens", "ignore_eos", "temperature", "top_k", "top_p", "seed", "speculate")


class LLM:
    """A decoder on this provider, from our export, one by onnxruntime-genai, or a hub id.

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
        checked = checked_options({**(options or {}), **({} if threads is None else {"threads": threads})})
        self._batch_size = check_count("batch_size", batch_size)
        asked = None if pool_tokens is None else check_count("pool_tokens", pool_tokens)
        self._folder = open_folder(folder_or_hub_id, paged or asked is not None)
        self._decoder = Decoder(self._folder, open_decoder_session(self._folder, checked))
        if (paged or asked) and not self._decoder.is_paged:
            raise InputError(f"{self._folder.path} has no pool of pages; export it with --paged")
        affordable = max(int(_POOL_SHARE_OF_MEMORY * memory_bytes()) // self._decoder.bytes_for_token, 1)
        self._pool_pages = min(
            pages_for(asked or affordable), self._batch_size * pages_for(self._folder.context)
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
        refuse_unknown("generate", sampling, [*_STREAM_SETTINGS, "system", "chat_template", "stop"])
        if isinstance(prompt_or_prompts, Mapping | set | bytes) or not isinstance(
            prompt_or_prompts, Iterable
        ):
            raise InputError(
                f"the prompt is a {type(prompt_or_prompts).__name__}, but must be text or a list of texts"
            )
        single = isinstance(prompt_or_prompts, str)
        prompts = [prompt_or_prompts] if isinstance(prompt_or_prompts, str) else prompt_or_prompts
        # Everything is checked before the first answer is computed.
        encoded = [self._encode(prompt, chat_template, system) for prompt in prompts]
        requests = [
            self._request(ids, max_new_tokens, stop=stop if stop is not None else (), **sampling)
            for ids in encoded
        ]
        if single:
            return "".join(self._text(requests[0]))
        for request in requests:
            self._check_fits_pool(request)
        for request in self._complete(requests, sum(pages_for(request.room) for request in requests)):
            request.raise_error()
        return [request.answer.take(last=True) for request in requests if request.answer]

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
        sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        return self._tokens(
            self._request(token_ids, max_new_tokens, ignore_eos, speculate=speculate, **sampling)
        )

    def logits(self, token_ids: Sequence[int]) -> Logits:
        """The logits after each token: float32 [len(token_ids), vocabulary]."""
        tokens = self._checked(token_ids)
        logits = Context(self._decoder, len(tokens)).all_logits(tokens)
        largest_logits(logits)
        return logits

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder.path, self._folder.context)

    def _encode(self, prompt: str, chat_template: bool, system: str | None) -> list[int]:
        if not isinstance(prompt, str):
            hint = "give a message's content" if isinstance(prompt, Mapping) else "stream takes token ids"
            raise InputError(f"a prompt is a {type(prompt).__name__}, but must be text; {hint}")
        if not isinstance(system, str | None):
            raise InputError(f"system is a {type(system).__name__}, but must be text")
        return self._tokenizer.encode(prompt, chat_template, system)

    def _request(
        self,
        token_ids: Sequence[int],
        max_new_tokens: int,
        ignore_eos: bool = False,
        *,
        stop: str | Sequence[str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        speculate: bool = False,
    ) -> Request:
        """Without ``stop`` it makes no text, and needs no tokenizer."""
        prompt = self._checked(token_ids)
        limit = min(check_count("max_new_tokens", max_new_tokens, 0), self._folder.context - len(prompt) + 1)
        stop_ids = self._folder.stop_ids | (frozenset() if stop is None else self._tokenizer.stop_ids)
        if speculate and not self._decoder.gives_every_position:
            raise InputError(
                f"speculate needs logits for several positions, but {self._folder.model} gives only the last"
            )
        answer = None if stop is None else Answer(self._tokenizer, prompt, stop)
        sampler = Sampler(temperature, top_k, top_p, seed)
        return Request(prompt, limit, sampler, frozenset() if ignore_eos else stop_ids, answer, speculate)

    def _tokens(self, request: Request, context: Context | None = None) -> Iterator[int]:
        yield from request.alone(context or Context(self._decoder, request.room))
        request.raise_error()

    def _text(self, request: Request, tokens: Iterable[int] | None = None) -> Iterator[str]:
        """Yields the answer in pieces, while it draws ``tokens``, which are the request's."""
        assert request.answer is not None
        for _ in self._tokens(request) if tokens is None else tokens:
            yield request.answer.take()
        yield request.answer.take(last=True)

    def _check_fits_pool(self, request: Request) -> None:
        if self._decoder.is_paged and pages_for(request.room) > self._pool_pages:
            raise InputError(
                f"a prompt of {len(request.prompt)} tokens and its answer need room for {request.room}, but "
                f"the pool holds {self._pool_pages * PAGE_TOKENS}; raise pool_tokens or lower max_new_tokens"
            )

    def _complete(self, requests: Iterable[Request], most_pages: int | None = None) -> Iterator[Request]:
        """Yields each request when it is done, or has failed."""
        if self._decoder.is_paged and most_pages != 0:
            pages = min(self._pool_pages, most_pages or self._pool_pages)
            yield from Scheduler(self._decoder, pages, self._batch_size).run(requests)
            return
        for request in requests:
            for _ in request.alone(Context(self._decoder, request.room)):
                pass
            yield request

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
