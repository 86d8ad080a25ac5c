"""Runs an encoder's graph on batches of tokenized texts."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
from pydantic import Json

from catlass_ep._base.arrays import Array, dtype_of
from catlass_ep._base.errors import InputError, plain_ort_errors
from catlass_ep._base.validation import checked
from catlass_ep._model.encoder_texts import POOLING_MASK, EncoderInput, EncoderTexts, TextSettings
from catlass_ep._model.graph_names import EMBEDDINGS, TEXT_SETTINGS
from catlass_ep._provider.options import Options
from catlass_ep._provider.session import create_session, quiet_session_options

# Enough rows to keep the kernels busy, and few enough for a layer's activations to stay in the cache.
_TOKENS_AT_ONCE = 512
# The input of a pooling graph that takes the encoder's output.
VECTORS = "vectors"


class EncoderGraph:
    """An encoder's session, by us or by another tool, and what its inputs get."""

    def __init__(self, model: Path, options: Options, padding_id: int = 0) -> None:
        self.model = model
        self.session = _open_session(model, {"pool": "own", **options})
        self._padding_id = padding_id

    def run(self, inputs: Sequence[EncoderInput], output: str) -> tuple[Array, dict[str, Array]]:
        """Gives that output, and the padded inputs."""
        known = _padded(inputs, self._padding_id)
        with plain_ort_errors(str(self.model)):
            return self.session.run([output], self._feeds(known))[0], known

    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        """For one text of two tokens. A run finds them, since many graphs leave their sizes open."""
        zeros = np.zeros(2, np.int64)
        sample = [EncoderInput(zeros, zeros, 0, False)]
        names = [value.name for value in self.session.get_outputs()]
        with plain_ort_errors(str(self.model)):
            outputs = self.session.run(names, self._feeds(_padded(sample, self._padding_id)))
        return {name: np.shape(output) for name, output in zip(names, outputs, strict=True)}

    def _feeds(self, known: dict[str, Array]) -> dict[str, Array]:
        feeds = {}
        for value in self.session.get_inputs():
            if value.name in known:
                feeds[value.name] = known[value.name].astype(dtype_of(value.type), copy=False)
            elif value.name.startswith("past_key_values."):
                # A language model's graph takes a cache, which is empty for a whole text.
                sizes = [size if isinstance(size, int) else 0 for size in value.shape[1:]]
                feeds[value.name] = np.zeros([len(known["input_ids"]), *sizes], dtype_of(value.type))
            else:
                raise InputError(
                    f"{self.model} has the input '{value.name}', but an encoder gets only {', '.join(known)}"
                )
        return feeds


class Reading(NamedTuple):
    """How to get from texts to a graph's inputs, and from its output to embeddings or scores."""

    texts: TextSettings
    output: str
    pooling: bytes | None = None  # a second graph, which takes that output


class EncoderRunner:
    """An open encoder. Its folder is read only once, since it may be replaced afterwards."""

    def __init__(self, folder: Path, graph: EncoderGraph, reading: Reading) -> None:
        self.folder = folder
        self.session = graph.session
        self.texts = EncoderTexts(folder, reading.texts)
        self._graph = graph
        self._output = reading.output
        # A second pool of threads would take the encoder's cores.
        self._pooling = _open_session(reading.pooling, {"threads": 1}) if reading.pooling else None
        result = (self._pooling or self.session).get_outputs()[0]
        self.gives_embeddings: bool = result.name == EMBEDDINGS
        self.width: int = result.shape[1]

    def run(self, inputs: Sequence[EncoderInput]) -> Array:
        """Runs one batch, and returns a row for each input."""
        results, known = self._graph.run(inputs, self._output)
        if self._pooling:
            known[VECTORS] = results.astype(np.float32, copy=False)
            feeds = {value.name: known[value.name] for value in self._pooling.get_inputs()}
            with plain_ort_errors(f"the pooling of {self.folder}"):
                results = self._pooling.run(None, feeds)[0]
        if not np.isfinite(results).all():
            raise InputError(f"{self.folder} gave a NaN or an infinity; `catlass-ep compare` finds the node")
        return results

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions and dimensions > self.width:
            raise InputError(f"dimensions is {dimensions}, but the model's vectors have {self.width}")


def reading_of_export(graph: EncoderGraph) -> Reading:
    """Our own exports pool, and say in their metadata how to tokenize."""
    settings = graph.session.get_modelmeta().custom_metadata_map.get(TEXT_SETTINGS)
    if not settings:
        folder = graph.model.parent
        raise InputError(f"{folder} is no embedding or reranking model; open a language model with LLM")
    texts = checked(Json[TextSettings], settings, TEXT_SETTINGS, str(graph.model))
    return Reading(texts, graph.session.get_outputs()[0].name)


def batches(inputs: Sequence[EncoderInput]) -> Iterator[list[int]]:
    """Groups inputs of similar lengths into batches, the longest first. Yields their indices."""
    order = sorted(range(len(inputs)), key=lambda index: -len(inputs[index].ids))
    start = 0
    while start < len(order):
        count = max(1, _TOKENS_AT_ONCE // len(inputs[order[start]].ids))
        yield order[start : start + count]
        start += count


def shortened(vectors: Array, dimensions: int | None) -> Array:
    """Keeps each vector's first ``dimensions`` numbers and scales them to length 1, as OpenAI does."""
    if dimensions in (None, vectors.shape[1]):
        return vectors
    return unit_length(vectors[:, :dimensions])


def unit_length(vectors: Array) -> Array:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1))


def best_first(scores: Array) -> list[int]:
    """The indices of the scores. Equal scores keep their order."""
    return list(np.argsort(-scores, kind="stable").tolist())


def _open_session(model: Path | bytes, options: Options) -> ort.InferenceSession:
    sess_options = quiet_session_options()
    # Each batch has other sizes, and onnxruntime would keep a memory pattern for each.
    sess_options.enable_mem_pattern = False
    return create_session(model, options, sess_options)


def _padded(inputs: Sequence[EncoderInput], padding_id: int) -> dict[str, Array]:
    """All that a graph may take, by the names of its inputs. Each is [batch, tokens]."""
    lengths = np.array([len(entry.ids) for entry in inputs])
    columns = np.arange(lengths.max())
    is_real = columns < lengths[:, None]
    is_after_prompt = columns >= np.array([entry.prompt_length for entry in inputs])[:, None]

    def padded(rows: list[Array], padding: int) -> Array:
        values = np.full(is_real.shape, padding, np.int64)
        values[is_real] = np.concatenate(rows)
        return values

    return {
        "input_ids": padded([entry.ids for entry in inputs], padding_id),
        "token_type_ids": padded([entry.type_ids for entry in inputs], 0),
        "attention_mask": is_real.astype(np.int64),
        "position_ids": np.where(is_real, columns, 0),
        POOLING_MASK: is_after_prompt.astype(np.int64),
    }
