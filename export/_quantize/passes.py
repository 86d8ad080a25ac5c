"""The passes that replace a graph's float weights with codes and scales."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import Meter, track
from catlass_ep.custom_ops import DOMAIN, attention_post
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.custom_ops._formats.rotated import Rotated
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._graph.weights import (
    all_weights,
    array_of,
    change_lazily,
    floats_of,
    is_quantizable,
    is_tied,
)
from catlass_ep.export._output.store import ModelStore, add_initializer
from catlass_ep.export._quantize.schemes import Scheme, round_to_nearest

# Below this, fp16 has fewer than four bits.
_SMALLEST_SCALE = 2.0**-20


def quantize_weights(
    model: ir.Model,
    store: ModelStore,
    scheme: Scheme,
    prepared: Callable[[ir.Value], Weight] | None = None,
    kept: Collection[ir.Value] = (),
    meter: Meter | None = None,
) -> None:
    """Stores each weight as soon as it is quantized. Unless ``prepared``, it is rounded to nearest.

    The weights make up the present phase of a ``meter``.
    """
    weights = [w for w in all_weights(model.graph) if is_quantizable(w) and w not in kept]
    for old in meter.through(weights) if meter else track(weights, "Writing weights"):
        fitting = scheme.widened() if is_tied(old) else scheme
        new = prepared(old) if prepared else round_to_nearest(str(old.name), array_of(old), fitting.grid)
        _check_scales(old, new)
        _replace_weight(model.graph, store, old, new, fitting.compute)


def _check_scales(old: ir.Value, new: Weight) -> None:
    """A whole matrix whose scales lie at the lower end of fp16 would be rounded to noise, or to zeros."""
    is_tiny = new.is_integer(BLOCK_SIZE) and np.abs(new.steps(np.float32)).max(initial=0) < _SMALLEST_SCALE
    if is_tiny and (largest := np.abs(floats_of(old)).max(initial=0)):
        raise InputError(
            f"weight '{old.name}' reaches only {largest:.1e}, which is too small for fp16 scales; "
            "choose the quant fp8 or none"
        )


def _replace_weight(graph: ir.Graph, store: ModelStore, old: ir.Value, new: Weight, compute: str) -> None:
    """Swaps a float weight for codes and scales, in every node that multiplies by it or looks it up."""
    assert old.name is not None and new.scales is not None
    graph.initializers.pop(old.name)
    codes = add_initializer(graph, store.tensor(old.name, new.values))
    codes.meta.update(old.meta)
    scales = add_initializer(graph, store.tensor(f"{old.name.removesuffix('.weight')}.scales", new.scales))
    for node, index in list(old.uses()):
        node.resize_inputs(max(len(node.inputs), index + 2))
        node.replace_input_with(index, codes)
        node.replace_input_with(index + 1, scales)
        if compute != "int8" and node.op_type != "QuantEmbedding":
            node.attributes["compute"] = ir.AttrString("compute", compute)


def adopt_rounded_weights(floats: ir.Graph, quantized: ir.Graph, slack: float) -> str | None:
    """Gives the float graph the quantized one's weights, decoded. Describes the first that moved too far."""
    problems = []
    for old, new in zip(all_weights(floats), all_weights(quantized), strict=True):
        if old.dtype == new.dtype:
            continue
        node, index = next(iter(new.uses()))
        scales, matrix = node.inputs[index + 1], floats_of(old)
        assert scales is not None
        weight = Weight(array_of(new), array_of(scales))
        decode, steps = (
            partial(weight.decode, matrix.shape[1], BLOCK_SIZE, np.float32),
            weight.steps(np.float32),
        )
        if isinstance(grid := weight.format(BLOCK_SIZE), Rotated):
            steps = steps * grid.step * grid.sub_scales().max()
        one_step = np.linalg.norm(steps) * np.sqrt(matrix.size / max(steps.size, 1))
        if weight.values.dtype.kind not in "iu":
            # The steps of e4m3 grow with the element.
            one_step += np.linalg.norm(matrix) / 8
        moved, allowed = np.linalg.norm(decode() - matrix), one_step + slack * np.linalg.norm(matrix)
        if not moved <= allowed:
            problems.append(f"weight '{old.name}' moved by {moved:.3g}, but rounding explains {allowed:.3g}")
        change_lazily(old, lambda _, decode=decode: decode())  # type: ignore[misc]
    return problems[0] if problems else None


def quantize_projections(graph: ir.Graph, store: ModelStore) -> None:
    """Gives each AttentionPost int8 weights, with a scale for each column."""
    ports, grid = [port.name for port in attention_post.inputs], Integers(8)
    for node in [node for node in graph if (node.domain, node.op_type) == (DOMAIN, attention_post.name)]:
        inputs = attention_post.site(node).inputs
        node.resize_inputs(ports.index("w_o_scale") + 1)
        for port in ("w_uv", "w_o"):
            name, matrix = str(inputs[port].name), floats_of(inputs[port])
            scales = grid.row_scale(name, np.abs(matrix).max(axis=-2, keepdims=True))
            codes = grid.snap(matrix / np.where(scales == 0, np.inf, scales)).astype(np.int8)
            graph.initializers.pop(name)
            for suffix, array in [("", codes), ("_scale", scales)]:
                value = add_initializer(graph, store.tensor(name + suffix, array))
                node.replace_input_with(ports.index(port + suffix), value)
