"""The models that a server has, and what every API does with them."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http import HTTPStatus

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._engine.encoder_runner import EncoderRunner, batches
from catlass_ep._engine.engine import Engine
from catlass_ep._model.encoder_texts import EncoderInput
from catlass_ep._serve.errors import Refusal


@dataclass(frozen=True)
class LanguageModel:
    name: str
    engine: Engine

    def warm_up(self) -> None:
        """Does what a first request would, since some of that holds the GIL for a second."""
        self.engine.tokenizer.prepare()
        # Requests that need no grammar and no log-probabilities work without these.
        with contextlib.suppress(InputError):
            _ = self.engine.token_bytes


@dataclass(frozen=True)
class EmbeddingModel:
    name: str
    runner: EncoderRunner
    # One thread runs all requests' batches in turn, so a short request waits for one batch of each other.
    _thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))

    def embed(self, inputs: Sequence[EncoderInput], is_cancelled: Callable[[], bool]) -> Array:
        vectors = np.zeros((len(inputs), self.runner.width), np.float32)
        for batch in batches(inputs):
            if is_cancelled():
                break
            vectors[batch] = self._thread.submit(self.runner.run, [inputs[index] for index in batch]).result()
        return vectors


@dataclass(frozen=True)
class Models:
    language: LanguageModel | None = None
    embedding: EmbeddingModel | None = None

    @property
    def names(self) -> list[str]:
        return [model.name for model in (self.language, self.embedding) if model]

    def need_language(self) -> LanguageModel:
        if self.language is None:
            raise model_not_found("the server has no language model")
        return self.language

    def need_embedding(self) -> EmbeddingModel:
        if self.embedding is None:
            raise model_not_found("the server was started without --encoder")
        return self.embedding


def model_not_found(message: str) -> Refusal:
    return Refusal(message, "model", "model_not_found", HTTPStatus.NOT_FOUND)


def cache_owner(key_index: int, salt: str) -> str:
    """The engine shares a cache only between requests for which this is the same."""
    return f"{key_index}:{salt}"
