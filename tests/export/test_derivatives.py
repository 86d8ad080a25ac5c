"""Each derivative against finite differences of its op's float64 reference, and the uses that are refused."""

import numpy as np
import onnx_ir as ir
import pytest
from nodes import assert_close, normal
from onnx.reference import ReferenceEvaluator

from catlass_ep import InputError
from catlass_ep.custom_ops import OPS
from catlass_ep.export._quantize.calibrated.nodes import LoadedNode
from catlass_ep.export._quantize.calibrated.stock_derivatives import STOCK_DERIVATIVES

SEQUENCES = 2
T = 37  # tokens; more than linear attention solves at once
STEP = 1e-6

_random = np.random.default_rng(0)


class Activation:
    """An input that differs between sequences."""

    def __init__(self, *shape, array=None):
        self.array = normal(_random, SEQUENCES, *shape) if array is None else array


class Cache(Activation):
    """A pool of one page. Calibration holds it as [tokens, heads, size]."""


def constant(*shape):
    return normal(_random, *shape) / 2


def case(op_type, attributes=None, **inputs):
    return op_type, attributes or {}, inputs


def zeros(*shape):
    return np.zeros(shape, np.float32)


LENGTH = np.array([T])
PLACEMENT = {"block_table": np.zeros((1, 1), np.int32), "q_lens": LENGTH, "kv_lens": LENGTH}
FREQUENCIES = np.array([0.9, 0.1], np.float32)
ATTENTION = {"num_heads": 4, "window": 9, "softcap": 2.0, "scale": 0.7, "rotary_scale": 1.2}
GROWTH = {"num_heads": 4, "scale_growth": 0.3, "growth_period": 5, "rotary_interleaved": 1}
POOLS = {"past_key": zeros(1, 2, T, 6), "past_value": zeros(1, 2, T, 6), **PLACEMENT}
RECURRENCE = {
    "past": zeros(1, 4, 3, 5),
    "decay_factors": -np.abs(constant(4)),
    "step_bias": constant(4),
    "q_lens": LENGTH,
}
LINEAR = {"k": 8, "compute": "fp32"}
EXPERTS = {**LINEAR, "num_experts": 3}
CHOSEN = Activation(array=_random.integers(3, size=(SEQUENCES, T, 2)))
X = Activation(T, 8)

CASES = [
    *(
        case("QuantLinear", {**LINEAR, "activation": name}, x=X, weight=constant(5, 8), bias=constant(5))
        for name in ("none", "relu", "sigmoid", "silu", "gelu")
    ),
    case(
        "QuantLinear",
        {**LINEAR, "activation": "silu", "gated": 1},
        x=X,
        weight=constant(5, 8),
        weight_2=constant(5, 8),
        residual=Activation(T, 5),
    ),
    case(
        "ExpertLinear",
        {**EXPERTS, "activation": "silu", "alpha": 1.7, "beta": 1.0, "limit": 1.5},
        x=X,
        experts=CHOSEN,
        weight=constant(15, 8),
        weight_2=constant(15, 8),
        bias=constant(3, 10),
    ),
    case(
        "ExpertLinear",
        EXPERTS,
        x=Activation(T, 2, 8),
        experts=CHOSEN,
        weight=constant(15, 8),
        mix=Activation(T, 2),
        residual=Activation(T, 5),
    ),
    *(
        case("RouteTokens", {"top_k": 3, "scoring": scoring, "normalize": flag, "scale": 1.5}, logits=X)
        for scoring in ("softmax", "sigmoid")
        for flag in (0, 1)
    ),
    case("RmsNorm", x=X, weight=constant(8)),
    case("HeadNorm", {"start": 1}, x=X, weight=constant(2, 3)),
    *(
        case("GatedNorm", {"gate_first": f}, x=X, gate=Activation(T, 11), weight=constant(2, 4))
        for f in (0, 1)
    ),
    case("GatedActivation", gate=X, up=Activation(T, 8)),
    case("Matmul", a=Activation(3, T, 4), b=constant(3, 4, 5)),
    *(
        case("CausalConv", attributes, x=X, weight=constant(3, 2), past=zeros(1, 2, 2), q_lens=LENGTH, **bias)
        for attributes, bias in [({"gated": 1}, {}), ({"activation": "silu"}, {"bias": constant(2)})]
    ),
    case("LinearAttention", {"key_heads": 2}, qkv=Activation(T, 32), gates=X, **RECURRENCE),
    case(
        "LinearAttention",
        {"key_heads": 2, "rule": "mamba2"},
        qkv=Activation(T, 32),
        gates=Activation(T, 4),
        skip=constant(4),
        **RECURRENCE,
    ),
    case("PagedAttention", {"num_heads": 4}, qkv=Activation(T, 48), sinks=constant(4), **POOLS),
    case("PagedAttention", ATTENTION, qkv=Activation(T, 48), frequencies=FREQUENCIES, **POOLS),
    case(
        "SharedAttention",
        GROWTH,
        q=Activation(T, 24),
        key=Cache(T, 2, 6),
        value=Cache(T, 2, 6),
        frequencies=FREQUENCIES,
        **PLACEMENT,
    ),
    case(
        "LatentAppend",
        {"num_heads": 2},
        q=Activation(T, 14),
        kv=Activation(T, 9),
        kv_cache=zeros(1, T, 1, 5),
        rope_cache=zeros(1, T, 1, 4),
        frequencies=FREQUENCIES,
        **PLACEMENT,
    ),
    case(
        "Mla",
        {"mask": "causal_bottom_right"},
        q=Activation(T, 2, 5),
        q_rope=Activation(T, 2, 4),
        kv_cache=Cache(T, 1, 5),
        rope_cache=Cache(T, 1, 4),
        **PLACEMENT,
    ),
    case("AttentionPost", x=Activation(1, T, 2, 5), w_uv=constant(2, 5, 3), w_o=constant(6, 7)),
    case("Add", a=X, b=Activation(T, 8)),
    case("Add", a=X, b=constant(8)),
    # Around zero, the rounding to fp32 does not hide the step.
    case("Cast", {"to": 1}, x=Activation(array=zeros(SEQUENCES, T, 8))),
    case("Gather", x=X, indices=np.arange(T)),
    case("LayerNormalization", {"epsilon": 1e-3}, x=X, scale=constant(8), bias=constant(8)),
    case("Mul", a=X, b=Activation(T, 1)),
    case("Mul", a=X, b=constant(1)),
    *(case("Split", {"axis": axis, "num_outputs": 2}, x=X) for axis in (1, -1)),
    case("Squeeze", x=Activation(1, T, 8), axes=np.array([0])),
    case("Tanh", x=X),
    case("Transpose", {"perm": [2, 0, 1]}, x=Activation(3, T, 4)),
    case("Unsqueeze", x=X, axes=np.array([0, -1])),
]


def as_pool(op_type, cache):
    return cache.swapaxes(0, 1)[None] if op_type == "SharedAttention" else cache[None]


def load(op_type, attributes, inputs):
    """The node as calibration runs it, and its activations."""
    values = {}
    activations = {}
    for name, x in inputs.items():
        if isinstance(x, Activation):
            one = as_pool(op_type, x.array[0]) if isinstance(x, Cache) else x.array[0]
            values[name] = ir.val(name, ir.DataType.from_numpy(one.dtype), one.shape)
            activations[values[name]] = x.array
        else:
            values[name] = ir.val(name, ir.DataType.from_numpy(x.dtype), x.shape, const_value=ir.tensor(x))
    if op_type in OPS:
        node = OPS[op_type].node("n", **values, **attributes)
    else:
        outputs = [ir.val(f"y{index}") for index in range(attributes.get("num_outputs", 1))]
        node = ir.node(op_type, list(values.values()), attributes, outputs=outputs, name="n")
    return LoadedNode(node, activations, {}), activations


def reference(node, attributes, inputs, sequence, nudges):
    """The outputs for one sequence, in float64. ``nudges`` are added to the inputs of their names."""
    arrays = {}
    for name, x in inputs.items():
        array = x.array[sequence] if isinstance(x, Activation) else x
        if array.dtype == np.float32 and name != "frequencies":
            array = array.astype(np.float64) + (nudges[name][sequence] if name in nudges else 0)
        arrays[name] = as_pool(node.op_type, array) if isinstance(x, Cache) else array
    if node.op_type == "LayerNormalization":
        # ONNX's reference computes this op in fp32.
        x, scale, bias = arrays.values()
        deviation = np.sqrt(x.var(axis=-1, keepdims=True) + attributes["epsilon"])
        return [(x - x.mean(axis=-1, keepdims=True)) / deviation * scale + bias]
    if node.op_type not in OPS:
        return ReferenceEvaluator(ir.to_proto(node)).run(None, arrays)
    outputs = OPS[node.op_type](**arrays, **attributes)
    if node.op_type == "PagedAttention":
        return [outputs[0], *(pool[0].swapaxes(0, 1) for pool in outputs[1:])]
    if node.op_type == "LatentAppend":
        return [*outputs[:2], *(pool[0] for pool in outputs[2:])]
    return outputs if isinstance(outputs, tuple) else [outputs]


def test_every_derivative_has_a_case():
    ours = {name for name, op in OPS.items() if op._derivative}
    assert {op_type for op_type, _, _ in CASES} == ours | set(STOCK_DERIVATIVES)


@pytest.mark.parametrize(("op_type", "attributes", "inputs"), CASES, ids=[case[0] for case in CASES])
def test_outputs_and_gradients_follow_the_reference(op_type, attributes, inputs, rng):
    loaded, activations = load(op_type, attributes, inputs)
    values = dict(activations)
    backpropagate = loaded.run(values)
    outputs = [y for y in loaded.node.outputs if y in values and values[y].dtype != np.int64]

    def expected_outputs(nudges):
        runs = [reference(loaded.node, attributes, inputs, index, nudges) for index in range(SEQUENCES)]
        return {y: np.stack([run[y.index()] for run in runs]) for y in outputs}

    for y, expected in expected_outputs({}).items():
        assert values[y].dtype == np.float32
        assert_close(values[y], expected, 1e-5)

    arriving = {y: normal(rng, *values[y].shape) for y in outputs}
    gradients = dict(arriving)
    backpropagate(gradients)
    assert set(gradients) == {x for x, array in activations.items() if array.dtype == np.float32}
    for x, gradient in gradients.items():
        assert gradient.dtype == np.float32
        for _ in range(3):
            direction = rng.standard_normal(gradient.shape)
            above, below = (expected_outputs({x.name: step * direction}) for step in (STEP, -STEP))
            slope = sum(np.vdot(arriving[y], above[y] - below[y]) for y in outputs) / (2 * STEP)
            assert abs(np.vdot(gradient, direction) - slope) < 1e-4 * np.linalg.norm(gradient)


@pytest.mark.parametrize(
    ("refused", "words"),
    [
        (case("Softmax", x=X), "Softmax 'n';"),
        (case("SwiGlu", x=X), "SwiGlu 'n';"),
        (case("Gather", x=X, indices=np.arange(T)[::-1].copy()), "Gather 'n' with indices other than"),
        (case("Gather", {"axis": -1}, x=Activation(T, T), indices=np.arange(T)), "indices other than"),
        (case("Cast", {"to": 7}, x=X), "Cast 'n' with the type INT64"),
        (case("Transpose", x=X), "Transpose 'n' with these inputs and attributes .*perm"),
        (case("LayerNormalization", {"epsilon": 0.1, "axis": 0}, x=X, s=constant(8), b=constant(8)), "axis"),
        (case("Mul", a=X, b=Activation(T, 8)), "Mul 'n' with the activation 'b'"),
        (case("Add", a=X, b=Activation(T, 1)), "Add 'n' with the activation 'b'"),
        (case("RmsNorm", x=X, weight=constant(8), residual=X), "RmsNorm 'n' with a residual"),
        (case("GatedActivation", {"activation": "tanh"}, gate=X, up=X), "with the activation tanh"),
        (
            case("PagedAttention", {"num_heads": 4}, qkv=Activation(T, 48), positions=np.arange(T), **POOLS),
            "PagedAttention 'n' with positions",
        ),
        (case("Mla", q=X, q_rope=X, kv_cache=X, rope_cache=X, **PLACEMENT), "Mla 'n' with the mask none"),
        (case("Matmul", {"trans_b": 1}, a=X, b=constant(8, 8)), "Matmul 'n' with trans_b"),
        (case("Matmul", a=X, b=Activation(8, 8)), "Matmul 'n' with the activation 'b'"),
    ],
)
def test_a_use_without_a_derivative_is_refused(refused, words):
    with pytest.raises(InputError, match=f"calibration has no derivative for .*{words}.*method rtn"):
        loaded, values = load(*refused)
        backpropagate = loaded.run(values)
        output = loaded.node.outputs[0]
        backpropagate({output: np.ones_like(values[output])})
