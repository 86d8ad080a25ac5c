"""The stock nodes of today's decoders, against the CPU provider: experts, recurrent layers and the rotary."""

import numpy as np
import pytest
from cases import maybe, pick, seeds
from hypothesis import given
from nodes import ORT_VERSION, StockNode, assert_close, kernels_of, normal, step_of

from catlass_ep import explain

pytestmark = pytest.mark.skipif(ORT_VERSION < (1, 32), reason="an older onnxruntime lacks some of these ops")


def check(case, rng, isa, tolerance=1e-5, **options):
    rule = {f"kernel.op.{case.op_type}": pick(rng, *kernels_of(case.op_type))}
    for found, expected in zip(case.run(isa=isa, **rule, **options), case.run_stock(), strict=True):
        assert found.dtype == expected.dtype
        assert_close(found, expected, tolerance)


def qmoe_inputs(
    rng, tokens, bits=4, block_size=32, gated=True, zeros=False, dtype=np.float32, sizes=(5, 64, 96)
):
    count, hidden, width = sizes

    def projection(name, n, k):
        by_row = [k // block_size] if block_size else []
        zero_shape = [n, -(-by_row[0] * bits // 8)] if block_size else [n * bits // 8]
        return {
            f"{name}_weights": rng.integers(0, 256, (count, n, k * bits // 8), np.uint8),
            f"{name}_scales": (normal(rng, count, n, *by_row) / (4 << bits)).astype(dtype),
            f"{name}_bias": maybe(rng, normal(rng, count, n, dtype=dtype)),
        }, {f"{name}_zeros": rng.integers(0, 256, (count, *zero_shape), np.uint8) if zeros else None}

    (first, first_zeros), (second, second_zeros) = (
        projection("fc1", width << gated, hidden),
        projection("fc2", hidden, width),
    )
    logits = rng.permuted(np.tile(np.linspace(-2, 2, count), (np.prod(tokens), 1)), axis=1).astype(dtype)
    activations = {"x": normal(rng, *tokens, hidden, dtype=dtype), "logits": logits}
    return activations | first | second | dict.fromkeys("abc") | first_zeros | second_zeros | {"d": None}


def qmoe(inputs, op="QMoE", **attributes):
    settings = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    constants = [name for name in inputs if name.startswith("fc")]
    return StockNode(f"com.microsoft.{op}", inputs, constants, **(settings | attributes))


@given(seed=seeds)
def test_qmoe(isa, seed):
    rng = np.random.default_rng(seed)
    bits, block_size = pick(rng, (4, 32), (4, 16), (4, None), (8, None), (2, 32))
    activation = pick(rng, "swiglu", "swiglu", "silu", "gelu", "relu", "identity")
    tokens, dtype = pick(rng, (1,), (2, 3), (70,)), pick(rng, np.float32, np.float32, np.float16)
    inputs = qmoe_inputs(rng, tokens, bits, block_size, activation == "swiglu", pick(rng, True, False), dtype)
    case = qmoe(
        inputs | {"mix": maybe(rng, rng.random(inputs["logits"].shape).astype(dtype))},
        activation_type=activation,
        swiglu_fusion=int(activation == "swiglu"),
        expert_weight_bits=bits,
        block_size=block_size,
        normalize_routing_weights=pick(rng, 0, 1),
        **pick(rng, {}, {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}),
    )
    check(case, rng, isa, 2 * step_of(dtype))


@pytest.mark.parametrize(("bits", "level"), [(4, 4), (8, 0)])
def test_qmoe_with_int8_activations(rng, isa, bits, level):
    case = qmoe(qmoe_inputs(rng, (9,), bits), expert_weight_bits=bits, block_size=32, accuracy_level=level)
    assert explain(case.model)[0].compute == "int8"
    (found,), (exact,), (theirs,) = case.run(isa=isa), case.run(compute="fp32"), case.run_stock()
    assert (
        0
        < np.linalg.norm(found - exact)
        < 1.2 * np.linalg.norm(theirs - exact)
        < 0.03 * np.linalg.norm(exact)
    )


def test_qmoe_with_the_gates_in_front(rng):
    """The CPU provider runs only the interleaved form."""
    inputs = qmoe_inputs(rng, (4,), zeros=True) | {"fc1_bias": normal(rng, 5, 192)}
    order = np.r_[0:192:2, 1:192:2]
    stacked = inputs | {name: x[:, order] for name, x in inputs.items() if name.startswith("fc1")}
    assert_close(
        qmoe(stacked, block_size=32, swiglu_fusion=2).run()[0],
        qmoe(inputs, block_size=32).run_stock()[0],
        1e-5,
    )


@pytest.mark.parametrize("normalizes", [0, 1])
def test_moe(rng, isa, normalizes):
    inputs = {"x": normal(rng, 7, 40), "logits": normal(rng, 7, 4)}
    for name, n, k in [("fc1", 48, 40), ("fc2", 40, 24)]:
        inputs |= {name: normal(rng, 4, n, k) / 5, f"{name}_bias": normal(rng, 4, n)}
    check(qmoe(inputs, "MoE", normalize_routing_weights=normalizes), rng, isa)


def test_qmoe_names_a_wrong_shape(rng):
    inputs = qmoe_inputs(rng, (4,))
    with pytest.raises(Exception, match=r"QMoE 'node': router_probs has shape \[3, 5\], but needs \[4, 5\]"):
        qmoe(inputs | {"logits": inputs["logits"][:3]}, block_size=32).run()


@given(seed=seeds)
def test_causal_conv(isa, seed):
    rng = np.random.default_rng(seed)
    channels, taps, tokens = pick(rng, 5, 16, 50), pick(rng, 2, 4), pick(rng, 1, 2, 16, 41)
    inputs = {
        "x": normal(rng, 2, channels, tokens),
        "weight": normal(rng, channels, 1, taps),
        "bias": maybe(rng, normal(rng, channels)),
        "past": maybe(rng, normal(rng, 2, channels, taps - 1)),
    }
    activation = pick(rng, "none", "silu", "swish")
    case = StockNode(
        "com.microsoft.CausalConvWithState", inputs, ["weight"], ("y", "present"), activation=activation
    )
    check(case, rng, isa)


def unit(rng, *shape):
    x = normal(rng, *shape)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@given(seed=seeds)
def test_linear_attention(isa, seed):
    rng = np.random.default_rng(seed)
    tokens, q_heads, key_size, value_size = (
        pick(rng, 1, 5, 40),
        pick(rng, 2, 4),
        pick(rng, 8, 32),
        pick(rng, 16, 24),
    )
    rule = pick(rng, "linear", "gated", "delta", "gated_delta", "gated_delta")
    inputs = {
        "q": normal(rng, 2, tokens, q_heads * key_size),
        "k": unit(rng, 2, tokens, pick(rng, q_heads, 4), key_size).reshape(2, tokens, -1),
        "v": normal(rng, 2, tokens, 4 * value_size),
        "past": maybe(rng, normal(rng, 2, 4, key_size, value_size)),
        "decay": -rng.random((2, tokens, 4), np.float32) if "gated" in rule else None,
        "beta": rng.random((2, tokens, pick(rng, 1, 4)), np.float32) if "delta" in rule else None,
    }
    settings = {"q_num_heads": q_heads, "kv_num_heads": 4, "update_rule": rule, "scale": maybe(rng, 0.3)}
    check(StockNode("com.microsoft.LinearAttention", inputs, (), ("y", "present"), **settings), rng, isa)


@given(seed=seeds)
def test_gated_delta_net(isa, seed):
    rng = np.random.default_rng(seed)
    tokens, ends = pick(
        rng, ((2, 7), None), ((2, 1), None), ((14,), None), ((25,), np.array([0, 3, 25], np.int32))
    )
    q, k, v = unit(rng, *tokens, 2, 16), unit(rng, *tokens, 2, 16), normal(rng, *tokens, 4, 24)
    packed, raw = pick(rng, True, False), pick(rng, True, False)
    joint = np.concatenate([x.reshape(*tokens, -1) * (1 + raw) for x in (q, k, v)], axis=-1)
    inputs = {
        **({"q": joint, "k": None, "v": None} if packed else {"q": q, "k": k, "v": v}),
        "ends": ends,
        "decay": -rng.random((*tokens, 4), np.float32),
        "beta": rng.random((*tokens, 4), np.float32),
        "past": normal(rng, 2, 4, 24, 16),
        **({"a_log": normal(rng, 4), "dt_bias": normal(rng, 4)} if raw else {}),
    }
    settings = {"gate_activation": "softplus", "beta_activation": "sigmoid", "qk_l2_norm": 1} if raw else {}
    check(StockNode("com.microsoft.GatedDeltaNet", inputs, (), ("y", "present"), **settings), rng, isa)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_gates_and_the_gated_norm(rng, isa, dtype):
    a, b = normal(rng, 2, 2, 9, 6, dtype=dtype) * 4
    inputs = {"a": a, "dt_bias": normal(rng, 6), "factors": -rng.random(6, np.float32), "b": b}
    check(
        StockNode("com.microsoft.LinearAttentionGate", inputs, (), ("decay", "beta")),
        rng,
        isa,
        step_of(dtype),
    )
    x, gate = normal(rng, 2, 3, 5, 72, dtype=dtype)
    inputs = {"x": x, "scale": normal(rng, 24, dtype=dtype), "gate": gate}
    for activation in ("silu", "sigmoid"):
        check(
            StockNode("com.microsoft.GatedRMSNorm", inputs, activation=activation), rng, isa, step_of(dtype)
        )


@given(seed=seeds)
def test_rotary_embeddings(isa, seed):
    rng = np.random.default_rng(seed)
    dtype, turned, tokens = pick(rng, np.float32, np.float16), pick(rng, 16, 32), pick(rng, 1, 7)
    x = normal(rng, *pick(rng, (2, 3, tokens, 32), (2, tokens, 96)), dtype=dtype)
    tables = {name: normal(rng, 50, turned // 2, dtype=dtype) for name in ("cos", "sin")}
    positions = rng.integers(50, size=(3, 2, tokens))
    settings = {"interleaved": pick(rng, 0, 1), "num_heads": 3, "rotary_embedding_dim": turned}
    sections = {"mrope_section": [turned // 2 - 4, 2, 2], "mrope_layout": pick(rng, 0, 1)}
    for case in [
        StockNode("RotaryEmbedding", {"x": x, **tables, "p": positions[0]}, **settings),
        StockNode(
            "RotaryEmbedding", {"x": x} | {n: table[positions[0]] for n, table in tables.items()}, **settings
        ),
        StockNode(
            "com.microsoft.RotaryEmbedding",
            {"x": x, "p": pick(rng, positions[0], np.array([9])), **tables},
            **settings,
        ),
        StockNode(
            "com.microsoft.MRotaryEmbedding", {"x": x, "p": positions, **tables}, **settings, **sections
        ),
    ]:
        check(case, rng, isa, 2 * step_of(dtype))


def test_a_position_outside_the_rotary_table_is_named(rng):
    inputs = {
        "x": normal(rng, 1, 2, 1, 8),
        "cos": normal(rng, 5, 4),
        "sin": normal(rng, 5, 4),
        "p": np.array([[5]]),
    }
    with pytest.raises(Exception, match="position 5, but cos_cache has only 5 rows"):
        StockNode("RotaryEmbedding", inputs).run()
