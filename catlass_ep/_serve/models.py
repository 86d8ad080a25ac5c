"""The models that the server offers, independent of any API."""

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
        """Builds the tokenizer's tables before serving, since that holds the GIL for about a second."""
        self.engine.tokenizer.prepare()
        # Ignore a failure here: only requests for a grammar or log-probabilities need token_bytes.
        with contextlib.suppress(InputError):
            _ = self.engine.token_bytes


@dataclass(frozen=True)
class EmbeddingModel:
    name: str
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
    """Names who sent a request. The engine reuses cached prompts only between requests of one owner."""
    return f"{key_index}:{salt}"
