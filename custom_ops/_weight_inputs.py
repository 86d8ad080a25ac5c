"""The three inputs that stand for a weight: their ports, and their decoding in a function body."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Port, Site
from catlass_ep.custom_ops._weights import E2M1_VALUES, E8M0_VALUES, holds_integers

WEIGHT = Port(
    ("uint8", "float32", "float16", "bfloat16", "float8_e4m3fn"),
    "[N, blocks, block_size * bits / 8], or [N, K] for floats",
    "Unsigned codes of 4 or 8 bits, the even k in the low nibble; or fp8 codes; or an unquantized matrix.",
    sizes_body=True,
)
SCALES = Port(
    ("float32", "float16", "uint8"),
    "[N, blocks] or [N, 1]",
    "One for each block or each row of codes. uint8 is e8m0, and makes 4-bit codes e2m1.",
    sizes_body=True,
)
ZERO_POINTS = Port(
    ("uint8",),
    "[N, ceil(scales in a row * bits / 8)]",
    "For integer codes, and packed like them. The default is 8 or 128.",
)
K_DOC = "K, the length of a row of the weight."
BLOCK_DOC = "Codes in a block: a power of two, 16 or more. blocks = ceil(K / block_size)."
COMPUTE_DOC = "`int8`, `int8_token` or `fp32`. The session option `compute` can turn int8 on or off."


def again(port: Port, doc: str = "Likewise.") -> Port:
    return replace(port, shape="as above", doc=doc)


def has_integers(site: Site, suffix: str) -> bool:
    names = [f"weight{suffix}", f"scales{suffix}"]
    return names[1] in site.inputs and holds_integers(*(site.dtype(name).numpy() for name in names))


def emit_rows(g: Builder, site: Site, suffix: str, ids: ir.Value | None = None) -> ir.Value:
    """The rows listed in the vector ``ids``, or all, in fp32."""

    def look_up(port: str) -> ir.Value:
        table = site.inputs[port + suffix]
        # onnxruntime has no Gather for fp8.
        table = g.cast(table, ir.DataType.FLOAT16) if table.dtype == ir.DataType.FLOAT8E4M3FN else table
        return table if ids is None else g("Gather", table, ids)

    if f"scales{suffix}" not in site.inputs:
        return g.cast(look_up("weight"))
    _, blocks, block_bytes = site.dims(f"weight{suffix}")
    block_size = site.attributes["block_size"]
    bits = 8 * block_bytes // block_size

    def unpacked(port: str, shape: list[int]) -> ir.Value:
        codes = look_up(port)
        if bits == 4:
            codes = g("Unsqueeze", codes, [-1])
            high = g("BitShift", codes, np.uint8(4), direction="RIGHT")
            codes = g("Concat", g("BitwiseAnd", codes, np.uint8(15)), high, axis=-1)
        return g("Reshape", codes, shape)

    def numbers(codes: ir.Value, table: np.ndarray | None) -> ir.Value:
        if table is None:
            return g.cast(codes)
        return g("Gather", table.astype(np.float32), g.cast(codes, ir.DataType.INT32))

    integers, is_mx = has_integers(site, suffix), site.dtype(f"scales{suffix}") == ir.DataType.UINT8
    levels = numbers(
        unpacked("weight", [0, blocks, block_size]), E2M1_VALUES if is_mx and bits == 4 else None
    )
    if f"zero_points{suffix}" in site.inputs:
        count = site.dims(f"scales{suffix}")[1]
        zeros = g.cast(unpacked("zero_points", [0, count + count % 2 * (bits == 4), 1]))
        levels = g("Sub", levels, g.slice(zeros, 1, [0], [count]))
    elif integers:
        levels = g("Sub", levels, float(1 << (bits - 1)))
    decoded = g(
        "Mul", levels, g("Unsqueeze", numbers(look_up("scales"), E8M0_VALUES if is_mx else None), [-1])
    )
    return g.slice(g("Reshape", decoded, [0, blocks * block_size]), 1, [0], [site.attributes["k"]])
