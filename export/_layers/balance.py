"""Evens out pairs of weights that are too large and too small by the same factor.

Multiplying k_proj by a power of two and dividing q_proj by it leaves a model's function exactly as it is.
But the KV cache and the scales of quantized weights are fp16, which holds only a narrow range. So where a
pair is far apart, the factor is taken out again. An ordinary model is left as it is.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import OPS
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._graph.weights import (
    floats_of,
    is_quantizable,
    is_tied,
    scale,
    scale_columns,
    scale_rows,
    weights_of,
)

# Both are exponents of two. Within the first ratio, both sides of a pair fit fp16 with room to spare.
_WIDEST_RATIO = 12
_USUAL_GAIN_OVER_WEIGHT = 4
_NORMS = ("RmsNorm", "LayerNormalization")


def balance(graph: ir.Graph) -> None:
    linears = [node for node in graph if _is_float_linear(node)]
    for node in linears:
        source = _source(node)
        if source.op_type == "PagedAttention":
            _balance_attention(source, node)
        elif _is_float_linear(source) and source.attributes.get_int("gated"):
            rows = _Rows(source)
            factors = _factors(rows.sizes(1), _column_sizes(node))
            rows.scale(1, 1 / factors)
            scale_columns(node, factors)
    # These come last, since a column crosses the rows of several pairs.
    for node in linears:
        norm = _source(node)
        if norm.op_type in _NORMS and len(norm.outputs[0].uses()) == 1:
            constants = [value for value in norm.inputs[1:] if value]
            sizes = np.abs(floats_of(constants[0])) / 2**_USUAL_GAIN_OVER_WEIGHT
            factors = _factors(sizes.max(keepdims=True), _column_sizes(node).max(keepdims=True))
            for constant in constants:
                scale(constant, 1 / factors)
            scale_columns(node, factors)


def _is_float_linear(node: ir.Node) -> bool:
    weights = weights_of(node)
    return node.op_type == "QuantLinear" and all(is_quantizable(w) and not is_tied(w) for w in weights)


def _source(node: ir.Node) -> ir.Node:
    """The node that makes this one's first input, looking past the choice of positions that get logits."""
    source = node.inputs[0].producer() if node.inputs[0] else None
    assert source is not None
    return _source(source) if str(source.name).endswith(".wanted") else source


def _balance_attention(attention: ir.Node, output: ir.Node) -> None:
    head_norm = _source(attention) if _source(attention).op_type == "HeadNorm" else None
    projection = _source(head_norm or attention)
    if not _is_float_linear(projection):
        return
    rows = _Rows(projection)
    heads = attention.attributes["num_heads"].as_int()
    size = rows.counts[0] // heads
    gains = head_norm.inputs[1] if head_norm else None
    if gains and floats_of(gains).size == sum(rows.counts):
        # The values have a norm too, which leaves nothing to even out.
        return
    group = rows.counts[0] // rows.counts[1]

    columns = _column_sizes(output).reshape(-1, group, size).max(axis=1).ravel()
    factors = _factors(rows.sizes(2), columns)
    rows.scale(2, 1 / factors)
    scale_columns(output, factors.reshape(-1, 1, size).repeat(group, axis=1).ravel())

    # The rotary embedding mixes the channels of a head, so each KV head has one factor.
    sizes = np.split(np.abs(floats_of(gains)), [heads]) if gains else [rows.sizes(0), rows.sizes(1)]
    queries, keys = (x.reshape(heads // group, -1).max(axis=1) for x in sizes)
    factors = _factors(keys, queries)
    if gains:
        scale(gains, np.concatenate([factors.repeat(group), 1 / factors])[:, None])
    else:
        rows.scale(0, factors.repeat(group * size))
        rows.scale(1, 1 / factors.repeat(size))


class _Rows:
    """The output channels of each of a QuantLinear's weights."""

    def __init__(self, node: ir.Node) -> None:
        self._weights = weights_of(node)
        self._bias = OPS[node.op_type].site(node).inputs.get("bias")
        self.counts = [int(weight.shape.numpy()[0]) for weight in self._weights if weight.shape]
        norm = _source(node)
        self._gains = floats_of(norm.inputs[1]) if norm.op_type in _NORMS and norm.inputs[1] else 1

    def sizes(self, part: int) -> Array:
        """Roughly how large each channel gets."""
        return np.asarray(np.abs(floats_of(self._weights[part]) * self._gains).max(axis=1))

    def scale(self, part: int, factors: Array) -> None:
        scale_rows(self._weights[part], factors)
        if self._bias:
            parts = [
                factors if i == part else np.ones(count, np.float32) for i, count in enumerate(self.counts)
            ]
            scale(self._bias, np.concatenate(parts))


def _column_sizes(node: ir.Node) -> Array:
    sizes: Sequence[Array] = [np.abs(floats_of(weight)).max(axis=0) for weight in weights_of(node)]
    return np.asarray(np.max(sizes, axis=0))


def _factors(first: Array, second: Array) -> Array:
    """The powers of two to divide the first sizes by, and to multiply the second by."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.log2(first) - np.log2(second)
    is_far = np.isfinite(ratios) & (np.abs(ratios) > _WIDEST_RATIO)
    return np.asarray(np.exp2(np.where(is_far, np.rint(ratios / 2), 0)), np.float32)
