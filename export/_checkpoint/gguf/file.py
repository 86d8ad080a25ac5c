"""The settings and tensors of a GGUF file, or of the parts that it was split into."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import ml_dtypes
import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._model.gguf_files import parts_of

FLOAT_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_ELEMENTS_AT_ONCE = 1 << 20
_LIST_HEAD = struct.Struct("<IQ")  # the type of its elements, and their number
_LENGTH = struct.Struct("<Q")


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

    def in_8_bits(self) -> "Tensor":
        """For a matrix of a type that no kernel reads."""

        def rounded() -> Array:
            pieces = np.array_split(self.stored(), max(1, math.prod(self.shape) // _ELEMENTS_AT_ONCE))
            q8_0 = gguf.GGMLQuantizationType.Q8_0
            return np.concatenate(
                [gguf.quantize(dequantize(rows, self.kind), q8_0) for rows in pieces if len(rows)]
            )

        return replace(self, kind="Q8_0", stored=rounded)

    def changed(self, change: Callable[[Array], Array]) -> "Tensor":
        """For small tensors, which are read at once."""
        values = change(self.floats().astype(np.float32))
        return Tensor("F32", values.shape, lambda: values)


class Contents(NamedTuple):
    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    mapped: dict[Path, Array]  # the bytes of each part, in which its tensors lie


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

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        """The library makes arrays of each element of a list, which takes seconds for a vocabulary.

        Here a list's only part is its values.
        """
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = _LIST_HEAD.unpack_from(self.data.data, orig_offs)
        start = orig_offs + _LIST_HEAD.size
        if kind == gguf.GGUFValueType.STRING:
            values, end = _strings(self.data.data, start, count)
        elif kind == gguf.GGUFValueType.ARRAY:
            raise ValueError("it has a list of lists")
        else:
            numbers = self._get(start, self.gguf_scalar_to_np[gguf.GGUFValueType(kind)], count)
            values = numbers.tolist()
            end = start + numbers.nbytes
        return end - orig_offs, [values], [0], [gguf.GGUFValueType.ARRAY]


def _strings(data: memoryview, offset: int, count: int) -> tuple[list[Any], int]:
    """Also returns where they end."""
    strings = []
    for _ in range(count):
        start = offset + _LENGTH.size
        offset = start + _LENGTH.unpack_from(data, offset)[0]
        strings.append(str(data[start:offset], "utf-8"))
    return strings, offset


def read_gguf(path: Path) -> Contents:
    """``path`` may be any part of a split file."""
    contents = Contents({}, {}, {})
    parts = parts_of(path)
    for index, part in enumerate(parts):
        try:
            reader = _Reader(part)
            _check_offsets(reader)
            settings = {key: _value(field) for key, field in reader.fields.items()}
        except OSError as error:
            raise InputError(f"cannot read {part}: {error.strerror}") from None
        except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
            raise InputError(f"{part} is damaged, cut short or no GGUF file that we know: {error}") from None
        if len(parts) > 1 and (settings.get("split.no"), settings.get("split.count")) != (index, len(parts)):
            raise InputError(f"{part} is not part {index + 1} of {len(parts)}, although its name says so")
        contents.settings.update(settings)
        contents.tensors.update({tensor.name: _tensor(tensor) for tensor in reader.tensors})
        contents.mapped[part] = reader.data
    if (count := contents.settings.get("split.count") or 1) != len(contents.mapped):
        raise InputError(
            f"{path} is one of {count} parts, which must have names like x-00001-of-{count:05}.gguf"
        )
    return contents


def _check_offsets(reader: _Reader) -> None:
    """Tensors lie end to end, as llama.cpp demands too. At a damaged offset, other bytes would be read."""
    expected, alignment = int(reader.data_offset), int(reader.alignment)
    for tensor in reader.tensors:
        if tensor.data_offset != expected:
            raise ValueError(
                f"its tensor {tensor.name!r} starts at byte {tensor.data_offset}, not {expected}"
            )
        expected += -(-tensor.n_bytes // alignment) * alignment


def _value(field: gguf.ReaderField) -> Any:
    return field.parts[-1] if field.types == [gguf.GGUFValueType.ARRAY] else field.contents()


def _tensor(found: gguf.ReaderTensor) -> Tensor:
    return Tensor(found.tensor_type.name, tuple(found.shape.tolist()[::-1]), lambda: found.data)
