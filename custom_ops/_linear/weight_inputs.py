"""The three inputs that stand for a weight: their ports, and their decoding in a function body."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Port, Site
from catlass_ep.custom_ops._formats.catalog import FORMATS, find_format
from catlass_ep.custom_ops._formats.format import Format
from catlass_ep.custom_ops._formats.gguf import GGUF_TYPES, GgufType, find_gguf_type
from catlass_ep.custom_ops._formats.rotated import ROTATION, Rotated, emit_rotation
from catlass_ep.custom_ops._formats.weight import E8M0_VALUES

_CODE_TYPES = [known.code_type for known in FORMATS] + [known.tensor_type for known in GGUF_TYPES.values()]
WEIGHT = Port(
    ("float32", "float16", "bfloat16", *dict.fromkeys(_CODE_TYPES)),
    "[N, blocks, block_size * bits / 8], or [N, K] for floats",
    "Unsigned codes of 2, 4 or 8 bits, which fill each byte from its low bits up; "
    "or fp8 codes; or a [rotated weight](formats.md#rotated-weights); "
    "or, without scales, [the blocks of a GGUF file](formats.md#gguf-blocks) or an unquantized matrix.",
    sizes_body=True,
)
SCALES = Port(
    ("float32", "float16", "uint8"),
    "[N, blocks] or [N, 1]",
    "One for each block or each row of codes. uint8 is e8m0, and makes 4-bit codes e2m1.",
    sizes_body=True,
)
ZERO_POINTS = Port(
    ("uint8", "float32"),
    "[N, ceil(scales in a row * bits / 8)], or that of `scales` for floats",
    "For integer codes, and packed like them unless they are floats. "
    "The default is the middle code: 2, 8 or 128.",
)
K_DOC = "K, the length of a row of the weight."
BLOCK_DOC = "Codes in a block: a power of two, 16 or more. blocks = ceil(K / block_size)."
COMPUTE_DOC = (
    "`int8`, `int8_fp4`, `int8_token` or `fp32`. The session option `compute` can turn int8 on or off."
)


def again(port: Port, doc: str = "Likewise.") -> Port:
    return replace(port, shape="as above", doc=doc)


def format_at(site: Site, suffix: str) -> Format | None:
    """None for a weight without scales."""
    if f"scales{suffix}" not in site.inputs:
        return None
    codes, scales = (site.dtype(port + suffix).numpy() for port in ("weight", "scales"))
    return find_format(codes, site.dims(f"weight{suffix}")[2], site.attributes["block_size"], scales)


def gguf_type_at(site: Site, suffix: str) -> GgufType | None:
    if f"scales{suffix}" in site.inputs:
        return None
    return find_gguf_type(site.dtype(f"weight{suffix}").numpy(), site.dims(f"weight{suffix}"))


def has_float_zero_points(site: Site, suffix: str) -> bool:
    return f"zero_points{suffix}" in site.inputs and site.dtype(f"zero_points{suffix}") == ir.DataType.FLOAT


def emit_rows(g: Builder, site: Site, suffix: str, ids: ir.Value | None = None) -> ir.Value:
    """The rows listed in the vector ``ids``, or all, in fp32."""

    def look_up(port: str) -> ir.Value:
        table = site.inputs[port + suffix]
        # onnxruntime has no Gather for fp8.
        table = g.cast(table, ir.DataType.FLOAT16) if table.dtype == ir.DataType.FLOAT8E4M3FN else table
        return table if ids is None else g("Gather", table, ids)

    if gguf := gguf_type_at(site, suffix):
        return gguf.emit_rows(g, look_up("weight"), site.attributes["k"])
    if (own := format_at(site, suffix)) is None:
        return g.cast(look_up("weight"))
    blocks, block_size, bits = site.dims(f"weight{suffix}")[1], site.attributes["block_size"], own.bits
    if isinstance(own, Rotated):
        raised, subs = own.emit_blocks(g, look_up("weight"), blocks)
        scaled = g("Mul", g("Sub", g.cast(raised), 128.0), g("Unsqueeze", subs, [-1]))
        whole = emit_rotation(g, g("Reshape", scaled, [0, blocks * ROTATION]), blocks * ROTATION)
        return g("Mul", g.slice(whole, 1, [0], [site.attributes["k"]]), g.cast(look_up("scales")))

    def unpacked(port: str, shape: list[int]) -> ir.Value:
        codes = g.cast(look_up(port), ir.DataType.UINT8) if own.code_type == "int8" else look_up(port)
        if bits < 8:
            codes = g.bit_fields(g("Unsqueeze", codes, [-1]), bits, [-1])
        return g("Reshape", codes, shape)

    def numbers(codes: ir.Value, table: np.ndarray | None) -> ir.Value:
        if table is None:
            return g.cast(codes)
        return g("Gather", table.astype(np.float32), g.cast(codes, ir.DataType.INT32))

    can_cast = own.is_integer or "float" in own.code_type
    levels = numbers(unpacked("weight", [0, blocks, block_size]), None if can_cast else own.levels())
    if has_float_zero_points(site, suffix):
        levels = g("Sub", levels, g("Unsqueeze", look_up("zero_points"), [-1]))
    elif f"zero_points{suffix}" in site.inputs:
        count = site.dims(f"scales{suffix}")[1]
        zeros = g.cast(unpacked("zero_points", [0, count + -count % (8 // bits), 1]))
        levels = g("Sub", levels, g.slice(zeros, 1, [0], [count]))
    elif own.is_integer:
        levels = g("Sub", levels, float(1 << (bits - 1)))
    scales = numbers(look_up("scales"), E8M0_VALUES if own.has_e8m0_scales else None)
    decoded = g("Mul", levels, g("Unsqueeze", scales, [-1]))
    return g.slice(g("Reshape", decoded, [0, blocks * block_size]), 1, [0], [site.attributes["k"]])
