"""The server's open models, independent of any API."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import tokenizers

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._engine.encoder_runner import EncoderRunner, batches
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.lora import Lora
from catlass_ep._model.encoder_texts import EncoderInput


@dataclass(frozen=True)
class Model(ABC):
    title: ClassVar[str] = "model"  # the kind of model, for messages
    name: str

    @property
    def cache_bytes(self) -> int:
        """The memory that the model has come to hold beside its weights."""
        return 0

    @property
    @abstractmethod
    def vocabulary(self) -> tokenizers.Tokenizer: ...

    @property
    @abstractmethod
    def longest(self) -> int:
        """The most tokens of a request's sequence."""


@dataclass(frozen=True)
class LanguageModel(Model):
    title = "language model"
    engine: Engine  # shared by a model and its adapters, each of which has a name of its own
    adapter: Lora | None = None

    @property
    def cache_bytes(self) -> int:
        return self.engine.cache_bytes

    @property
    def vocabulary(self) -> tokenizers.Tokenizer:
        return self.engine.tokenizer.backend

    @property
    def longest(self) -> int:
        return self.engine.longest

    def warm_up(self) -> None:
        """Builds the tokenizer's tables before serving, since that holds the GIL for about a second."""
        self.engine.tokenizer.prepare()
        # Ignore a failure here: only requests for a grammar or log-probabilities need token_bytes.
        with contextlib.suppress(InputError):
            _ = self.engine.token_bytes


@dataclass(frozen=True)
class EncoderModel(Model):
    title = "encoder"
    runner: EncoderRunner
    truncates: bool = False  # a text that is too long, if the request does not say
    # Requests submit one batch at a time to this single thread, so a long one cannot hold up a short one.
    _thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))

    @property
    def vocabulary(self) -> tokenizers.Tokenizer:
        return self.runner.texts.tokenizer

    @property
    def longest(self) -> int:
        return self.runner.texts.max_tokens

    def run(self, inputs: Sequence[EncoderInput], is_cancelled: Callable[[], bool]) -> Array:
        """Gives each input's embedding, or its score."""
        results = np.zeros((len(inputs), self.runner.width), np.float32)
        for batch in batches(inputs):
            if is_cancelled():
                break
            results[batch] = self._thread.submit(self.runner.run, [inputs[index] for index in batch]).result()
        return results


def cache_owner(key_id: str, salt: str) -> str:
    """Names who sent a request. The engine reuses cached prompts only between requests of one owner."""
    return f"{key_id}:{salt}"
