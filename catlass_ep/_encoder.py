"""``Encoder``: embeddings and reranking from Python."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError, plain_ort_errors
from catlass_ep._base.files import Fields
from catlass_ep._model.folder import is_our_export
from catlass_ep._model.graph_names import EMBEDDINGS, SCORES, TEXT_SETTINGS
from catlass_ep._model.tokenizer import check_unicode, read_tokenizer
from catlass_ep._opening import exported, with_threads
from catlass_ep._provider.options import Options
from catlass_ep._provider.session import create_session, quiet_session_options

# Enough rows to keep the kernels busy, and few enough for a layer's activations to stay in the cache.
_TOKENS_AT_ONCE = 512
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class Ranked(NamedTuple):
    place: int  # in the list of documents that was given
    score: float
    document: str


class Encoder:
    """An embedding or reranking model in the style of BERT, from our export or a hub id.

    A hub id is exported once into a cache. Calls share no state, so several threads may use one Encoder.
    """

    def __init__(
        self,
        folder_or_hub_id: str | os.PathLike[str],
        options: Options | None = None,
        threads: int | None = None,
    ) -> None:
        options = {"pool": "own"} | with_threads(options, threads)
        self._folder = folder = exported(folder_or_hub_id)
        if not is_our_export(folder / "model.onnx"):
            raise InputError(
                f"{folder} is no exported model; export it first: catlass-ep export {folder} OUT"
            )
        sess_options = quiet_session_options()
        # Each batch has other sizes, and onnxruntime would keep a memory pattern for each.
        sess_options.enable_mem_pattern = False
        self._session = create_session(folder / "model.onnx", options, sess_options)
        if not (stored := self._session.get_modelmeta().custom_metadata_map.get(TEXT_SETTINGS)):
            raise InputError(f"{folder} is no embedding or reranking model; open a language model with LLM")
        self._settings = Fields(str(folder / "model.onnx"), json.loads(stored))
        self.max_tokens = self._settings.count("longest")
        self._tokenizer = read_tokenizer(folder)
        self._tokenizer.enable_truncation(self.max_tokens)
        # Despite the name, this keeps a text that spells [SEP] from becoming that token.
        self._tokenizer.encode_special_tokens = True

    def embed(self, text_or_texts: str | Sequence[str], *, truncate: bool = False) -> Array:
        """A vector of float32 for a text, or a matrix with a row for each of a list of texts.

        A text of more than ``max_tokens`` tokens is refused, unless ``truncate`` allows to drop its end.
        """
        if isinstance(text_or_texts, str):
            return np.asarray(self.embed([text_or_texts], truncate=truncate)[0])
        self._require(EMBEDDINGS, "scores pairs of texts; call rerank")
        prefix = self._settings.get("prefix", str, "")
        return self._run([prefix + text for text in self._checked(text_or_texts, "text")], "text", truncate)

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> list[Ranked]:
        """The documents with their scores for the query, the best first. ``truncate`` is as in ``embed``."""
        self._require(SCORES, "gives embeddings; call embed")
        (query,), documents = self._checked([query], "query"), _as_list(documents, "document")
        first = self._settings.get("prefix", str, "") + query
        pairs = [(first, document) for document in self._checked(documents, "document")]
        scores = self._run(pairs, "the query with document", truncate)[:, 0]
        return [
            Ranked(i, float(scores[i]), documents[i]) for i in np.argsort(-scores, kind="stable").tolist()
        ]

    def count_tokens(self, text: str) -> int:
        """Up to ``max_tokens``."""
        return len(self._tokenizer.encode(self._checked([text], "text")[0]))

    def _require(self, output: str, otherwise: str) -> None:
        if self._session.get_outputs()[0].name != output:
            raise InputError(f"{self._folder} {otherwise}")

    def _checked(self, texts: Any, what: str) -> list[str]:
        texts = _as_list(texts, what)
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"a {what} is a {type(text).__name__}, but must be a string")
            check_unicode(f"a {what}", text)
        return [text.lower() for text in texts] if self._settings.get("lower_case", bool, False) else texts

    def _run(self, inputs: Sequence[Any], what: str, truncate: bool) -> Array:
        encodings = [self._tokenizer.encode(*((own,) if isinstance(own, str) else own)) for own in inputs]
        for index, encoding in enumerate(encodings):
            if encoding.overflowing and not truncate:
                raise InputError(
                    f"{what} {index} has more than the model's {self.max_tokens} tokens; "
                    "split it, or pass truncate=True to drop its end"
                )
            if not len(encoding):
                raise InputError(f"{what} {index} has no tokens")
        results = np.empty((len(inputs), self._session.get_outputs()[0].shape[1]), np.float32)
        for batch in _batches([len(encoding) for encoding in encodings]):
            feeds = {}
            for value in self._session.get_inputs():
                feeds[value.name] = np.zeros((len(batch), len(encodings[batch[0]])), np.int64)
                for row, index in zip(feeds[value.name], batch, strict=True):
                    row[: len(encodings[index])] = getattr(encodings[index], _FIELDS[value.name])
            with plain_ort_errors(str(self._folder)):
                results[batch] = self._session.run(None, feeds)[0]
        if not np.isfinite(results).all():
            raise InputError(f"{self._folder} gave a NaN or an infinity; `catlass-ep compare` finds the node")
        return results


def _as_list(texts: Any, what: str) -> list[Any]:
    if isinstance(texts, str | bytes | Mapping | set) or not isinstance(texts, Iterable):
        raise InputError(f"the {what}s are a {type(texts).__name__}, but must be a list of strings")
    return list(texts)


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """The indices of texts of similar lengths, the longest first."""
    order, start = sorted(range(len(lengths)), key=lambda index: -lengths[index]), 0
    while start < len(order):
        yield (batch := order[start : start + max(1, _TOKENS_AT_ONCE // lengths[order[start]])])
        start += len(batch)
