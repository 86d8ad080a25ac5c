"""Each node of a tree gets the bits that it gets as the end of a plain sequence."""

import numpy as np
import pytest
from cases import random_parents
from nodes import OneNode, normal, our_session, run_ours
from numpy.testing import assert_array_equal

from catlass_ep import custom_ops as ops
from catlass_ep.custom_ops._attention.kv_cache import stored

SIZE = 64
CACHES = [(np.float32, "fp32"), (np.float16, "fp32"), (np.int8, "fp32"), (np.int8, "int8")]
# Each tree's cached tokens and parents. Some straddle a block of 128 keys, and the last spans a whole one.
_RNG = np.random.default_rng(0)
TREES = [
    (0, [-1, -1, 0, 1, 0]),
    (125, random_parents(_RNG, 24)),
    (128, [-1, -1]),
    (37, [-1]),
    (250, [-1, 0, 1, 2, 3, 4, 5, 6, 6, 7, 8]),
    (300, random_parents(_RNG, 16)),
    (120, [-1, -1, *range(1, 140), 0]),
]


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def paged(pasts, new, page, dtype, parents=None, **settings):
    """A batch in which each sequence has its own cached keys and values, and new tokens."""
    kv_lens = np.array([past.shape[1] + len(rows) for past, rows in zip(pasts, new, strict=True)])
    width = -(-kv_lens.max() // page)
    table = np.arange(len(new) * width, dtype=np.int32)[::-1].reshape(len(new), width).copy()
    # No token may depend on an unused slot.
    pools = np.tile(stored(np.full(SIZE, np.nan), dtype), (2, table.size, 1, page, 1))
    for pages, past in zip(table, pasts, strict=True):
        keys = np.arange(past.shape[1])
        pools[:, pages[keys // page], 0, keys % page] = past
    return OneNode(
        ops.paged_attention,
        qkv=np.concatenate(new),
        past_key=pools[0],
        past_value=pools[1],
        block_table=table,
        q_lens=np.array([len(rows) for rows in new]),
        kv_lens=kv_lens,
        parents=parents,
        **settings,
    )


@pytest.mark.parametrize(("heads", "page", "window"), [(3, 128, 0), (1, 128, 5), (4, 50, 135)])
@pytest.mark.parametrize(("dtype", "compute"), CACHES)
def test_a_node_gets_the_bits_of_its_path(rng, isa, dtype, compute, heads, page, window):
    settings = {
        "frequencies": rng.random(SIZE // 2, np.float32),
        "sinks": normal(rng, heads),
        "num_heads": heads,
        "window": window,
        "scale_growth": 0.3,
        "growth_period": 7,
        "compute": compute,
    }
    pasts = [stored(normal(rng, 2, cached, SIZE), dtype) for cached, _ in TREES]
    new = [normal(rng, len(parents), (heads + 2) * SIZE) for _, parents in TREES]
    # Of the long branch, only the last nodes are checked.
    checked = [(tree, node) for tree, rows in enumerate(new) for node in range(len(rows))[-24:]]
    paths = [new[tree][path_to(node, TREES[tree][1])] for tree, node in checked]
    plain = paged([pasts[tree] for tree, _ in checked], paths, page, dtype, **settings)
    expected = plain.run(isa=isa)[0][np.cumsum([len(path) for path in paths]) - 1]

    parents = np.concatenate([parents for _, parents in TREES])
    trees = paged(pasts, new, page, dtype, parents, **settings)
    rows = [sum(map(len, new[:tree])) + node for tree, node in checked]
    assert np.isfinite(expected).all()
    for kernel, threads in [("flash", 1), ("flash", 16), ("splitkv", 1), ("splitkv", 3)]:
        found = trees.run(isa=isa, threads=threads, **{"kernel.op.PagedAttention": kernel})[0]
        assert_array_equal(found[rows], expected)


@pytest.mark.parametrize("cached", [0, 120, 123, 300])
@pytest.mark.parametrize(("dtype", "compute"), CACHES)
def test_both_schedules_append_the_same_tree(rng, dtype, compute, cached):
    """With one sequence, splitkv appends as it reaches the last block, unless the new tokens span two."""
    past = stored(normal(rng, 2, cached, SIZE), dtype)
    parents = np.array([-1, 0, 1, 0, 2, 0, 1, -1])
    settings = {"frequencies": rng.random(8, np.float32), "num_heads": 3, "compute": compute}
    case = paged([past], [normal(rng, 8, 5 * SIZE)], 128, dtype, parents, **settings)
    expected = case.run(**{"kernel.op.PagedAttention": "flash"})
    assert np.isfinite(expected[0]).all()
    for threads in (1, 3):
        found = case.run(threads=threads, **{"kernel.op.PagedAttention": "splitkv"})
        for output, wanted in zip(found, expected, strict=True):
            assert_array_equal(output, wanted)


@pytest.mark.parametrize("kernel", ["auto", "reference"])
@pytest.mark.parametrize(("dtype", "compute"), CACHES)
def test_a_nan_reaches_only_the_descendants(rng, dtype, compute, kernel):
    past = stored(normal(rng, 2, 126, SIZE), dtype)
    qkv = normal(rng, 6, 5 * SIZE)
    case = paged([past], [qkv], 128, dtype, np.array([-1, 0, 0, 1, 2, 3]), num_heads=3, compute=compute)
    options = {"kernel.op.PagedAttention": kernel}
    clean = case.run(**options)[0]
    case.feeds["qkv"][1, 3 * SIZE :] = np.nan
    found = case.run(**options)[0]
    assert np.isnan(found[[1, 3, 5]]).all()
    assert_array_equal(found[[0, 2, 4]], clean[[0, 2, 4]])


def test_shared_attention_follows_the_same_paths_and_positions(rng):
    past = stored(normal(rng, 2, 120, SIZE), np.float16)
    qkv = normal(rng, 16, 5 * SIZE)
    settings = {
        "frequencies": rng.random(8, np.float32),
        "positions": rng.integers(0, 999, 16),
        "num_heads": 3,
    }
    writer = paged([past], [qkv], 128, np.float16, np.array(random_parents(rng, 16)), **settings)
    y, key, value = writer.run()
    placement = {name: writer.feeds[name] for name in ("block_table", "q_lens", "kv_lens", "parents")}
    q = qkv[:, : 3 * SIZE].copy()
    reader = OneNode(ops.shared_attention, q=q, key=key, value=value, **placement, **settings)
    assert_array_equal(reader.run()[0], y)


def test_positions_are_depths_unless_they_are_given(rng):
    past = normal(rng, 2, 9, SIZE)
    settings = {"frequencies": rng.random(8, np.float32), "num_heads": 1}
    tree = [past], [normal(rng, 4, 3 * SIZE)], 16, np.float32, np.array([-1, 0, 0, 2])
    expected = paged(*tree, **settings).run()[0]
    assert_array_equal(paged(*tree, positions=np.array([], np.int64), **settings).run()[0], expected)
    case = paged(*tree, positions=np.array([9, 10, 10, 11]), **settings)
    session = our_session(case.model)
    assert_array_equal(run_ours(session, case.feeds)[0], expected)
    moved = run_ours(session, case.feeds | {"positions": np.array([9, 10, 20, 11])})[0]
    assert (moved != expected).any(axis=1).tolist() == [False, False, True, True]
