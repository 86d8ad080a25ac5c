"""The engine's interface. ``LLM``, the server, batch jobs, the tools and the exporter all go through it."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from llguidance import LLTokenizer

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import ContextLengthError, InputError
from catlass_ep._engine.answer import Answer
from catlass_ep._engine.client import EngineClient
from catlass_ep._engine.constraint import plain_constraint, token_bytes
from catlass_ep._engine.guesser import Guesser
from catlass_ep._engine.lora import Lora
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.pool_size import pool_tokens_for
from catlass_ep._engine.request import AnswerText, ForwardRequest, Piece, Request
from catlass_ep._engine.runners import Runner
from catlass_ep._engine.sampling import Sampler, TokenFilter
from catlass_ep._engine.saved_prompts.store import PromptStore
from catlass_ep._engine.scheduler import Scheduler
from catlass_ep._engine.step import PromptInputs
from catlass_ep._engine.vision import vision_of
from catlass_ep._model.graph_names import GIVEN_EMBEDDINGS, LOGITS, POSITIONS, TOKEN_EMBEDDINGS
from catlass_ep._model.messages import Conversation
from catlass_ep._model.sampling_defaults import read_sampling
from catlass_ep._model.tokenizer import Tokenizer

BATCH_SIZE = 32
PREFIX_MB = 1024
# A caller that stops reading costs at most this many more steps.
STEPS_AHEAD = 64
# A call submits this many batches of requests at once, to keep the batch full while the caller wakes.
_BATCHES_SUBMITTED = 4
_ONLY_IDS = PromptInputs()


class Engine:
    """Generates tokens for any number of calling threads. The steps run on a thread of the engine's own.

    A paged model runs up to ``batch_size`` requests at once, in a pool of ``pool_tokens`` tokens. Up to
    ``prefix_mb`` of finished sequences are kept, for later prompts that start with the same tokens.
    A ``draft`` is a smaller model with the same tokens, which guesses for this one. Without a ``guesser``
    that was learnt, the engine has one that only copies. A ``prompt_store`` keeps long prompts on disk.
    """

    def __init__(
        self,
        runner: Runner,
        batch_size: int = BATCH_SIZE,
        pool_tokens: int | None = None,
        prefix_mb: int = PREFIX_MB,
        draft: Runner | None = None,
        guesser: Guesser | None = None,
        prompt_store: PromptStore | None = None,
    ) -> None:
        self.runner = runner
        self.folder = runner.folder
        self.session = runner.session
        self.is_paged = runner.is_paged
        # Every file is read here, since the folder may be replaced, or the working directory change.
        self.tokenizer = Tokenizer(self.folder.path, self.folder.context)
        self.sampling_defaults = read_sampling(self.folder, self.session.get_modelmeta().custom_metadata_map)
        self.vision = vision_of(runner)
        batch_size = batch_size if runner.is_paged else 1
        # The pool's size is settled at its first use, when all else has taken its memory.
        self._pool_tokens = pool_size = cache(partial(pool_tokens_for, runner, batch_size, pool_tokens))
        # The client must not refer to the engine, or only the garbage collector could free the model.
        self.client = EngineClient(
            lambda: Scheduler(runner, guesser, draft, batch_size, pool_size(), prefix_mb * 1e6, prompt_store),
            _BATCHES_SUBMITTED * batch_size,
        )

    @cached_property
    def token_bytes(self) -> LLTokenizer:
        stop_ids = self.folder.stop_ids | self.tokenizer.stop_ids
        return token_bytes(self.tokenizer, self.folder.vocabulary, stop_ids)

    @property
    def longest(self) -> int:
        """The most tokens of a request, with its answer."""
        return min(self.folder.context, self._pool_tokens())

    @property
    def cache_bytes(self) -> int:
        """The most memory that the caches have taken, most of which the engine keeps for later requests."""
        scheduler = self.client.scheduler
        return scheduler.caches.peak_bytes if scheduler else 0

    def encode_chat(
        self, conversation: Conversation, image_folder: Path | None = None
    ) -> tuple[list[int], PromptInputs]:
        """A prompt's ids, and what its images add. Without an ``image_folder``, paths are refused."""
        if not conversation.images:
            return self.tokenizer.encode_chat(conversation), _ONLY_IDS
        if self.vision is None:
            raise InputError(
                f"the request has an image, but {self.folder.path} cannot see; that needs the folder of our "
                "export of a model with a vision part, such as SmolVLM, without --text-only or --portable"
            )
        # Imported late, since it loads Pillow.
        from catlass_ep._engine.image_prompts import encode_with_images

        return encode_with_images(conversation, image_folder, self.tokenizer, self.runner, self.vision)

    def request(
        self,
        token_ids: Sequence[int],
        params: SamplingParams,
        text: bool = False,
        scored_from: int | None = None,
        *,
        owner: str | None = "",
        adapter: Lora | None = None,
        history_length: int = 0,
        inputs: PromptInputs = _ONLY_IDS,
        answer: AnswerText | None = None,
        constraint: TokenFilter | None = None,
    ) -> Request:
        """Checks a prompt. With ``text`` the answer is also decoded, which needs the model's tokenizer.

        ``answer`` and ``constraint`` replace those that ``params`` calls for. ``Request`` explains the rest.
        """
        prompt = self.checked_tokens(token_ids)
        highest = max(params.logit_bias or [0])
        if highest >= self.folder.vocabulary:
            raise InputError(
                f"logit_bias has the token {highest}, but the last is {self.folder.vocabulary - 1}"
            )
        if inputs.images and adapter and adapter.changes_vision:
            raise InputError(
                "the adapter also changes the model's vision part, "
                "so to ask about images, merge it with catlass-ep export"
            )
        if params.has_grammar and params.ignore_eos:
            raise InputError("ignore_eos cannot go with a json_schema or a grammar, which must end")
        if params.speculate and not self.runner.can_check_guesses:
            raise InputError(
                f"speculate needs logits for several positions, but {self.folder.model} gives only the last"
            )
        if answer is None and text:
            answer = Answer(self.tokenizer, prompt, params.stop)
        if constraint is None and params.has_grammar:
            constraint = plain_constraint(self.token_bytes, params)
        stop_ids = self.folder.stop_ids
        if answer is not None or constraint is not None:
            stop_ids |= self.tokenizer.stop_ids
        limit = min(int(params.max_new_tokens), self.longest - len(prompt) + 1)
        return Request(
            prompt,
            params,
            limit,
            Sampler(params, prompt, constraint),
            stop_ids=frozenset() if params.ignore_eos else stop_ids,
            answer=answer,
            scored_from=scored_from,
            inputs=self._checked_inputs(inputs, len(prompt), limit),
            owner=owner,
            adapter=adapter,
            history_length=history_length,
            opening_length=self.tokenizer.opening_length(prompt) if answer else 0,
        )

    def follow(
        self, requests: Iterable[Request], *, steps_ahead: int = STEPS_AHEAD, keeps_going: bool = False
    ) -> Generator[tuple[int, Piece], None, None]:
        """Runs requests, and yields each piece with the index of its request. Closing it cancels the rest.

        This is one call, which gets the same share of the batch as any other. It draws its requests as there
        is room for them, and pauses while ``steps_ahead`` steps are unread. A request's error is raised, but
        with ``keeps_going`` an InputError is only left in ``request.error``.
        """
        return self.client.follow(requests, steps_ahead, keeps_going)

    def forward(
        self,
        token_ids: Sequence[int],
        first: int = 0,
        as_decode_steps: bool = False,
        *,
        output: str = LOGITS,
        inputs: PromptInputs = _ONLY_IDS,
        adapter: Lora | None = None,
    ) -> Array:
        """One of STEP_OUTPUTS, with a row for each token from the index ``first`` on."""
        tokens = self.checked_tokens(token_ids)
        inputs = self._checked_inputs(inputs, len(tokens), 0)
        if output not in self.runner.output_widths:
            raise InputError(f"{self.folder.model} has no output '{output}'; export the model again")
        count = len(tokens) - first
        width = self.runner.output_widths[output]
        try:
            rows = np.empty((count, width), np.float32)
        except MemoryError:
            size = 4 * count * width / 1e9
            raise InputError(f"the {output} of {count} tokens take {size:.1f} GB; there is no room") from None
        request = ForwardRequest(
            tokens, rows, inputs=inputs, adapter=adapter, output=output, one_row_per_step=as_decode_steps
        )
        run_to_end(self.follow([request]))
        return rows

    def _checked_inputs(self, inputs: PromptInputs, length: int, limit: int) -> PromptInputs:
        """Checked here, since a step that fails would end all calls in it."""
        needed = {GIVEN_EMBEDDINGS: inputs.embeddings or inputs.images, POSITIONS: inputs.positions}
        for name, given in needed.items():
            if given and not self.runner.takes(name):
                raise InputError(
                    f"{self.folder.model} takes no {name}; that needs a new export, on our CPU kernels"
                )
        shape = (self.runner.output_widths.get(TOKEN_EMBEDDINGS),)
        for index, embedding in inputs.embeddings.items():
            if not 0 <= index < length:
                raise InputError(f"the prompt has an embedding for token {index}, but only {length} tokens")
            if embedding.shape != shape:
                raise InputError(f"the embedding of token {index} has shape {embedding.shape}, not {shape}")
        highest = self.folder.context - max(limit, 1)
        if len(inputs.positions) not in (0, length) or not all(0 <= n <= highest for n in inputs.positions):
            raise InputError(f"the prompt needs {length} positions, each from 0 to {highest}")
        return inputs

    def checked_tokens(self, token_ids: Sequence[int]) -> list[int]:
        try:
            ids = np.asarray(token_ids)
        except ValueError:
            raise InputError("token ids must be a flat list of integers, but are nested") from None
        if ids.size == 0:
            raise InputError("the prompt has no tokens, and needs at least one")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InputError(
                f"token ids must be a flat list of integers, but are {ids.dtype} {list(ids.shape)}"
            )
        self._check_length(len(ids))
        vocabulary = self.folder.vocabulary
        outside = ids[(ids < 0) | (ids >= vocabulary)]
        if outside.size:
            raise InputError(f"token id {outside[0]} is outside the vocabulary, 0 to {vocabulary - 1}")
        return list(ids.tolist())

    def _check_length(self, length: int) -> None:
        if length > self.folder.context:
            raise ContextLengthError(
                f"the prompt has {length} tokens, but the model's context holds {self.folder.context}"
            )
        if length > self.longest:
            limit = "the pool holds {}; raise pool_tokens" if self.is_paged else "there is memory for only {}"
            raise ContextLengthError(f"the prompt has {length} tokens, but {limit.format(self.longest)}")


def run_to_end(pieces: Iterable[tuple[int, Piece]]) -> None:
    """Runs ``follow`` for a caller that reads the results from the requests afterwards."""
    deque(pieces, maxlen=0)


def tokens_of(pieces: Iterable[tuple[int, Piece]]) -> Generator[int, None, None]:
    """The tokens of a call that has one request."""
    return (piece.token for _, piece in pieces if piece.token is not None)
