"""/v1/embeddings."""

import base64
from collections.abc import Generator
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from catlass_ep._base.arrays import Array
from catlass_ep._model.encoder_texts import EncoderInput
from catlass_ep._model.tokenizer import check_unicode
from catlass_ep._serve.errors import Refusal, context_length_exceeded
from catlass_ep._serve.json_text import Json, encode
from catlass_ep._serve.models import EmbeddingModel
from catlass_ep._serve.openai.bodies import Body, TextsOrTokens, one_or_more
from catlass_ep._serve.work import TokenCounts, Work

MOST_TEXTS = 2048
# This limit is in characters, so that it needs no tokenizing. It allows about 2,048 texts of 512 tokens.
MOST_CHARACTERS = 4_000_000
LONGEST_TEXT = 100_000


class _Body(Body):
    input: TextsOrTokens
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None


class Embeddings(Work):
    def __init__(self, model: EmbeddingModel, content: Json) -> None:
        self._model = model
        self._body = body = _Body.read(content)
        self._is_cancelled = False
        if not model.runner.gives_embeddings:
            raise Refusal(f"{model.name} scores pairs of texts, and gives no embeddings", "model")
        if body.dimensions and body.dimensions > model.runner.width:
            message = f"dimensions is {body.dimensions}, but the model's vectors have {model.runner.width}"
            raise Refusal(message, "dimensions")
        self._inputs = [self._tokenized(index, text) for index, text in enumerate(_checked_texts(body))]

    def reply(self) -> Generator[bytes, None, None]:
        vectors = self._shortened(self._model.embed(self._inputs, lambda: self._is_cancelled))
        data = [
            {"object": "embedding", "index": index, "embedding": partial(self._in_requested_format, vector)}
            for index, vector in enumerate(vectors)
        ]
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], self.token_counts().prompt)
        yield from encode({"object": "list", "data": data, "model": self._model.name, "usage": usage})

    def cancel(self) -> None:
        self._is_cancelled = True

    def token_counts(self) -> TokenCounts:
        return TokenCounts(sum(len(entry.ids) for entry in self._inputs))

    def _tokenized(self, index: int, text: str) -> EncoderInput:
        texts = self._model.runner.texts
        if len(text) > LONGEST_TEXT:
            problem = f"input {index} has {len(text):,} characters, past the limit of {LONGEST_TEXT:,}"
            raise context_length_exceeded(texts.max_tokens, problem, "input")
        check_unicode(f"input {index}", text)
        entry = texts.single(text, texts.prompt())
        if entry.is_truncated:
            raise context_length_exceeded(texts.max_tokens, f"input {index} has more, so split it", "input")
        if not entry.ids.size:
            raise Refusal(f"input {index} has no tokens", "input")
        return entry

    def _shortened(self, vectors: Array) -> Array:
        """Keeps each vector's first ``dimensions`` numbers and scales them to length 1, as OpenAI does."""
        if self._body.dimensions in (None, vectors.shape[1]):
            return vectors
        kept = vectors[:, : self._body.dimensions]
        lengths = np.linalg.norm(kept, axis=1, keepdims=True)
        return np.asarray(kept / np.where(lengths > 0, lengths, 1))

    def _in_requested_format(self, vector: Array) -> Any:
        is_base64 = self._body.encoding_format == "base64"
        return base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()


def _checked_texts(body: _Body) -> list[str]:
    texts = one_or_more("input", body.input)
    if not isinstance(texts[0], str):
        raise Refusal(
            "input has token ids, but must have texts, since a client's ids are seldom those of this model's "
            "tokenizer; give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False",
            "input",
        )
    if len(texts) > MOST_TEXTS:
        raise Refusal(f"input has {len(texts):,} texts, but the limit is {MOST_TEXTS:,}", "input")
    count = sum(map(len, texts))
    if count > MOST_CHARACTERS:
        message = f"input has {count:,} characters, but the limit is {MOST_CHARACTERS:,} in one request"
        raise Refusal(message, "input")
    return texts
