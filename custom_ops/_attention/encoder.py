"""EncoderAttention."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._attention.dot_product import SCALE_DOC, attend, emit_attention
from catlass_ep.custom_ops._attention.rotary import (
    PairAxes,
    Places,
    RotaryScale,
    angles_of,
    emit_rotary,
    emit_shifts,
    rotate,
    shifts_of,
)
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site, derive
from catlass_ep.custom_ops._token_rows import EmittedRows

_FLOAT = ("float32",)


@Op
def encoder_attention(
    qkv: Annotated[
        Array,
        Port(
            _FLOAT,
            "[tokens, (Hq + 2 * Hkv) * D]",
            "The queries, keys and values of all sequences, end to end.",
        ),
    ],
    q_lens: Annotated[Array, Port(("int64",), "[B]", "Each sequence's number of tokens.")],
    frequencies: Annotated[
        Array | None,
        Port(_FLOAT, "[R], 2 * R <= D", "Radians for each position, by which elements (i, i + R) turn."),
    ] = None,
    distance_bias: Annotated[
        Array | None,
        Port(
            _FLOAT,
            "[Hq, 2 * reach + 1]",
            "Column `reach + clip(j - i, -reach, reach)` is added to the score of query i for key j.",
        ),
    ] = None,
    places: Places = None,
    pair_axes: PairAxes = None,
    *,
    num_heads: Annotated[int, "Hq, a multiple of Hkv."],
    scale: Annotated[float, SCALE_DOC] = 0.0,
    kv_heads: Annotated[int, "Hkv; 0 means Hq."] = 0,
    causal: Annotated[int, "1 shows query i only the keys j <= i."] = 0,
    window: Annotated[int, "Query i sees only the keys with abs(j - i) < window; 0 for all."] = 0,
    rotary_scale: RotaryScale = 1.0,
    compute: Annotated[
        str, "`fp32`, or `int8`, which lets a kernel round its operands and the softmax's weights to 8 bits."
    ] = "fp32",
) -> Annotated[Array, Port(_FLOAT, "[tokens, Hq * D]", "The result.", "y")]:
    """An encoder's attention over whole sequences. There is no padding and no cache.

    A token's position is its index within its sequence. With `places`, only those turn the queries and keys.
    """
    kv_heads = kv_heads or num_heads
    all_heads = num_heads + 2 * kv_heads
    size = qkv.shape[1] // all_heads
    results = []
    shifts = shifts_of(places, pair_axes)
    for tokens in np.split(np.arange(len(qkv)), q_lens.cumsum()[:-1]):
        rows = qkv[tokens].astype(np.float64)
        heads = rows.reshape(1, len(rows), all_heads, size).swapaxes(1, 2)
        q, k, v = np.split(heads, [num_heads, num_heads + kv_heads], axis=1)
        positions = np.arange(len(rows))
        if frequencies is not None:
            if isinstance(shifts, int):
                angles = angles_of(positions, frequencies)
            else:
                angles = angles_of(0 * positions, frequencies, shifts[tokens])
            q, k = (rotate(x, angles, rotary_scale, 0) for x in (q, k))
        y = attend(q, k, v, _bias(positions, distance_bias, causal, window), scale)
        results.append(y[0].swapaxes(0, 1).reshape(len(rows), num_heads * size))
    return np.concatenate(results)


def _bias(positions: Array, distance_bias: Array | None, causal: int, window: int) -> Array:
    distances = positions - positions[:, None]
    shown = np.abs(distances) < (window or len(positions))
    if causal:
        shown &= distances <= 0
    if distance_bias is None:
        return np.where(shown, 0.0, -np.inf)
    reach = distance_bias.shape[1] // 2
    return np.where(shown, distance_bias[:, reach + distances.clip(-reach, reach)], -np.inf)


def _head_counts(site: Site) -> tuple[int, int]:
    """Those of the queries, and of the keys."""
    return site.attributes["num_heads"], site.attributes["kv_heads"] or site.attributes["num_heads"]


@encoder_attention.shape_rule
def _encoder_attention_shapes(site: Site) -> list[Dims]:
    tokens, width = site.dims("qkv")
    q_heads, kv_heads = _head_counts(site)
    return [[tokens, derive(lambda width: width // (q_heads + 2 * kv_heads) * q_heads, width)]]


@encoder_attention.body
def _encoder_attention_body(g: Builder, site: Site) -> list[ir.Value]:
    rows = EmittedRows(g, site, site.inputs["qkv"])
    q_heads, kv_heads = _head_counts(site)
    by_head = g("Reshape", rows.by_sequence(site.inputs["qkv"]), [0, 0, q_heads + 2 * kv_heads, -1])
    heads = g("Transpose", by_head, perm=[0, 2, 1, 3])
    q, k, v = g.several(3, "Split", heads, [q_heads, kv_heads, kv_heads], axis=1)
    positions = g.range(g.size(k, 2))
    if frequencies := site.inputs.get("frequencies"):
        for_each_sequence = g("Expand", positions, g("Shape", by_head, end=2))
        if shifts := emit_shifts(g, site, g.size(site.inputs["qkv"], 0)):
            shifts = rows.by_sequence(shifts)
            lacks_places = g("Equal", g.size(site.inputs["places"], 0), 0)
            for_each_sequence = g("Where", lacks_places, for_each_sequence, 0)
        q, k = (emit_rotary(g, site, x, for_each_sequence, frequencies, shifts) for x in (q, k))
    y = emit_attention(g, q, k, v, _emit_bias(g, site, positions, rows.lengths), site.attributes["scale"])
    return [rows.as_given(g("Reshape", g("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1]))]


def _emit_bias(g: Builder, site: Site, positions: ir.Value, lengths: ir.Value) -> ir.Value:
    distances = g("Sub", positions, g("Unsqueeze", positions, [1]))
    shown = g("Less", positions, g("Unsqueeze", lengths, [1, 2, 3]))
    if site.attributes["causal"]:
        shown = g("And", shown, g("LessOrEqual", distances, 0))
    if window := site.attributes["window"]:
        shown = g("And", shown, g("Less", g("Abs", distances), window))
    table = site.inputs.get("distance_bias")
    if table is None:
        return g("Where", shown, 0.0, -np.inf)
    reach = g("Div", g.size(table, 1), 2)
    columns = g("Add", g("Min", g("Max", distances, g("Neg", reach)), reach), reach)
    return g("Where", shown, g("Gather", table, columns, axis=1), -np.inf)
