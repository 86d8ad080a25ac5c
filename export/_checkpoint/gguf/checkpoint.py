"""The checkpoint that a GGUF file stands for."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._formats.gguf import GGUF_TYPES
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._checkpoint.base import Checkpoint, StoredTensor
from catlass_ep.export._checkpoint.gguf.configs import Settings, hf_config
from catlass_ep.export._checkpoint.gguf.file import FLOAT_TYPES, read_gguf
from catlass_ep.export._checkpoint.gguf.layers import with_layer_settings
from catlass_ep.export._checkpoint.gguf.renaming import (
    PAIRED,
    as_stored,
    renamed,
    separated_rows,
    with_paired_rotary,
)
from catlass_ep.export._checkpoint.gguf.sampling import read_sampling
from catlass_ep.export._checkpoint.gguf.tokenizer import Vocabulary
from catlass_ep.export._checkpoint.matrices import Layout, Matrix, Repacker
from catlass_ep.export._families.catalog import read_config
from catlass_ep.export._families.description import DecoderConfig


class GgufFile(Checkpoint, Repacker):
    """``in_place`` is for a graph that reads the file's own bytes, and that no pass quantizes."""

    def __init__(self, path: Path, in_place: bool = False) -> None:
        super().__init__()
        self._in_place = in_place
        self.name = str(path)
        content, tensors, self.mapped = read_gguf(path)
        try:
            settings = Settings(self.name, content, tensors)
            self.config = hf_config(settings)
            self._decoder = with_layer_settings(as_stored(read_config(self.name, self.config)[0]), settings)
            has_pairs = settings.architecture in PAIRED
            self._keeps_pairs = has_pairs and in_place
            if self._keeps_pairs:
                self._decoder = with_paired_rotary(self._decoder)
            self._tensors = renamed(tensors, self._decoder, separates_pairs=has_pairs and not in_place)
        except InputError:
            raise
        except (IndexError, KeyError, ValueError) as error:
            raise InputError(f"the tensors of {path} do not fit its settings: {error!r}") from None
        sampling, unknown_samplers = read_sampling(content)
        self._unread = settings.unread() + unknown_samplers
        self._vocabulary = Vocabulary(self.name, content)
        self.generation_config = self._vocabulary.generation_config() | sampling
        quantized = [tensor for tensor in self._tensors.values() if tensor.kind not in FLOAT_TYPES]
        self.method = ", ".join(sorted({tensor.kind for tensor in quantized}))
        self.holds_floats = "MXFP4" in self.method
        self.not_kept = sorted({tensor.kind for tensor in quantized} - GGUF_TYPES.keys())

    def decoder(self) -> tuple[DecoderConfig, list[str]]:
        return self._decoder, self._unread

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return {
            name: StoredTensor(np.dtype(FLOAT_TYPES.get(x.kind, np.float32)).name, list(x.shape), x.floats)
            for name, x in self._tensors.items()
        }

    def tokenizer(self) -> Any:
        return self._vocabulary.tokenizer()

    def row_order(self, module: str, rows: int) -> Array:
        if self._keeps_pairs and module.endswith((".q_proj", ".k_proj")):
            return np.argsort(separated_rows(rows, self._decoder.attentions[0].head_size))
        return super().row_order(module, rows)

    def matrix(self, module: str, rows: int, k: int) -> Matrix | None:
        name = f"{module}.weight"
        tensor = self._tensors.get(name)
        if tensor and self._in_place and tensor.kind in self.not_kept:
            tensor = tensor.in_8_bits()
        if tensor is None or tensor.kind not in GGUF_TYPES:
            return None
        self.reader(name, ["float32"], (rows, k))
        known = GGUF_TYPES[tensor.kind]
        stored = tensor.stored
        # A block cannot be taken apart, so the activations are reordered in place of the columns.
        order = () if tensor.columns is None else tuple(np.argsort(tensor.columns).tolist())
        layout = Layout(is_quantized=True, order=order)
        return Matrix(module, rows, k, lambda: Weight(known.tensor_of(stored())), layout=layout)
