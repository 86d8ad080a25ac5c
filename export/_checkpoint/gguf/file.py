"""The settings and tensors of a GGUF file, or of the parts that it was split into."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError

FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class Tensor:
    kind: str  # llama.cpp's name of the type, such as Q4_K
    shape: tuple[int, ...]
    stored: Callable[[], Array]  # the numbers, or the bytes of each quantized row
    columns: Array | None = None  # if set, the stored column for each of ours

    def __getitem__(self, key: Any) -> "Tensor":
        """A quantized row is taken whole, so this must leave the last axis of a matrix alone."""
        shape = np.broadcast_to(False, (*self.shape[:-1], 0) if self.shape[1:] else self.shape)[key].shape
        shape = (*shape[:-1], self.shape[-1]) if self.shape[1:] else shape
        return replace(self, shape=shape, stored=lambda: self.stored()[key])

    def floats(self) -> Array:
        if self.kind in FLOAT_TYPES:
            values: Array = self.stored().view(FLOAT_TYPES[self.kind])
        else:
            values = dequantize(self.stored(), self.kind)
        return values if self.columns is None else values[..., self.columns]

    def changed(self, change: Callable[[Array], Array]) -> "Tensor":
        """For small tensors, which are read at once."""
        values = change(self.floats().astype(np.float32))
        return Tensor("F32", values.shape, lambda: values)


def dequantize(rows: Array, kind: str) -> Array:
    try:
        return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]), np.float32)
    except NotImplementedError:
        raise InputError(f"the GGUF file has tensors of the type {kind}, which cannot be read") from None


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        """The library reads past the end in silence, and for ever if a damaged list claims to be long."""
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        return np.frombuffer(self.data, dtype, int(count), int(offset))


def read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """``path`` may be any part of a split file."""
    part = _PART.fullmatch(path.name)
    count = int(part[2]) if part else 1
    names = [f"{part[1]}-{i + 1:05}-of-{part[2]}.gguf" for i in range(count)] if part else [path.name]
    settings: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    for own in map(path.with_name, names):
        try:
            reader = _Reader(own)
            settings |= {key: field.contents() for key, field in reader.fields.items()}
        except OSError as error:
            raise InputError(f"cannot read {own}: {error.strerror}") from None
        except (ValueError, KeyError, IndexError, OverflowError, RecursionError) as error:
            raise InputError(f"{own} is damaged, cut short or no GGUF file that we know: {error}") from None
        tensors |= {tensor.name: _tensor(tensor) for tensor in reader.tensors}
    if (parts := settings.get("split.count") or 1) != count:
        raise InputError(
            f"{path} is one of {parts} parts, which must have names like x-00001-of-{parts:05}.gguf"
        )
    return settings, tensors


def _tensor(found: gguf.ReaderTensor) -> Tensor:
    return Tensor(found.tensor_type.name, tuple(found.shape.tolist()[::-1]), lambda: found.data)
