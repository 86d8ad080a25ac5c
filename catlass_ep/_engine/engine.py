"""The engine's interface. ``LLM``, chat, batch jobs, the tools and the benchmarks all generate through it."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from llguidance import LLTokenizer

from catlass_ep._base.errors import ContextLengthError, InputError
from catlass_ep._engine.answer import Answer
from catlass_ep._engine.cache import Cache
from catlass_ep._engine.constraint import Constraint, token_bytes
from catlass_ep._engine.draft import Drafter
from catlass_ep._engine.odds import Odds
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.request import AnswerText, Piece, Request
from catlass_ep._engine.runners import CHUNK, PAGE_TOKENS, Runner, Span, pages_for
from catlass_ep._engine.sampling import Logits, TokenFilter
from catlass_ep._engine.scheduler import Event, Scheduler
from catlass_ep._engine.shared_batch import SharedBatch
from catlass_ep._model.sampling_defaults import read_sampling
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep._provider.machine import memory_bytes
from catlass_ep._provider.plugin import describe_gpu
from catlass_ep._provider.session import is_on_gpu

BATCH_SIZE, PREFIX_MB = 32, 1024
_POOL_SHARE_OF_MEMORY = 0.25


def _scheduler(
    runner: Runner, draft: Runner | None, odds: Odds, pages: int, batch_size: int, kept_bytes: float = 0
) -> Scheduler:
    drafter = Drafter(draft, odds, runner.folder.vocabulary) if draft else None
    return Scheduler(runner, Cache(runner, pages), batch_size, kept_bytes, drafter)


class Engine:
    """Several threads may use one engine. ``follow`` joins their one batch; other calls have their own cache.

    A paged model runs up to ``batch_size`` requests at once, in a pool of ``pool_tokens`` tokens. The shared
    batch keeps up to ``prefix_mb`` of finished sequences, for later prompts that start with the same tokens.
    A ``draft`` is a smaller model with the same tokens, which guesses for this one.
    """

    def __init__(
        self,
        runner: Runner,
        batch_size: int = BATCH_SIZE,
        pool_tokens: int | None = None,
        prefix_mb: int = PREFIX_MB,
        draft: Runner | None = None,
    ) -> None:
        self.folder, self.session, self.is_paged = runner.folder, runner.session, runner.is_paged
        self.runner, self._batch_size = runner, batch_size if runner.is_paged else 1
        memory = describe_gpu()["free_bytes"] if is_on_gpu(self.session) else memory_bytes()
        affordable = max(int(_POOL_SHARE_OF_MEMORY * memory) // max(runner.bytes_for_token, 1), 1)
        most = self._batch_size * pages_for(self.folder.context)
        self._pool_pages = min(pages_for(pool_tokens or affordable), most)
        # It refers to no engine, so that an engine is freed as soon as its last user lets go.
        self._scheduler = partial(_scheduler, runner, draft, Odds())
        self._shared = SharedBatch(
            partial(self._scheduler, self._pool_pages, self._batch_size, prefix_mb * 1e6)
        )

    @cached_property
    def token_bytes(self) -> LLTokenizer:
        stop_ids = self.folder.stop_ids | self.tokenizer.stop_ids
        return token_bytes(self.tokenizer, self.folder.vocabulary, stop_ids)

    @cached_property
    def sampling_defaults(self) -> dict[str, Any]:
        return read_sampling(self.folder, self.session.get_modelmeta().custom_metadata_map)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder.path, self.folder.context)

    def request(
        self,
        token_ids: Sequence[int],
        params: SamplingParams,
        text: bool = False,
        markers: Sequence[str] = (),
        scored_from: int | None = None,
        *,
        owner: str = "",
        history_length: int = 0,
        answer: AnswerText | None = None,
        constraint: TokenFilter | None = None,
    ) -> Request:
        """Checks a prompt. With ``text`` the answer is also decoded, which needs the model's tokenizer.

        ``answer`` and ``constraint`` replace those that ``params`` calls for. ``Request`` explains the rest.
        """
        prompt = self._checked(token_ids)
        if params.logit_bias and (highest := max(params.logit_bias)) >= self.folder.vocabulary:
            raise InputError(
                f"logit_bias has the token {highest}, but the last is {self.folder.vocabulary - 1}"
            )
        has_grammar = params.json_schema is not None or params.grammar is not None
        if has_grammar and params.ignore_eos:
            raise InputError("ignore_eos cannot go with a json_schema or a grammar, which must end")
        if params.speculate and not self.runner.can_check_guesses:
            raise InputError(
                f"speculate needs logits for several positions, but {self.folder.model} gives only the last"
            )
        limit = min(int(params.max_new_tokens), self.folder.context - len(prompt) + 1)
        if answer is None and text:
            answer = Answer(self.tokenizer, prompt, params.stop, markers)
        if constraint is None and has_grammar:
            constraint = Constraint(self.token_bytes, params)
        stop_ids = self.folder.stop_ids
        if answer is not None or constraint is not None:
            stop_ids |= self.tokenizer.stop_ids
        return Request(
            prompt,
            params,
            limit,
            frozenset() if params.ignore_eos else stop_ids,
            answer,
            constraint,
            scored_from,
            self._looks_up if params.speculate is None else params.speculate,
            owner,
            history_length,
        )

    @property
    def _looks_up(self) -> bool:
        """Only our graphs give a row the same bits beside others. Recurrent states roll back slowly."""
        runner = self.runner
        return runner.is_ours and runner.can_check_guesses and not runner.bytes_for_sequence

    @property
    def longest(self) -> int:
        """The most tokens of a request in a batch, with its answer."""
        return (
            min(self.folder.context, self._pool_pages * PAGE_TOKENS) if self.is_paged else self.folder.context
        )

    def can_follow(self) -> bool:
        """False if the system will not map the shared batch's pool, as under a limit on address space."""
        try:
            self._shared.prepare()
        except InputError:
            return False
        return True

    def follow(self, requests: Sequence[Request]) -> Generator[tuple[int, Piece], None, None]:
        """Runs requests in the shared batch, as ``SharedBatch.follow`` says."""
        for request in requests:
            self.check_fits_pool(request)
        return self._shared.follow(requests)

    def check_fits_pool(self, request: Request) -> None:
        if request.room > self.longest:
            raise ContextLengthError(
                f"a prompt of {len(request.prompt)} tokens and its answer need room for {request.room}, but "
                f"the pool holds {self._pool_pages * PAGE_TOKENS}; raise pool_tokens or lower max_new_tokens"
            )

    def run(self, requests: Iterable[Request]) -> Iterator[Event]:
        """Runs requests together. Each must have passed ``check_fits_pool``."""
        pages = self._pool_pages
        if isinstance(requests, Sequence):
            pages = min(pages, max(sum(pages_for(request.room) for request in requests), 1))
        return self._scheduler(pages, self._batch_size).run(requests)

    def complete(self, requests: Iterable[Request]) -> Iterator[Request]:
        """As ``run``, but yields each request only when it has ended."""
        return (event.request for event in self.run(requests) if event.token is None)

    def conversation(self) -> Scheduler:
        """For ``stream``. It keeps its cache, so a request computes only what the one before lacked."""
        return self._scheduler(pages_for(self.folder.context), 1, math.inf)

    def stream(self, request: Request, conversation: Scheduler | None = None) -> Iterator[int]:
        """Runs one request, of any size that the context holds, and yields its tokens."""
        scheduler = conversation or self._scheduler(pages_for(request.room), 1)
        yield from (event.token for event in scheduler.run([request]) if event.token is not None)
        if request.error:
            raise request.error

    def logits(self, token_ids: Sequence[int]) -> Logits:
        """The logits after each token."""
        tokens = self._checked(token_ids)
        try:
            logits = np.empty(shape := (len(tokens), self.folder.vocabulary), np.float32)
        except MemoryError:
            size = 4 * shape[0] * shape[1] / 1e9
            raise InputError(
                f"the logits of {len(tokens)} tokens take {size:.1f} GB; there is no room"
            ) from None
        cache = Cache(self.runner, pages_for(len(tokens)))
        place = cache.allocate(len(tokens), len(tokens))
        assert place is not None
        chunk = self.runner.chunk(0, CHUNK) if self.runner.gives_every_position else 1
        for first in range(0, len(tokens), chunk):
            own = tokens[first : first + chunk]
            logits[first : first + chunk] = cache.run(
                {place: Span(own, first + len(own), place.pages, len(own), len(tokens))}
            )
        return logits

    def _checked(self, token_ids: Sequence[int]) -> list[int]:
        try:
            ids, folder = np.asarray(token_ids), self.folder
        except ValueError:
            raise InputError("token ids must be a flat list of integers, but are nested") from None
        if ids.size == 0:
            raise InputError("the prompt has no tokens, and needs at least one")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InputError(
                f"token ids must be a flat list of integers, but are {ids.dtype} {list(ids.shape)}"
            )
        if len(ids) > folder.context:
            raise ContextLengthError(
                f"the prompt has {len(ids)} tokens, but the model's context holds {folder.context}"
            )
        if (outside := ids[(ids < 0) | (ids >= folder.vocabulary)]).size:
            raise InputError(f"token id {outside[0]} is outside the vocabulary, 0 to {folder.vocabulary - 1}")
        return list(ids.tolist())
