"""A row's bits do not depend on the threads, the rows beside it, or how the text is cut into runs."""

import numpy as np
import pytest
from models import step
from nodes import OneNode, normal, our_session, quiet_options, random_weight, run_ours
from numpy.testing import assert_array_equal

import catlass_ep
from catlass_ep import custom_ops as ops


@pytest.mark.parametrize("compute", ["int8", "fp32"])
@pytest.mark.parametrize("form", [4, 8, np.float16])
def test_matmul_row_ignores_row_count_and_threads(isa, compute, form):
    rng = np.random.default_rng(1)
    x, weight = normal(rng, 290, 700), random_weight(rng, 150, 700, form, zero_points=True)

    def run(rows, threads):
        return OneNode(ops.quant_linear, x=rows, k=700, compute=compute, **weight).run(
            isa=isa, threads=threads
        )[0]

    whole = run(x, 1)
    for count in [*range(1, 15), 49, 290]:
        assert_array_equal(run(x[-count:], 1 + count % 3), whole[-count:])


@pytest.mark.parametrize("window", [0, 150])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_attention_row_ignores_new_token_count_and_threads(isa, dtype, window):
    rng = np.random.default_rng(2)
    qkv, frequencies, empty = (
        normal(rng, 1, 400, 10 * 32),
        rng.random(16, np.float32),
        np.zeros((1, 2, 0, 32), dtype),
    )

    def run(new, key, value, threads):
        inputs = {"past_key": key, "past_value": value, "attention_mask": np.ones((1, 400), np.int64)}
        case = OneNode(
            ops.cached_attention, qkv=new, frequencies=frequencies, num_heads=6, window=window, **inputs
        )
        return case.run(isa=isa, threads=threads)

    whole, key, value = run(qkv, empty, empty, 1)
    for count in [*range(1, 18), 200]:
        assert_array_equal(run(qkv[:, -count:], key, value, 1 + count % 3)[0], whole[:, -count:])


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batch_gives_each_sequence_its_own_bits(tiny_export, isa, side):
    rng = np.random.default_rng(3)
    session = catlass_ep.create_session(tiny_export / "model.onnx", {"isa": isa}, quiet_options())
    prompts, more = [rng.integers(0, 256, length) for length in (300, 141, 1)], rng.integers(0, 256, (3, 4))
    ids, mask = np.zeros((3, 300), np.int64), np.zeros((3, 300), np.int64)
    places = [slice(-len(prompt), None) if side == "left" else slice(len(prompt)) for prompt in prompts]
    for row, (prompt, place) in enumerate(zip(prompts, places, strict=True)):
        ids[row, place], mask[row, place] = prompt, 1
    first, past = step(session, ids, mask)
    second, _ = step(session, more, np.pad(mask, [(0, 0), (0, 4)], constant_values=1), past)
    for row, (prompt, place) in enumerate(zip(prompts, places, strict=True)):
        alone = step(session, [[*prompt, *more[row]]])[0][0]
        assert_array_equal(np.concatenate([first[row, place], second[row]]), alone)


def test_real_model_at_1_2_3_and_16_threads(smollm):
    tokens = list(range(500, 700))
    results = [catlass_ep.LLM(smollm("w4a8"), threads=threads) for threads in (1, 2, 3, 16)]
    expected = results[0].logits(tokens), list(results[0].stream(tokens, 16, temperature=1.0, seed=0))
    for llm in results[1:]:
        assert_array_equal(llm.logits(tokens), expected[0])
        assert list(llm.stream(tokens, 16, temperature=1.0, seed=0)) == expected[1]


def test_more_lanes_than_the_pool_has_threads():
    rng = np.random.default_rng(4)
    case = OneNode(ops.quant_linear, x=normal(rng, 64, 512), k=512, **random_weight(rng, 512, 512, 4))
    one_thread = quiet_options()
    one_thread.intra_op_num_threads = 1
    session = catlass_ep.create_session(case.model, {"threads": 16}, one_thread)
    assert_array_equal(run_ours(session, case.feeds), run_ours(our_session(case.model), case.feeds))
