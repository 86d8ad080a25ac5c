"""``Encoder``: embeddings and reranking from Python."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError, check_count
from catlass_ep._encoder_opening import open_encoder
from catlass_ep._engine.encoder_runner import batches, best_first, shortened
from catlass_ep._model.encoder_texts import EncoderInput
from catlass_ep._model.tokenizer import check_unicode
from catlass_ep._provider.options import Options


class Ranked(NamedTuple):
    place: int  # in the list of documents that was given
    score: float
    document: str


class Encoder:
    """An embedding or reranking model, from our export, another tool's ONNX folder or a hub id.

    A checkpoint on the hub is exported once into a cache. ``file`` chooses one of a model's own ONNX graphs
    instead, such as "onnx/model.onnx". Where such a graph's folder does not say how to pool, ``pooling``
    does: it is a mode such as "mean", or the folder or hub id of the original model.

    Calls share no state, so several threads may use one Encoder.
    """

    def __init__(
        self,
        folder_or_hub_id: str | os.PathLike[str],
        options: Options | None = None,
        threads: int | None = None,
        *,
        pooling: str | os.PathLike[str] | None = None,
        file: str | None = None,
    ) -> None:
        self._runner = open_encoder(folder_or_hub_id, options, threads, pooling=pooling, file=file)
        self._texts = self._runner.texts
        self.max_tokens = self._texts.max_tokens

    def embed(
        self,
        text_or_texts: str | Sequence[str],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> Array:
        """A vector of float32 for a text, or a matrix with a row for each of a list of texts.

        A text of more than ``max_tokens`` tokens is refused, unless ``truncate`` allows to drop its end.
        ``prompt_name`` chooses one of the model's saved prompts, such as "query", in place of its default,
        and ``prompt`` gives your own. ``dimensions`` keeps each vector's first numbers, scaled to length 1.
        """
        if not self._runner.gives_embeddings:
            raise InputError(f"{self._runner.folder} scores pairs of texts; call rerank")
        if dimensions is not None:
            dimensions = check_count("dimensions", dimensions)
            self._runner.check_dimensions(dimensions)
        chosen = self._texts.prompt(prompt_name, prompt)
        is_single = isinstance(text_or_texts, str)
        texts = _checked([text_or_texts] if is_single else text_or_texts, "text")
        vectors = self._run((self._texts.single(text, chosen) for text in texts), "text", truncate)
        vectors = shortened(vectors, dimensions)
        return np.asarray(vectors[0]) if is_single else vectors

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        truncate: bool = False,
        prompt_name: str | None = None,
        prompt: str | None = None,
    ) -> list[Ranked]:
        """The documents with their scores for the query, the best first. The keywords are as in ``embed``."""
        if self._runner.gives_embeddings:
            raise InputError(f"{self._runner.folder} gives embeddings; call embed")
        chosen = self._texts.prompt(prompt_name, prompt)
        documents = _checked(documents, "document")
        pairs = self._texts.pairs(_checked([query], "query")[0], documents, chosen)
        scores = self._run(pairs, "the query with document", truncate)[:, 0]
        return [Ranked(index, float(scores[index]), documents[index]) for index in best_first(scores)]

    def _run(self, coming: Iterable[EncoderInput], what: str, truncate: bool) -> Array:
        inputs = []
        for index, entry in enumerate(coming):
            if entry.is_truncated and not truncate:
                raise InputError(
                    f"{what} {index} has more than the model's {self.max_tokens} tokens; "
                    "split it, or pass truncate=True to drop its end"
                )
            if not entry.ids.size:
                raise InputError(f"{what} {index} has no tokens")
            inputs.append(entry)
        results = np.empty((len(inputs), self._runner.width), np.float32)
        for batch in batches(inputs):
            results[batch] = self._runner.run([inputs[index] for index in batch])
        return results


def _checked(texts: Any, what: str) -> list[str]:
    if isinstance(texts, str | bytes | Mapping | set) or not isinstance(texts, Iterable):
        raise InputError(f"the {what}s are a {type(texts).__name__}, but must be a list of strings")
    checked = list(texts)
    for text in checked:
        if not isinstance(text, str):
            raise InputError(f"a {what} is a {type(text).__name__}, but must be a string")
        check_unicode(f"a {what}", text)
    return checked
