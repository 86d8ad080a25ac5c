"""Moves the codes and scales of a quantized checkpoint into our layout. No weight changes its value."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, pack, unpack
from catlass_ep.custom_ops._formats.weight import Weight, split_blocks
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.matrices import Layout, Matrix, Repacker
from catlass_ep.export._families.fields import ConfigFields

_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)
# Where each of eight columns lies in a word of AWQ.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_BITS = (2, 3, 4, 8)
_GPTQ_OFFSETS = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}
# Activations and the cache are quantized as they come, so their stored scales are not needed.
ACTIVATION_TENSORS = r"\.(activation|input|output|[qkv]|kv)_(scale|zero_point)$"


def _settings(content: Any, key: str) -> Iterator[Any]:
    """Every value of this key, at any depth: single modules may have settings of their own."""
    if isinstance(content, dict):
        for name, value in content.items():
            if name == key and value:
                yield value
            elif not name.endswith("_activations"):
                yield from _settings(value, key)


def _fields(words: Array, bits: int, count: int) -> Array:
    """The first codes of each row of 32-bit words, which they fill from the lowest bit up."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if bits in (4, 8):
        return unpack(stream, bits)[:, :count]
    digits = np.unpackbits(stream, axis=1, count=count * bits, bitorder="little").reshape(
        len(words), count, bits
    )
    return np.packbits(digits, axis=2, bitorder="little")[..., 0]


class TensorRepacker(Repacker):
    def __init__(self, checkpoint: Checkpoint, settings: Any) -> None:
        self._checkpoint, key = checkpoint, "quantization_config"
        config = ConfigFields(f"the config of {checkpoint.name}", {key: settings}).get(key, dict)
        fields = ConfigFields(f"the quantization_config of {checkpoint.name}", config)
        self.method = fields.choice("quant_method", ("gptq", "awq", "compressed-tensors", "fp8", "mxfp4"), "")
        self._has_lowered_zeros = False
        if self.method == "gptq":
            form = fields.choice("checkpoint_format", ("gptq", "gptq_v2"), fields.get("format", str, "gptq"))
            fields.require({"is_marlin_format": False, "rotation": None, "adapter": None})
            self._has_lowered_zeros = form == "gptq"
            writers = str(fields.section("meta").get("quantizer", object, ""))
            self._lowered_3_bit_words = re.search(r"gptqmodel:[0-6]\.", writers.lower()) is not None
        elif self.method == "awq":
            version = fields.get("version", str, fields.get("format", str, "gemm")).lower()
            ConfigFields(fields.where, {"version": version}).require({"version": "gemm"})
            fields.require({"bits": 4})
        elif self.method == "compressed-tensors":
            for form in _settings({key: config.get(key) for key in ("format", "config_groups")}, "format"):
                ConfigFields(fields.where, {"format": form}).choice("format", _COMPRESSED_FORMATS, "")
            fields.require({"transform_config": None})
            ConfigFields(fields.where, fields.get("sparsity_config", dict, {})).require({"format": "dense"})
        self.holds_floats = "fp" in self.method or "float" in _settings(config.get("config_groups"), "type")
        blocks = [
            block for key in ("weight_block_size", "block_structure") for block in _settings(config, key)
        ]
        sizes = [
            *_settings(config, "group_size"),
            *(x for block in blocks if isinstance(block, list) for x in block),
        ]
        self._runs = {size for size in sizes if isinstance(size, int) and size > 0}
        self._bits = [*_settings(config, "bits"), *_settings(config, "num_bits")]

    def matrix(self, module: str, rows: int, k: int) -> Matrix | None:
        def has(name: str) -> bool:
            return f"{module}.{name}" in self._checkpoint.tensors

        source = _Source(self._checkpoint, module, rows, k, self._runs)
        if has("qweight"):
            return self._awq(source) if self.method == "awq" else self._gptq(source, has("g_idx"))
        scale = next(filter(has, ("weight_scale", "weight_scale_inv")), None)
        return None if scale is None else self._compressed(source, scale, has)

    def experts(self, name: str, count: int, rows: int, k: int) -> Matrix | None:
        """gpt-oss has them in our own MXFP4."""
        if f"{name}_blocks" not in self._checkpoint.tensors:
            return None
        blocks = -(-k // BLOCK_SIZE)
        codes = self._checkpoint.reader(f"{name}_blocks", ["uint8"], (count, rows, blocks, BLOCK_SIZE // 2))
        scales = self._checkpoint.reader(f"{name}_scales", ["uint8"], (count, rows, blocks))

        def load() -> Weight:
            return Weight(codes().reshape(count * rows, blocks, -1), scales().reshape(-1, blocks))

        return Matrix(name, count * rows, k, load, layout=Layout(True))

    def _bits_of(self, source: "_Source", name: str, axis: int) -> int:
        shape = source.shape(name, 2)
        fitting = [bits for bits in _BITS if bits in self._bits and -(-source.k * bits // 32) == shape[axis]]
        if not fitting:
            raise source.error(
                name,
                f"has shape {shape}, which is not {source.k} codes of the config's bits (2, 3, 4 or 8)",
            )
        return fitting[0]

    def _gptq(self, source: "_Source", has_order: bool) -> Matrix:
        rows, k, bits = source.rows, source.k, self._bits_of(source, "qweight", 0)
        groups = source.shape("scales", 2)[0]
        codes = source.reader("qweight", ["int32"], -(-k * bits // 32), rows)
        zeros = source.reader("qzeros", ["int32"], groups, -(-rows * bits // 32))
        scales = source.reader("scales", _FLOATS, groups, rows)

        def read() -> _Parts:
            return _fields(codes().T, bits, k), scales().T, self._gptq_zeros(zeros(), bits, rows).T

        return source.matrix(read, bits, groups, "g_idx" * has_order)

    def _gptq_zeros(self, words: Array, bits: int, count: int) -> Array:
        """The first format stores each zero point less one.

        GPTQModel subtracts on whole words, so a zero point of 0 borrows from its neighbour. At 3 bits it did
        so before version 7, with other offsets than ones, and has subtracted field by field since.
        """
        if not self._has_lowered_zeros:
            return _fields(words, bits, count)
        offsets = np.resize(np.array(_GPTQ_OFFSETS[bits], np.uint32), words.shape[1])
        by_word = _fields(words.view(np.uint32) + offsets, bits, count)
        # A symmetric checkpoint shows how it was written, even if its config does not.
        if bits != 3 or self._lowered_3_bit_words or (by_word == 4).all():
            return by_word
        return np.asarray((_fields(words, bits, count) + 1) & 7)

    def _awq(self, source: "_Source") -> Matrix:
        rows, groups = source.rows, source.shape("scales", 2)[0]
        codes, zeros = (
            source.reader(name, ["int32"], count, -(-rows // 8))
            for name, count in [("qweight", source.k), ("qzeros", groups)]
        )
        scales = source.reader("scales", _FLOATS, groups, rows)

        def columns(words: Array) -> Array:
            by_word = _fields(words, 4, 8 * words.shape[1]).reshape(len(words), -1, 8)
            return by_word[..., _AWQ_PLACES].reshape(len(words), -1)[:, :rows].T

        return source.matrix(lambda: (columns(codes()), scales().T, columns(zeros())), 4, groups)

    def _compressed(self, source: "_Source", scale: str, has: Callable[[str], bool]) -> Matrix:
        rows, k, stored = source.rows, source.k, source.shape(scale)
        bands, groups = stored if len(stored) == 2 else (math.prod(stored), 1)
        band = source.run(scale, rows, bands)
        scales = source.reader(scale, [*_FLOATS, "uint8"], *stored)
        name = "weight_packed" if has("weight_packed") else "weight"
        kind = source.type_of(name)
        bits = {"int32": kind == "int32" and self._bits_of(source, name, 1), "uint8": 4}.get(kind, 8)
        width = {"int32": -(-k * bits // 32), "uint8": -(-k // 2)}.get(kind, k)
        codes = source.reader(
            name, ["int32", "uint8"] if has("weight_packed") else ["int8", "float8_e4m3fn"], rows, width
        )
        is_integer = kind.startswith("int")
        if (source.type_of(scale) == "uint8") != (kind == "uint8") and kind != "float8_e4m3fn":
            raise source.error(scale, f"is {source.type_of(scale)}, which does not go with codes of {kind}")
        if has("weight_shape"):
            source.reader("weight_shape", ["int64", "int32"], 2)
        zeros = None
        if has("weight_zero_point") and is_integer:
            packed = source.type_of("weight_zero_point") == "int32"
            shape = (-(-rows * bits // 32), groups) if packed else stored
            zeros = source.reader("weight_zero_point", ["int32", "int8"], *shape)

        def spread(table: Array) -> Array:
            return table.reshape(bands, groups)[np.arange(rows) // band]

        def unsigned(signed: Array) -> Array:
            return (signed.astype(np.int16) + (1 << (bits - 1))).astype(np.uint8)

        def read() -> _Parts:
            values = codes()
            values = (
                unsigned(values)
                if kind == "int8"
                else values
                if name == "weight"
                else _fields(values, bits, k)
            )
            if zeros is None:
                middle = np.full((rows, groups), 1 << (bits - 1), np.uint8)
                return values, spread(scales()), middle if is_integer else None
            points = _fields(zeros().T, bits, rows).T if packed else spread(unsigned(zeros()))
            return values, spread(scales()), points

        return source.matrix(read, bits, groups, "weight_g_idx" * has("weight_g_idx"))


_FLOATS = ["float16", "bfloat16", "float32"]
# Codes [N, K], one in each element; scales [N, groups]; and zero points like them, for integers.
_Parts = tuple[Array, Array, Array | None]


class _Source:
    """The tensors of one quantized module."""

    def __init__(self, checkpoint: Checkpoint, module: str, rows: int, k: int, runs: set[int]) -> None:
        self._checkpoint, self._module, self._runs = checkpoint, module, runs
        self.rows, self.k = rows, k

    def error(self, name: str, problem: str) -> InputError:
        return InputError(f"{self._checkpoint.name}: '{self._module}.{name}' {problem}")

    def type_of(self, name: str) -> str:
        return self._checkpoint.describe(f"{self._module}.{name}").dtype

    def shape(self, name: str, rank: int | None = None) -> list[int]:
        shape = self._checkpoint.describe(f"{self._module}.{name}").shape
        if rank not in (None, len(shape)):
            raise self.error(name, f"has shape {shape}, but needs {rank} axes")
        return shape

    def reader(self, name: str, types: list[str], *shape: int) -> Callable[[], Array]:
        return self._checkpoint.reader(f"{self._module}.{name}", types, shape)

    def run(self, name: str, size: int, count: int) -> int:
        """How many of ``size`` rows or columns share each of ``count`` scales."""
        fitting = [run for run in self._runs if -(-size // run) == count]
        if count in (1, size):
            return size // count
        if len(fitting) != 1:
            raise self.error(
                name, f"has {count} scales for {size} weights, which no one group size of the config explains"
            )
        return fitting[0]

    def matrix(self, read: Callable[[], _Parts], bits: int, groups: int, order_name: str = "") -> Matrix:
        run = self.run("scales", self.k, groups)
        block_size = BLOCK_SIZE if groups == 1 else run & -run
        if block_size < 16:
            raise self.error("scales", f"is for groups of {run}, but their size must be a multiple of 16")
        order = self._order(order_name, run) if order_name else ()

        def load() -> Weight:
            codes, scales, zeros = read()
            scales = scales.astype(np.float32) if scales.dtype == ml_dtypes.bfloat16 else scales
            blocks = split_blocks(codes[:, order] if order else codes, block_size)
            columns = np.arange(blocks.shape[1] if groups > 1 else 1) * block_size // run
            width = max(bits, 4)
            values = pack(blocks, width) if blocks.dtype == np.uint8 else blocks
            return Weight(
                values, scales[:, columns], None if zeros is None else pack(zeros[:, columns], width)
            )

        return Matrix(self._module, self.rows, self.k, load, layout=Layout(True, block_size, order))

    def _order(self, name: str, run: int) -> tuple[int, ...]:
        """Sorting the columns by group makes the groups blocks again."""
        groups = self.reader(name, ["int32", "int64"], self.k)()
        order = np.argsort(groups, kind="stable")
        if not np.array_equal(groups[order], np.arange(self.k) // run):
            raise self.error(name, f"does not deal the columns into groups of {run}")
        return () if np.array_equal(order, np.arange(self.k)) else tuple(order.tolist())
