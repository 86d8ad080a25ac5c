"""Extreme, empty and wrong inputs to our own ops."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from nodes import OneNode, assert_close, normal, our_session, random_weight
from numpy.testing import assert_array_equal

from catlass_ep import InputError
from catlass_ep import custom_ops as ops


def linear(rng, **changes):
    return OneNode(
        ops.quant_linear, **({"x": normal(rng, 4, 64), "k": 64, **random_weight(rng, 20, 64, 4)} | changes)
    )


def attention(rng, batch=1, **changes):
    cache = {name: normal(rng, batch, 2, 8, 16) for name in ("past_key", "past_value")}
    inputs = {
        "qkv": normal(rng, batch, 3, 128),
        "attention_mask": np.ones((batch, 5), np.int64),
        "num_heads": 4,
    }
    return OneNode(ops.cached_attention, **(cache | inputs | changes))


def places(**changes):
    lengths = {"q_lens": [1, 2], "kv_lens": [6, 2]} | changes
    table = np.array(lengths.pop("block_table", [[2, 0], [1, -1]]), np.int32)
    return {"block_table": table, **{name: np.array(x, np.int64) for name, x in lengths.items()}}


def paged(rng, tokens=3, **changes):
    pools = {name: normal(rng, 3, 2, 4, 16) for name in ("past_key", "past_value")}
    return OneNode(
        ops.paged_attention, qkv=normal(rng, tokens, 128), num_heads=4, **pools, **places(**changes)
    )


def latent(rng, **changes):
    inputs = {
        "q": normal(rng, 3, 24),
        "kv": normal(rng, 3, 12),
        "frequencies": normal(rng, 2),
        "num_heads": 2,
    }
    pools = {"kv_cache": normal(rng, 3, 4, 1, 8), "rope_cache": normal(rng, 3, 4, 1, 4)}
    return OneNode(ops.latent_append, **(inputs | pools | places() | changes))


def experts(rng, **changes):
    inputs = {"x": normal(rng, 2, 64), "experts": np.array([[0, 3], [3, 1]]), "num_experts": 4, "k": 64}
    return OneNode(ops.expert_linear, **(inputs | random_weight(rng, 20, 64, 4) | changes))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("byte", [0, 255])
def test_largest_codes_do_not_saturate(isa, bits, byte):
    x = np.array([[127.0] * 64, [-127.0] * 64], np.float32)
    weight = np.full((17, 2, 4 * bits), byte, np.uint8)
    (y,) = OneNode(ops.quant_linear, x=x, weight=weight, scales=np.ones((17, 2), np.float16), k=64).run(
        isa=isa
    )
    level = (byte >> (8 - bits)) - (1 << (bits - 1))
    assert_array_equal(y, np.repeat([[64 * 127 * level], [-64 * 127 * level]], 17, axis=1))


@pytest.mark.parametrize("compute", ["int8", "fp32"])
@pytest.mark.parametrize("activation", ["none", "relu", "silu", "gelu"])
def test_nan_stays_in_its_row(rng, isa, compute, activation):
    x = normal(rng, 4, 64)
    x[2, 37] = np.nan
    (y,) = linear(rng, x=x, compute=compute, activation=activation).run(isa=isa)
    assert_array_equal(np.isnan(y), np.repeat([[False], [False], [True], [False]], 20, axis=1))


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_an_activation_has_the_same_bits_in_whole_vectors_and_in_ragged_ones(rng, isa, activation, has_bias):
    x = normal(rng, 7, 64) * 3
    by_column = random_weight(rng, 16, 64, 4) | ({"bias": normal(rng, 16)} if has_bias else {})

    def first_columns(count):
        inputs = {name: array[:count] for name, array in by_column.items()}
        return OneNode(ops.quant_linear, x=x, k=64, activation=activation, **inputs).run(isa=isa)[0]

    assert_array_equal(first_columns(16)[:, :15], first_columns(15))


def test_nan_is_not_lost_in_a_router_an_int8_cache_or_an_fp8_weight(rng, isa):
    logits, qkv, weight = normal(rng, 3, 8), normal(rng, 1, 3, 128), random_weight(rng, 20, 64, "mxfp8")
    logits[1, 5] = qkv[0, 1, 127] = weight["weight"][7, 1, 3] = np.nan
    for scoring in ("softmax", "sigmoid"):
        mix, chosen = OneNode(ops.route_tokens, logits=logits, top_k=2, scoring=scoring).run(isa=isa)
        assert np.isnan(mix).sum(axis=1).tolist() == [0, 2, 0] and 0 <= chosen.min() <= chosen.max() < 8
    caches = dict.fromkeys(["past_key", "past_value"], np.zeros((1, 2, 8, 17), np.int8))
    assert np.isnan(attention(rng, qkv=qkv, **caches).run(isa=isa)[0][0]).any(axis=1).tolist() == [0, 1, 1]
    assert np.isnan(linear(rng, **weight).run(isa=isa)[0]).sum(axis=0).tolist() == [0] * 7 + [4] + [0] * 12


def test_infinite_and_zero_activations(rng, isa):
    x = np.zeros((2, 64), np.float32)
    x[1, 3] = np.inf
    (y,) = linear(rng, x=x).run(isa=isa)
    assert (y[0] == 0).all() and np.isnan(y[1]).all()


@pytest.mark.parametrize(("column", "poisoned"), [(0, [0, 1, 0]), (127, [0, 1, 1])], ids=["query", "value"])
def test_nan_reaches_only_the_tokens_that_see_it(rng, isa, column, poisoned):
    qkv = normal(rng, 1, 3, 128)
    qkv[0, 1, column] = np.nan
    assert np.isnan(attention(rng, qkv=qkv).run(isa=isa)[0][0]).any(axis=1).tolist() == poisoned


def test_padding_and_unused_slots_may_hold_anything(rng, isa):
    cache = normal(rng, 1, 2, 8, 16)
    cache[:, :, 1] = cache[:, :, 5:] = np.nan
    case = attention(rng, past_key=cache, past_value=cache, attention_mask=np.array([[1, 0, 1, 1, 1]]))
    assert np.isfinite(case.reference()[0]).all()
    assert_close(case.run(isa=isa)[0], case.reference()[0], 1e-5)


def test_fp32_compute_removes_the_loss_from_outliers(rng):
    x = normal(rng, 4, 64)
    x[:, [5, 40]] *= 1000
    case = linear(rng, x=x)
    exact = case.reference(compute="fp32")[0]
    assert np.abs(case.run()[0] - exact).max() > 100 * np.abs(case.run(compute="fp32")[0] - exact).max()


def test_one_scale_for_a_row_beside_blocks_of_16(rng, isa):
    second = {f"{port}_2": array for port, array in random_weight(rng, 20, 64, 8, 16).items()}
    case = linear(rng, block_size=16, **random_weight(rng, 20, 64, 4, 16, per_channel=True), **second)
    assert_close(case.run(isa=isa)[0], case.reference()[0], 1e-5)


def test_empty_inputs(rng):
    assert linear(rng, x=normal(rng, 2, 0, 64)).run()[0].shape == (2, 0, 20)
    assert [array.shape for array in attention(rng, batch=0).run()] == [
        (0, 3, 64),
        (0, 2, 8, 16),
        (0, 2, 8, 16),
    ]
    no_tokens = attention(rng, qkv=normal(rng, 1, 0, 128))
    assert_array_equal(no_tokens.run()[1], no_tokens.feeds["past_key"])
    assert paged(rng, 0, block_table=np.zeros((0, 2)), q_lens=[], kv_lens=[]).run()[0].shape == (0, 64)
    assert experts(rng, x=normal(rng, 0, 64), experts=np.zeros((0, 2), np.int64)).run()[0].shape == (0, 2, 5)
    assert OneNode(ops.route_tokens, logits=normal(rng, 0, 8), top_k=2).run()[1].shape == (0, 2)
    bias = normal(rng, 5)
    no_depth = OneNode(ops.quant_linear, x=normal(rng, 30, 0), k=0, bias=bias, **random_weight(rng, 5, 0, 4))
    assert_array_equal(no_depth.run()[0], np.tile(bias, (30, 1)))


def test_bound_cache_is_updated_in_place(rng):
    case = attention(rng)
    expected = case.reference()
    session = our_session(case.model)
    binding = session.io_binding()
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in case.feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("node.y")
    for kind in ("key", "value"):
        binding.bind_ortvalue_output(f"node.present_{kind}", values[f"past_{kind}"])
    session.run_with_iobinding(binding)
    found = [binding.copy_outputs_to_cpu()[0], case.feeds["past_key"], case.feeds["past_value"]]
    for array, wanted in zip(found, expected, strict=True):
        assert_close(array, wanted, 1e-5)


BAD_NODES = {
    r"scales has 20 elements, but N=20, K=64.* need 40": lambda rng: linear(rng, scales=normal(rng, 20)),
    r"the weight has 640 elements, but N=20, K=96": lambda rng: linear(rng, k=96),
    r"shape \[4, 60\], but the weight needs a last axis of K=64": lambda rng: linear(
        rng, x=normal(rng, 4, 60)
    ),
    r"bias has shape \[3\], but needs \[20\]": lambda rng: linear(rng, bias=normal(rng, 3)),
    r"residual has shape \[4, 3\]": lambda rng: linear(rng, residual=normal(rng, 4, 3)),
    r"zero_points has 3 elements": lambda rng: linear(rng, zero_points=np.zeros(3, np.uint8)),
    r"needs scales": lambda rng: linear(rng, scales=None),
    r"gating needs two weights": lambda rng: linear(rng, gated=1),
    r"compute is 'int4'": lambda rng: linear(rng, compute="int4"),
    r"input scales is float64": lambda rng: linear(rng, scales=np.ones((20, 2))),
    r"id 60000 at position 1 .* 0 to 19": lambda rng: OneNode(
        ops.quant_embedding, ids=np.array([3, 60000]), k=64, **random_weight(rng, 20, 64, 8)
    ),
    r"id -1 at": lambda rng: OneNode(ops.quant_embedding, ids=np.array([-1]), k=8, weight=normal(rng, 3, 8)),
    r"needs one row of 8": lambda rng: OneNode(ops.rms_norm, x=normal(rng, 2, 8), weight=normal(rng, 7)),
    r"must agree": lambda rng: OneNode(ops.gated_activation, gate=normal(rng, 2), up=normal(rng, 3)),
    r"3 query heads and 2 key heads": lambda rng: attention(rng, num_heads=3),
    r"need a last axis of 128": lambda rng: attention(rng, qkv=normal(rng, 1, 3, 64)),
    r"17 past tokens, but the cache holds only 8": lambda rng: attention(
        rng, attention_mask=np.ones((1, 20), int)
    ),
    r"attention_mask holds 2 in column 1": lambda rng: attention(rng, attention_mask=np.array([[1, 2, 1]])),
    r"D \+ ceil\(D / 32\)": lambda rng: attention(
        rng, **dict.fromkeys(["past_key", "past_value"], np.zeros((1, 2, 8, 34), np.int8))
    ),
    r"frequencies has shape \[3, 4\]": lambda rng: attention(rng, frequencies=normal(rng, 3, 4)),
    r"block_table\[0, 1\] is 3, but the pool has 3": lambda rng: paged(rng, block_table=[[2, 3], [1, 0]]),
    r"block_table\[1, 1\] is -1": lambda rng: paged(rng, kv_lens=[6, 5]),
    r"kv_lens\[0\] is 9, .* covers 8": lambda rng: paged(rng, kv_lens=[9, 2]),
    r"kv_lens\[1\] is 1, but must count the 2": lambda rng: paged(rng, kv_lens=[6, 1]),
    r"q_lens\[1\] is 2, but 1 of the 2": lambda rng: paged(rng, 2),
    r"q_lens adds up to 3, but there are 4": lambda rng: paged(rng, 4),
    r"parents holds 1 for new token 1 of sequence 1, but needs -1": lambda rng: paged(
        rng, parents=[-1, -1, 1]
    ),
    r"parents holds -2 for new token 0 of sequence 0": lambda rng: paged(rng, parents=[-2, -1, 0]),
    r"parents has shape \[2\], but must be empty or \[3\]": lambda rng: paged(rng, parents=[-1, -1]),
    r"positions has shape \[1, 3\], but must be": lambda rng: paged(rng, positions=[[5, 0, 1]]),
    r"positions\[2\] is -1, but must not be negative": lambda rng: latent(
        rng, positions=np.array([5, 0, -1])
    ),
    r"positions and parents go with block_table": lambda rng: OneNode(
        ops.shared_attention,
        q=normal(rng, 1, 1, 16),
        **dict.fromkeys(["key", "value"], normal(rng, 1, 1, 1, 16)),
        attention_mask=np.array([[1]]),
        parents=np.array([-1]),
        num_heads=1,
    ),
    r"kv has shape \[3, 13\], but needs \[3, 12\]": lambda rng: latent(rng, kv=normal(rng, 3, 13)),
    r"with a positive Dn": lambda rng: latent(rng, num_heads=6),
    r"experts holds 4, but must be from 0 to 3": lambda rng: experts(rng, experts=np.array([[0], [4]])),
    r"20 rows, which 3 experts": lambda rng: experts(rng, num_experts=3),
    r"x has shape \[2, 64\], .* need \[2, 2, 64\]": lambda rng: experts(rng, mix=normal(rng, 2, 2)),
    r"takes no zero points": lambda rng: linear(
        rng, **random_weight(rng, 20, 64, "mxfp4"), zero_points=np.zeros((20, 1), np.uint8)
    ),
    r"top_k is 5, but must be from 1 to 4": lambda rng: OneNode(
        ops.route_tokens, logits=normal(rng, 8), top_k=5, groups=2
    ),
    r"fit in the rows": lambda rng: OneNode(ops.head_norm, x=normal(rng, 2, 8), weight=normal(rng, 3, 3)),
    r"turns 18 elements": lambda rng: attention(rng, frequencies=normal(rng, 9)),
}


@pytest.mark.parametrize("message", BAD_NODES)
def test_bad_node_is_named_with_what_was_found(rng, message, monkeypatch):
    # A body cannot be built for a wrong node, and the provider needs none.
    monkeypatch.setattr(
        "nodes.attach_bodies", lambda model: model.opset_imports.update({"": 23, ops.DOMAIN: 1})
    )
    case = BAD_NODES[message](rng)
    with pytest.raises(Exception, match=rf"{case.op.name} 'node': .*{message}"):
        case.run()


def test_mistyped_attribute_is_not_ignored(rng):
    case = linear(rng)
    case.model.graph.node[0].attribute.append(onnx.helper.make_attribute("activaton", "relu"))
    with pytest.raises(InputError, match="unknown attribute 'activaton'; did you mean 'activation'"):
        case.run()


def test_countless_empty_rows_take_no_time(rng):
    outputs = OneNode(ops.mx_quant, x=np.empty((1 << 40, 0), np.float32)).run()
    assert [array.shape[:2] for array in outputs] == [(1 << 40, 0)] * 3
    case = attention(
        rng,
        qkv=np.empty((1 << 40, 0, 128), np.float32),
        attention_mask=np.empty((1 << 40, 0), np.int64),
        **dict.fromkeys(["past_key", "past_value"], np.empty((1 << 40, 2, 0, 16), np.float32)),
    )
    with pytest.raises(Exception, match="1099511627776 sequences, and the limit is"):
        case.run()


def test_an_option_too_long_for_onnxruntime_is_an_input_error(rng):
    with pytest.raises(InputError, match=r"an option: .*longer than"):
        our_session(linear(rng).model, {"kernel.node." + "x" * 5000: "auto"})
