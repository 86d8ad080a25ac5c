"""The server's open models, independent of any API."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._engine.encoder_runner import EncoderRunner, batches
from catlass_ep._engine.engine import Engine
from catlass_ep._model.encoder_texts import EncoderInput


@dataclass(frozen=True)
class Model:
    title: ClassVar[str] = "model"  # the kind of model, for messages
    name: str

    @property
    def cache_bytes(self) -> int:
        """The memory that the model has come to hold beside its weights."""
        return 0


@dataclass(frozen=True)
class LanguageModel(Model):
    title = "language model"
    engine: Engine

    @property
    def cache_bytes(self) -> int:
        return self.engine.cache_bytes

    def warm_up(self) -> None:
        """Builds the tokenizer's tables before serving, since that holds the GIL for about a second."""
        self.engine.tokenizer.prepare()
        # Ignore a failure here: only requests for a grammar or log-probabilities need token_bytes.
        with contextlib.suppress(InputError):
            _ = self.engine.token_bytes


@dataclass(frozen=True)
class EmbeddingModel(Model):
    title = "encoder"
    runner: EncoderRunner
    # Requests submit one batch at a time to this single thread, so a long one cannot hold up a short one.
    _thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))

    def embed(self, inputs: Sequence[EncoderInput], is_cancelled: Callable[[], bool]) -> Array:
        vectors = np.zeros((len(inputs), self.runner.width), np.float32)
        for batch in batches(inputs):
            if is_cancelled():
                break
            vectors[batch] = self._thread.submit(self.runner.run, [inputs[index] for index in batch]).result()
        return vectors


def cache_owner(key_id: str, salt: str) -> str:
    """Names who sent a request. The engine reuses cached prompts only between requests of one owner."""
    return f"{key_id}:{salt}"
