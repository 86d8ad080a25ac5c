"""The weights of a graph's QuantLinear, ExpertLinear and QuantEmbedding nodes."""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import onnx_ir as ir

from catlass_ep._errors import InputError
from catlass_ep._progress import track
from catlass_ep.custom_ops import DOMAIN, OPS
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._linear import PART_SUFFIXES
from catlass_ep.custom_ops._weights import Weight
from catlass_ep.export._grids import BLOCK_SIZE
from catlass_ep.export._quantize import Scheme, round_to_nearest
from catlass_ep.export._store import ModelStore, add_initializer

_PORTS = [f"weight{suffix}" for suffix in PART_SUFFIXES]
# Below this, fp16 has fewer than four bits.
_SMALLEST_SCALE = 2.0**-20


def weights_of(node: ir.Node) -> list[ir.Value]:
    if node.domain != DOMAIN or node.op_type not in ("QuantLinear", "ExpertLinear", "QuantEmbedding"):
        return []
    inputs = OPS[node.op_type].site(node).inputs
    return [inputs[port] for port in _PORTS if port in inputs]


def all_weights(graph: ir.Graph) -> list[ir.Value]:
    """The constant ones, in the order of first use."""
    weights = (weight for node in graph for weight in weights_of(node))
    return list(dict.fromkeys(weight for weight in weights if weight.is_initializer()))


def is_quantizable(weight: ir.Value) -> bool:
    """A router stays as it is: it is small, and a token's experts hang on its last bits."""
    consumers = (later.node for use in weight.uses() for later in use.node.outputs[0].uses())
    is_float = weight.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return is_float and all(node.op_type != "RouteTokens" for node in consumers)


def array_of(constant: ir.Value) -> Array:
    assert constant.const_value is not None
    return constant.const_value.numpy()


def floats_of(constant: ir.Value) -> Array:
    return array_of(constant).astype(np.float32)


def is_tied(weight: ir.Value) -> bool:
    """Whether an embedding and an output layer share it."""
    return len({use.node.op_type for use in weight.uses()}) > 1


def quantize_weights(
    model: ir.Model,
    store: ModelStore,
    scheme: Scheme,
    prepared: Callable[[ir.Value], Weight | None] | None = None,
    kept: Collection[ir.Value] = (),
) -> None:
    """Stores each weight as soon as it is quantized. One that is not ``prepared`` is rounded to nearest."""
    for old in track(
        [w for w in all_weights(model.graph) if is_quantizable(w) and w not in kept], "Writing weights"
    ):
        new = prepared(old) if prepared else None
        own = scheme.widened() if is_tied(old) else scheme
        if new is None:
            new = round_to_nearest(str(old.name), array_of(old), own.grid)
        _check_scales(old, new)
        _replace_weight(model.graph, store, old, new, own.compute)


def _check_scales(old: ir.Value, new: Weight) -> None:
    """A whole matrix whose scales lie at the lower end of fp16 would be rounded to noise, or to zeros."""
    is_tiny = new.values.dtype == np.uint8 and np.abs(new.steps(np.float32)).max(initial=0) < _SMALLEST_SCALE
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
        one_step = np.linalg.norm(steps) * np.sqrt(matrix.size / max(steps.size, 1))
        if weight.values.dtype != np.uint8:
            # The steps of e4m3 grow with the element.
            one_step += np.linalg.norm(matrix) / 8
        moved, allowed = np.linalg.norm(decode() - matrix), one_step + slack * np.linalg.norm(matrix)
        if not moved <= allowed:
            problems.append(f"weight '{old.name}' moved by {moved:.3g}, but rounding explains {allowed:.3g}")
        change_lazily(old, lambda _, decode=decode: decode())  # type: ignore[misc]
    return problems[0] if problems else None


def change_lazily(constant: ir.Value, change: Callable[[Array], Array]) -> None:
    """Makes a constant an fp32 function of its old value, computed whenever it is read."""
    old = constant.const_value
    assert old is not None
    constant.type = ir.TensorType(ir.DataType.FLOAT)
    constant.const_value = ir.LazyTensor(
        lambda: ir.Tensor(change(old.numpy().astype(np.float32))),
        ir.DataType.FLOAT,
        ir.Shape(old.shape.numpy()),
        name=old.name,
    )
