"""Runs an encoder's graph on batches of tokenized texts."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydantic import Json

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError, plain_ort_errors
from catlass_ep._base.validation import checked
from catlass_ep._model.encoder_texts import POOLING_MASK, EncoderInput, EncoderTexts, TextSettings
from catlass_ep._model.folder import is_our_export
from catlass_ep._model.graph_names import EMBEDDINGS, TEXT_SETTINGS
from catlass_ep._provider.options import Options
from catlass_ep._provider.session import create_session, quiet_session_options

# Enough rows to keep the kernels busy, and few enough for a layer's activations to stay in the cache.
_TOKENS_AT_ONCE = 512


class EncoderRunner:
    """An open encoder. Its folder is read only once, since it may be replaced afterwards."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.folder = folder
        model = folder / "model.onnx"
        if not is_our_export(model):
            raise InputError(
                f"{folder} is no exported model; export it first: catlass-ep export {folder} OUT"
            )
        sess_options = quiet_session_options()
        # Each batch has other sizes, and onnxruntime would keep a memory pattern for each.
        sess_options.enable_mem_pattern = False
        self.session = create_session(model, {"pool": "own", **options}, sess_options)
        settings = self.session.get_modelmeta().custom_metadata_map.get(TEXT_SETTINGS)
        if not settings:
            raise InputError(f"{folder} is no embedding or reranking model; open a language model with LLM")
        self.texts = EncoderTexts(folder, checked(Json[TextSettings], settings, TEXT_SETTINGS, str(model)))
        output = self.session.get_outputs()[0]
        self.gives_embeddings: bool = output.name == EMBEDDINGS
        self.width: int = output.shape[1]

    def run(self, inputs: Sequence[EncoderInput]) -> Array:
        """Runs one batch, and returns a row for each input."""
        lengths = np.array([len(entry.ids) for entry in inputs])
        columns = np.arange(lengths.max())
        is_real = columns < lengths[:, None]
        is_after_prompt = columns >= np.array([entry.prompt_length for entry in inputs])[:, None]

        def padded(rows: list[Array]) -> Array:
            values = np.zeros(is_real.shape, np.int64)
            values[is_real] = np.concatenate(rows)
            return values

        known = {
            "input_ids": padded([entry.ids for entry in inputs]),
            "token_type_ids": padded([entry.type_ids for entry in inputs]),
            "attention_mask": is_real.astype(np.int64),
            POOLING_MASK: is_after_prompt.astype(np.int64),
        }
        feeds = {value.name: known[value.name] for value in self.session.get_inputs()}
        with plain_ort_errors(str(self.folder)):
            results: Array = self.session.run(None, feeds)[0]
        if not np.isfinite(results).all():
            raise InputError(f"{self.folder} gave a NaN or an infinity; `catlass-ep compare` finds the node")
        return results


def batches(inputs: Sequence[EncoderInput]) -> Iterator[list[int]]:
    """Groups inputs of similar lengths into batches, the longest first. Yields their indices."""
    order = sorted(range(len(inputs)), key=lambda index: -len(inputs[index].ids))
    start = 0
    while start < len(order):
        count = max(1, _TOKENS_AT_ONCE // len(inputs[order[start]].ids))
        yield order[start : start + count]
        start += count
