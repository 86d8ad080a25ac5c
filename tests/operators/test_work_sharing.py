"""How the decoder's kernels deal their work to many threads, and our own pool of them."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from nodes import OneNode, normal, our_session, quiet_options, random_weight, run_ours
from numpy.testing import assert_array_equal

import catlass_ep
from catlass_ep import LLM
from catlass_ep import custom_ops as ops
from catlass_ep._provider.session import node_records

WORKERS = 32
# Of Llama-3.2-1B: K, and the rows of each weight of a node.
PROJECTIONS = {
    "qkv": (2048, [2048, 512, 512]),
    "o": (2048, [2048]),
    "gate_up": (2048, [8192, 8192]),
    "down": (8192, [2048]),
}


def shares(case, **options):
    """The lanes of the node's main step, and their mean work over the largest. Also checks the result."""
    one_thread = quiet_options()
    one_thread.intra_op_num_threads = 1
    session = catlass_ep.create_session(case.model, {"threads": WORKERS, "_weigh": 1, **options}, one_thread)
    assert_array_equal(run_ours(session, case.feeds)[0], case.run(**options | {"threads": 2})[0])
    (record,) = node_records(session)
    return record.lanes, record.evenness


def weights(rng, k, widths):
    parts = zip(["", "_2", "_3"], widths, strict=False)
    # A repeated corner makes large weights quickly.
    return {
        port + s: np.tile(x, (n // 64, *[1] * (x.ndim - 1)))
        for s, n in parts
        for port, x in random_weight(rng, 64, k, 4).items()
    }


@pytest.mark.parametrize("rows", [1, 16, 512])
@pytest.mark.parametrize("name", PROJECTIONS)
def test_projections_give_even_shares(rng, name, rows):
    k, widths = PROJECTIONS[name]
    case = OneNode(
        ops.quant_linear, x=normal(rng, rows, k), k=k, gated=int(name == "gate_up"), **weights(rng, k, widths)
    )
    lanes, evenness = shares(case)
    assert lanes == WORKERS and evenness >= 7 / 8


@pytest.mark.parametrize("lopsided", [False, True])
@pytest.mark.parametrize("tokens", [1, 64])
def test_experts_give_even_shares(rng, tokens, lopsided):
    experts = (
        np.zeros((tokens, 8), np.int64) if lopsided else np.argsort(rng.random((tokens, 32)))[:, :8].copy()
    )
    lanes, evenness = shares(
        OneNode(
            ops.expert_linear,
            x=normal(rng, tokens, 1024),
            experts=experts,
            num_experts=32,
            k=1024,
            **weights(rng, 1024, [32 * 512] * 2),
        )
    )
    assert lanes == WORKERS and evenness >= 7 / 8


@pytest.mark.parametrize(("tokens", "length"), [(1, 512), (1, 4096), (512, 512)])
@pytest.mark.parametrize("paged", [False, True])
def test_attention_gives_even_shares(rng, tokens, length, paged):
    qkv, cache = normal(rng, tokens, 48 * 64), normal(rng, 1, 8, length, 64, dtype=np.float16)
    places = {"attention_mask": np.ones((1, length), np.int64), "qkv": qkv[None]}
    if paged:
        places = {
            "block_table": np.zeros((1, 1), np.int32),
            "q_lens": np.array([tokens]),
            "kv_lens": np.array([length]),
            "qkv": qkv,
        }
    op = ops.paged_attention if paged else ops.cached_attention
    lanes, evenness = shares(OneNode(op, past_key=cache, past_value=cache, num_heads=32, **places))
    assert lanes == WORKERS and evenness >= 7 / 8


def test_unequal_work_is_seen_although_the_lanes_get_equally_many_items(rng):
    """One sequence is far longer than the others, and this kernel never splits a sequence's keys."""
    mask, cache = np.zeros((WORKERS, 2048), np.int64), normal(rng, WORKERS, 1, 2048, 64, dtype=np.float16)
    mask[0] = mask[:, -1] = 1
    arrays = {"qkv": normal(rng, WORKERS, 1, 10 * 64), "past_key": cache, "past_value": cache}
    case = OneNode(ops.cached_attention, attention_mask=mask, num_heads=8, **arrays)
    lanes, evenness = shares(case, **{"kernel.op.CachedAttention": "flash"})
    assert lanes == WORKERS and evenness < 1 / 8


def test_a_prompts_norms_and_embedding_give_even_shares(rng):
    x, ids = normal(rng, 512, 2048), rng.integers(64, size=512)
    for case in (
        OneNode(ops.rms_norm, x=x, weight=x[0]),
        OneNode(ops.head_norm, x=x, weight=normal(rng, 16, 64)),
        OneNode(ops.quant_embedding, ids=ids, k=2048, **weights(rng, 2048, [64])),
    ):
        assert shares(case) == (WORKERS, 1)


@pytest.fixture
def product(rng):
    return OneNode(ops.quant_linear, x=normal(rng, 1, 1024), k=1024, **weights(rng, 1024, [1024]))


def test_own_pool_serves_several_callers_and_outlives_their_weights(product):
    expected = product.run(threads=1)[0]

    def work(threads):
        session = our_session(product.model, {"pool": "own", "threads": threads})
        return all(np.array_equal(session.run(None, product.feeds)[0], expected) for _ in range(50))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, [2, 3, 16] * 4))


def test_own_pool_sleeps_when_idle(smollm):
    llm = LLM(smollm("w4a8"), threads=2)
    list(llm.stream([1, 2], 4, True))
    time.sleep(0.2)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.05


@pytest.mark.filterwarnings("ignore:.*fork")
def test_own_pool_works_after_a_fork(product):
    session = our_session(product.model, {"pool": "own", "threads": 2})
    expected = session.run(None, product.feeds)[0]
    if (child := os.fork()) == 0:
        os._exit(not np.array_equal(session.run(None, product.feeds)[0], expected))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("rows", [1, 16, 512])
def test_fast_cores_take_over_from_slow_ones(rng, rows):
    case = OneNode(ops.quant_linear, x=normal(rng, rows, 2048), k=2048, **weights(rng, 2048, [2048]))
    # With one block for each thread, this would be 2/3.
    assert shares(case, threads=16, _slow_threads=8)[1] >= 7 / 8
