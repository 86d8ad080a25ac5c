"""onnxruntime's attention ops, and the layer norms. ONNX's own cases cover its Attention."""

import os
import subprocess
import sys

import numpy as np
import pytest
from cases import maybe, pick, seeds
from hypothesis import given
from ml_dtypes import bfloat16
from nodes import ORT_VERSION, StockNode, assert_close, kernels_of, normal, step_of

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


@pytest.mark.skipif(ORT_VERSION < (1, 30), reason="an older onnxruntime refuses a node without new keys")
@pytest.mark.parametrize("rotary", [0, 16])
def test_gqa_without_new_keys_reads_another_layers_cache(rng, rotary):
    inputs, attributes = gqa(rng, [9], 3, room=9, packed=False, rotary=rotary)
    case = node(inputs | {name: inputs[name][:, :0] for name in "kv"}, attributes)
    for array, expected in zip(case.run(), case.run_stock(), strict=True):
        assert_close(array, expected, 1e-5)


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


needs_new_ort = pytest.mark.skipif(ORT_VERSION < (1, 32), reason="an older onnxruntime lacks some of this")


def assert_agrees(case, lengths, isa, tolerance=1e-5):
    for array, expected in zip(case.run(isa=isa), case.run_stock(), strict=True):
        for row, length in enumerate(lengths):
            assert_close(array[row][..., :length, :], expected[row][..., :length, :], tolerance)


@needs_new_ort
@given(seed=seeds)
def test_gqa_with_sinks_and_positions(isa, seed):
    rng = np.random.default_rng(seed)
    tokens, lengths = pick(rng, (1, [200, 3]), (40, [40, 7]), (5, [140]))
    inputs, attributes = gqa(rng, lengths, tokens, 200, rotary=16, smooth_softmax=pick(rng, 0, 1))
    positions = (
        np.zeros((len(lengths), tokens), int)
        if tokens == 40
        else rng.integers(140, size=(len(lengths), tokens))
    )
    inputs |= {"positions": maybe(rng, positions), "sinks": maybe(rng, normal(rng, 6))}
    assert_agrees(node(inputs, attributes), lengths, isa)


@needs_new_ort
@pytest.mark.parametrize("packed", [False, True])
def test_gqa_with_norms_is_gqa_of_normed_heads(rng, isa, packed):
    """The CPU provider refuses the norms."""
    inputs, attributes = gqa(rng, [30], 4, 40, packed=False, rotary=16)
    gains = {"q": normal(rng, 32), "k": normal(rng, 32)}
    heads = {name: inputs[name].reshape(1, 4, -1, 32) for name in gains}
    normed = {
        n: (x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * gains[n]).reshape(1, 4, -1)
        for n, x in heads.items()
    }
    expected = node(inputs | normed, attributes).run_stock()[0]
    if packed:
        inputs |= {"q": np.concatenate([inputs[name] for name in "qkv"], axis=2), "k": None, "v": None}
    inputs |= dict.fromkeys("abc") | {f"{name}_gains": x for name, x in gains.items()}
    assert_close(node(inputs, attributes | {"qk_norm_epsilon": 0.1}).run(isa=isa)[0], expected, 1e-5)


@needs_new_ort
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("form", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize(("tokens", "length"), [(1, 150), (5, 40), (20, 20)])
def test_gqa_with_a_quantized_cache(rng, isa, bits, form, tokens, length):
    inputs, attributes = gqa(
        rng, [length], tokens, 160, k_quant_type=form, v_quant_type=form, kv_cache_bit_width=bits
    )
    codes = rng.integers(0, 256, (2, 1, 2, 160, 4 * bits), np.uint8).view(np.int8 if bits == 8 else np.uint8)
    # Powers of two, so that both sides round to the same codes.
    scales = np.exp2(rng.integers(2, 4, (2, 1) if form == "PER_TENSOR" else (2, 1, 2, 1, 32)) - bits).astype(
        np.float32
    )
    inputs |= {
        "past_key": codes[0],
        "past_value": codes[1],
        "sinks": None,
        "k_scale": scales[0],
        "v_scale": scales[1],
    }
    assert_agrees(node(inputs, attributes), [length], isa)


@needs_new_ort
@given(seed=seeds)
def test_gqa_with_a_cache_that_evicts(isa, seed):
    rng = np.random.default_rng(seed)
    tokens, lengths = pick(
        rng, (1, [200, 3, 21, 20]), (1, [33]), (40, [40]), (5, [140]), (5, [22]), (60, [90])
    )
    slots, step = pick(rng, (20, 1), (32, 13))
    held = [n if n <= slots else n - step * -(-(n - slots) // step) for n in lengths]
    case = node(*gqa(rng, lengths, tokens, slots, rotary=16, local_window_size=20, sliding_window_cache=1))
    for index, (array, expected) in enumerate(zip(case.run(isa=isa), case.run_stock(), strict=True)):
        for row, count in enumerate(held if index else lengths):
            assert_close(array[row][..., :count, :], expected[row][..., :count, :], 1e-5)


@given(seed=seeds)
def test_multi_head_attention(isa, seed):
    rng = np.random.default_rng(seed)
    tokens, past = pick(rng, (1, 140), (9, 0), (9, 30), (150, 0))
    keys = tokens + past
    padding = np.arange(keys) < np.array([[keys], [keys // 2]])
    inputs = {
        **{name: normal(rng, 2, tokens, 3 * size) for name, size in [("q", 16), ("k", 16), ("v", 16)]},
        "bias": maybe(rng, normal(rng, 3 * 48)),
        "padding": pick(
            rng,
            None,
            padding.astype(np.int32),
            padding.sum(1, np.int32),
            padding[:, None].repeat(tokens, 1).astype(np.int32),
        ),
        "scores": maybe(rng, normal(rng, pick(rng, 1, 2), pick(rng, 1, 3), tokens, keys)),
        **(
            {"past_key": normal(rng, 2, 3, past, 16), "past_value": normal(rng, 2, 3, past, 16)}
            if past
            else {}
        ),
    }
    settings = {"num_heads": 3, "unidirectional": pick(rng, 0, 1), "scale": maybe(rng, 0.1)}
    case = StockNode("com.microsoft.MultiHeadAttention", inputs, (), PRESENT if past else ["y"], **settings)
    assert_agrees(case, [keys] * 2, isa)


@needs_new_ort
@pytest.mark.parametrize(("left", "right", "causal"), [(3, -1, 1), (0, 2, 0), (-1, 4, 0)])
def test_attention_with_a_window(rng, isa, left, right, causal):
    inputs = {name: normal(rng, 2, 2, 9, 16) for name in "qkv"}
    past = {name: normal(rng, 2, 2, 6, 16) for name in ("past_key", "past_value")}
    ahead = np.arange(15) - np.arange(6, 15)[:, None]
    shown = (-ahead <= left % 99) & (ahead <= (0 if causal else right))
    windows = {"left_window_size": left, "right_window_size": right, "is_causal": causal}
    found = StockNode("Attention", inputs | {"mask": None} | past, (), PRESENT, 25, **windows).run(
        isa=isa, strict=1
    )
    assert_close(
        found[0], StockNode("Attention", inputs | {"mask": shown} | past, (), PRESENT).run_stock()[0], 1e-5
    )


@needs_new_ort
def test_paged_attention_is_gqa_of_each_sequence(rng, isa):
    """The CPU provider has no PagedAttention."""
    counts, lengths, table = [3, 1], [40, 17], np.array([[4, 0, 2], [1, 5, -1]], np.int32)
    qkv, pools = normal(rng, 4, 320, dtype=np.float16), normal(rng, 2, 6, 16, 2, 32, dtype=np.float16)
    rest = {"cos": normal(rng, 40, 16, dtype=np.float16), "sin": normal(rng, 40, 16, dtype=np.float16)}
    sinks, settings = (
        normal(rng, 6, dtype=np.float16),
        {"num_heads": 6, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 30},
    )
    places = {
        "ends": np.array([0, 3, 4], np.int32),
        "past": np.subtract(lengths, counts, dtype=np.int32),
        "table": table,
    }
    inputs = {
        "q": qkv,
        "k": None,
        "v": None,
        "keys": pools[0].copy(),
        "values": pools[1].copy(),
        **places,
        **rest,
    }
    case = StockNode(
        "com.microsoft.PagedAttention", inputs | {"slots": None, "sinks": sinks}, (), PRESENT, **settings
    )
    y, *found = case.run(isa=isa)
    for rows, length, pages in zip([slice(3), slice(3, 4)], lengths, table, strict=True):
        past, after = (np.stack(x)[:, pages].reshape(2, 1, 48, 2, 32).swapaxes(2, 3) for x in (pools, found))
        alone = {"q": qkv[None, rows], "k": None, "v": None, "past_key": past[0], "past_value": past[1]}
        alone |= {"lengths": np.array([length - 1], np.int32), "total": np.array(length, np.int32), **rest}
        alone |= {"positions": None, "bias": None, "sinks": sinks}
        wide = {
            n: x.astype(np.float32) if getattr(x, "dtype", 0) == np.float16 else x for n, x in alone.items()
        }
        expected, *present = node(wide, settings).run_stock()
        assert_close(y[rows], expected[0], 4 * step_of(np.float16))
        assert_close(after[..., :length, :], np.stack(present)[..., :length, :], step_of(np.float16))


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
            "position 8, but cos_cache has only 4",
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
