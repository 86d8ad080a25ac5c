"""GroupQueryAttention and the layer norms. ONNX's own cases cover its Attention."""

import os
import subprocess
import sys

import numpy as np
import pytest
from cases import maybe, pick, seeds
from hypothesis import given
from ml_dtypes import bfloat16
from nodes import StockNode, assert_close, kernels_of, normal, step_of

PRESENT = ("y", "present_key", "present_value")


def gqa(rng, lengths, tokens, room, packed=True, kv_heads=2, size=32, rotary=0, bias=None, **attributes):
    """`lengths` count each sequence's past and new tokens."""
    batch, total = len(lengths), max([tokens, *lengths])
    q, k, v = (normal(rng, batch, tokens, heads * size) for heads in (6, kv_heads, kv_heads))
    angles = rng.random((total, rotary), np.float32) * 6
    inputs = {
        **(
            {"q": np.concatenate([q, k, v], axis=2), "k": None, "v": None}
            if packed
            else {"q": q, "k": k, "v": v}
        ),
        **{name: normal(rng, batch, kv_heads, room, size) for name in ("past_key", "past_value")},
        "lengths": np.array(lengths, np.int32) - 1,
        "total": np.array(total, np.int32),
        "cos": np.cos(angles) if rotary else None,
        "sin": np.sin(angles) if rotary else None,
        "positions": None,
        "bias": bias,
    }
    return inputs, {"num_heads": 6, "kv_num_heads": kv_heads, "do_rotary": int(rotary > 0), **attributes}


def node(inputs, attributes):
    return StockNode("com.microsoft.GroupQueryAttention", inputs, outputs=PRESENT, **attributes)


@given(seed=seeds)
def test_gqa_agrees_with_the_cpu_provider(isa, seed):
    rng = np.random.default_rng(seed)
    tokens, lengths = pick(rng, (1, [200, 3, 131]), (1, [1]), (40, [40, 7]), (150, [150]), (5, [140]))
    total = max(lengths)
    bias = maybe(rng, normal(rng, pick(rng, 1, len(lengths)), pick(rng, 1, 6), tokens, total))
    case = node(
        *gqa(
            rng,
            lengths,
            tokens,
            room=pick(rng, total - tokens, total + 5),
            packed=pick(rng, True, False),
            kv_heads=pick(rng, 1, 2, 6),
            rotary=pick(rng, 0, 8, 16),
            bias=bias,
            rotary_interleaved=pick(rng, 0, 1),
            local_window_size=pick(rng, -1, 1, 20),
            softcap=None if bias is not None else maybe(rng, 1.5),
            scale=maybe(rng, 0.1),
        )
    )
    found = case.run(
        isa=isa, **{"kernel.op.GroupQueryAttention": pick(rng, *kernels_of("GroupQueryAttention"))}
    )
    for array, expected in zip(found, case.run_stock(), strict=True):
        assert array.shape == expected.shape
        # What lies past a sequence's length is undefined.
        for row, length in enumerate(lengths):
            assert_close(array[row][..., :length, :], expected[row][..., :length, :], 1e-5)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_gqa_in_half_precision(rng, isa, dtype):
    inputs, attributes = gqa(rng, [150, 20], 3, 160, rotary=16)
    narrow = {
        key: a.astype(dtype) if a is not None and a.dtype == np.float32 else a for key, a in inputs.items()
    }
    wide = {
        key: a.astype(np.float32) if a is not None and a.dtype == dtype else a for key, a in narrow.items()
    }
    for found, expected in zip(
        node(narrow, attributes).run(isa=isa), node(wide, attributes).run(), strict=True
    ):
        assert_close(found, expected, step_of(dtype))


def test_gqa_continues_a_batch_as_each_sequence_alone(rng, isa):
    inputs, attributes = gqa(rng, [140, 9], 4, 150, rotary=16)
    (together, *_) = node(inputs, attributes).run(isa=isa)
    for row, length in enumerate([140, 9]):
        alone = inputs | {
            key: inputs[key][row : row + 1] for key in ("q", "past_key", "past_value", "lengths")
        }
        assert_close(
            together[row],
            node(alone | {"total": np.array(length, np.int32)}, attributes).run_stock()[0][0],
            1e-5,
        )


def test_gqa_with_an_empty_batch(rng):
    assert [array.shape for array in node(*gqa(rng, [], 3, 8)).run()] == [
        (0, 3, 192),
        (0, 2, 8, 32),
        (0, 2, 8, 32),
    ]


def test_gqa_keeps_a_nan_query_in_its_row(rng, isa):
    inputs, attributes = gqa(rng, [20], 20, 0)
    inputs["q"][0, 7, 3] = np.nan
    poisoned = np.isnan(node(inputs, attributes).run(isa=isa)[0][0])
    assert poisoned[7, :32].all() and poisoned.sum() == 32


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": np.array([50], np.int32)}, r"seqlens_k\[0\] is 50, but must be from 1 to 9"),
        ({"lengths": np.array([-7], np.int32)}, r"seqlens_k\[0\] is -7"),
        ({"total": np.array(1, np.int32)}, "total_sequence_length is 1, but there are 2 new tokens"),
        (
            {"cos": np.ones((4, 8), np.float32), "sin": np.ones((4, 8), np.float32)},
            "position 9, but cos_cache has only 4",
        ),
    ],
)
def test_gqa_names_a_bad_index(rng, changes, message):
    inputs, attributes = gqa(rng, [10], 2, 16, rotary=8)
    with pytest.raises(Exception, match=f"GroupQueryAttention 'node': .*{message}"):
        node(inputs | changes, attributes).run()


@pytest.mark.memory
def test_long_context_needs_no_square_scratch():
    program = """
import numpy as np, test_stock_attention as t
def peak():
    return next(int(line.split()[1]) for line in open('/proc/self/status') if 'VmHWM' in line)
cases = [t.node(*t.gqa(np.random.default_rng(0), [n], n, 0, size=8)) for n in (1024, 2048, 4096)]
cases[0].run()
before = peak()
for case in cases:
    case.run()
print(peak() - before)
"""
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        check=True,
    )
    assert int(result.stdout) < 16_000  # kB; the scores of one head alone would take 65,000


@given(seed=seeds)
def test_layer_norms(isa, seed):
    rng = np.random.default_rng(seed)
    dtype, width, centered = (
        pick(rng, np.float32, np.float32, np.float16),
        pick(rng, 2, 17, 300),
        pick(rng, True, False),
    )
    x, weight = normal(rng, 2, 5, width, dtype=dtype) + dtype(3), normal(rng, width, dtype=dtype)
    beta = {"beta": maybe(rng, normal(rng, width, dtype=dtype))} if centered else {}
    name = "LayerNormalization" if centered else "SimplifiedLayerNormalization"
    total, inputs, outputs = x.astype(np.float64), {"x": x, "weight": weight} | beta, ("y",)
    if rng.random() < 0.6:
        skip, bias = (
            normal(rng, *pick(rng, (2, 5), (1, 5), (5,)), width, dtype=dtype),
            maybe(rng, normal(rng, width, dtype=dtype)),
        )
        total = total + skip + (0 if bias is None else bias)
        name, inputs, outputs = (
            f"com.microsoft.Skip{name}",
            {"x": x, "skip": skip} | inputs | {"bias": bias},
            ("y", "", "", "sum"),
        )
    case = StockNode(name, inputs, ("weight", "beta", "bias"), outputs, epsilon=0.01)
    shifted = total - total.mean(axis=-1, keepdims=True) * centered
    y = shifted / np.sqrt((shifted**2).mean(axis=-1, keepdims=True) + 0.01) * weight
    found = case.run(isa=isa, **{f"kernel.op.{case.op_type}": pick(rng, "basic", "reference")})
    for array, expected in zip(
        found, [y if beta.get("beta") is None else y + beta["beta"], total], strict=False
    ):
        assert_close(array, expected, step_of(dtype))
