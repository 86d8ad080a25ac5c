"""A grouped MxMatmul, fused with the ops that read it."""

import re
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from acceptance.runners import chain_model
from cases import maybe, pick, seeds
from hypothesis import given
from nodes import OneNode, normal, our_session, run_ours
from test_plugin import resident_megabytes

from catlass_ep import compare
from catlass_ep import custom_ops as ops
from catlass_ep._provider.session import node_records


def product(rng, m, n, k):
    groups, element = pick(rng, 1, 3, 7), pick(rng, "e4m3", "e2m1")
    (a, a_scale, _), (b, b_scale, _) = (
        ops.mx_quant(normal(rng, *shape), elem=element) for shape in [(m, k), (groups, n, k)]
    )
    ends = np.sort(rng.integers(0, m + 1, groups))
    ends[-1] = pick(rng, m, m, ends[-1])
    given = {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale, "group_list": ends, "trans_b": 1}
    return given | {"a_type": element, "b_type": element, "bias": maybe(rng, normal(rng, groups, n))}


def gated(rng, m, n, k):
    ending = {"x": (1, 0), "elem": pick(rng, "e4m3", "e5m2", "e2m1")}
    return [
        (ops.mx_matmul, product(rng, m, n, k)),
        (ops.swi_glu, {"x": (0, 0), "out_dtype": pick(rng, 0, 1, 10)}),
        (ops.mx_quant, ending),
    ]


def routed(rng, m, n, k):
    given = product(rng, m, n, k)
    routing = {
        "logit": normal(rng, m),
        "row_index": rng.integers(0, 9, m),
        "batch": 9,
        "group_list": maybe(rng, given["group_list"]),
    }
    shared = pick(rng, {}, {"shared": normal(rng, 4, n), "shared_offset": 2, "shared_weight": 0.5})
    return [(ops.mx_matmul, given), (ops.finalize_routing, {"x": (0, 0), **routing, **shared})]


@pytest.mark.parametrize("make", [gated, routed])
@given(seed=seeds)
def test_a_chain_gives_the_bits_of_its_ops(make, isa, seed):
    rng = np.random.default_rng(seed)
    model, feeds = chain_model(
        make(rng, pick(rng, 1, 5, 70, 600), pick(rng, 128, 256, 384, 70), pick(rng, 32, 300))
    )
    fused, apart = (
        our_session(model, {"isa": isa, "threads": pick(rng, 1, 2), "fuse": flag}) for flag in (1, 0)
    )
    *earlier, last = sorted(node_records(fused), key=lambda node: node.name)
    assert last.kernel and all(node.fused_into == last.name and not node.kernel for node in earlier)
    for found, expected in zip(run_ours(fused, feeds), run_ours(apart, feeds), strict=True):
        assert found.shape == expected.shape and found.tobytes() == expected.tobytes()


@pytest.mark.memory
@pytest.mark.parametrize("make", [gated, routed])
def test_the_product_is_never_held_whole(make, rng):
    steps = make(np.random.default_rng(1), 6000, 4096, 32)
    steps[0][1]["group_list"][-1] = 6000
    model, feeds = chain_model(steps)
    session = our_session(model)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_megabytes()
    run_ours(session, feeds)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000
    # It has 98 MB.
    assert peak - before < 60


def test_a_rule_or_a_second_reader_keeps_the_ops_apart(rng):
    model, _ = chain_model(gated(rng, 4, 128, 32))
    assert all(node.kernel for node in node_records(our_session(model, {"kernel.op.MxMatmul": "splitk"})))
    graph = ir.from_proto(model)
    graph.graph.outputs.append(graph.graph[0].outputs[0])
    assert all(node.kernel for node in node_records(our_session(ir.to_proto(graph))))


def test_a_bad_index_is_refused_and_compare_passes(rng):
    steps = routed(rng, 5, 128, 32)
    steps[0][1]["group_list"][-1] = 5
    model, feeds = chain_model(steps)
    assert compare(model, feeds).passed and compare(*chain_model(gated(rng, 5, 128, 32))).passed
    feeds["row_index1"][0] = 9
    with pytest.raises(Exception, match=r"FinalizeRouting 'step1': row_index\[0\] is 9"):
        run_ours(our_session(model), feeds)


def test_attention_post_gives_each_token_the_same_bits_in_any_tile(rng):
    x, w_uv = normal(rng, 2, 300, 3, 16, dtype=np.float16), normal(rng, 3, 16, 8, dtype=np.float16)
    weights = {
        "w_uv": w_uv,
        "w_o": rng.integers(-99, 99, (24, 20), np.int8),
        "w_o_scale": normal(rng, 1, 20) / 99,
    }
    whole = OneNode(ops.attention_post, x=x, **weights).run()
    for found, expected in zip(
        OneNode(ops.attention_post, x=x[1:, 200:], **weights).run(), whole, strict=True
    ):
        np.testing.assert_array_equal(found, expected[1:, 200:])
