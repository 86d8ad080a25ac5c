"""Threaded kernels for ThreadSanitizer. They use our own pool, since it cannot see into onnxruntime's."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from acceptance.runners import chain_model
from cases import DECODER_CASES, int8_attention
from engine.test_step_plan import steps
from layer_graphs import WIDTH, Graph, feed_forward
from library_cases import LIBRARY_CASES
from models import tiny_llama
from nodes import OneNode, StockNode, kernels_of, normal, quiet_options, random_weight, run_ours
from test_chains import gated, routed
from test_rotated import any_bytes

import catlass_ep
from catlass_ep import custom_ops as ops
from catlass_ep._provider.session import node_records


def open_model(model, **options):
    sess_options = quiet_options()
    # The arena hands memory from thread to thread under locks that the sanitizer does not know.
    sess_options.enable_cpu_mem_arena, sess_options.intra_op_num_threads = False, 1
    return catlass_ep.create_session(model, {"pool": "own", "threads": 4, **options}, sess_options)


def open_session(case, kernel):
    return open_model(case.model, **{f"kernel.op.{case.op.name}": kernel})


def most_lanes(session, feeds):
    run_ours(session, feeds)
    return max(record.lanes for record in node_records(session))


def large_cases(rng):
    """For the ops whose general cases are too small to be shared."""
    yield from (int8_attention(rng) for _ in range(9))
    x, tokens = normal(rng, 96, 512), rng.integers(0, 40, 96)
    yield OneNode(ops.rms_norm, x=x, weight=x[0], residual=x)
    yield OneNode(ops.head_norm, x=x, weight=x[:4, :64].copy())
    yield OneNode(ops.gated_activation, gate=x, up=x)
    yield OneNode(
        ops.causal_conv, x=normal(rng, 4, 24, 1100), weight=normal(rng, 4, 1100), past=normal(rng, 4, 3, 1100)
    )
    yield OneNode(
        ops.conv,
        x=normal(rng, 1, 128, 24, 24, dtype=np.float16),
        w=normal(rng, 128, 128, 3, 3, dtype=np.float16),
    )
    for rows in (1, 96):
        yield OneNode(ops.quant_linear, x=x[:rows], k=512, **any_bytes(rng, 900, 512, 5))
    yield OneNode(ops.route_tokens, logits=x, top_k=4)
    yield OneNode(ops.quant_embedding, ids=tokens, k=512, **random_weight(rng, 40, 512, 4))
    yield OneNode(ops.finalize_routing, x=x, logit=x[:, 0].copy(), row_index=tokens, batch=40)
    yield OneNode(ops.format_cast, x=np.tile(x, (4, 1)), dst="nz")
    yield from (OneNode(op, x=x) for op in (ops.swi_glu, ops.dynamic_quant, ops.mx_quant))


@pytest.mark.parametrize("name", [name for name in ops.OPS if name != "LatentAppend"])
def test_every_kernel_on_four_lanes(name):
    rng, lanes = np.random.default_rng(0), set()
    cases = [(DECODER_CASES | LIBRARY_CASES)[name](rng) for _ in range(12)]
    for case in cases + [case for case in large_cases(rng) if case.op.name == name]:
        for kernel in set(kernels_of(name)) - {"reference"}:
            lanes.add(most_lanes(open_session(case, kernel), case.feeds))
    assert max(lanes) > 1


def test_stock_nodes_with_kernels_of_their_own(rng):
    x, codes = normal(rng, 2, 512, 96), rng.integers(-128, 128, (96, 300), np.int8)
    integers = {"a": x, "b": codes, "scale": normal(rng, 300)}
    channels_first = {"x": x, "weight": normal(rng, 512, 1, 4)}
    for case in (
        StockNode("com.microsoft.DynamicQuantizeMatMul", integers, ["b", "scale"]),
        StockNode("DynamicQuantizeLinear", {"x": x}, outputs=("y", "scale", "zero")),
        StockNode("ConvInteger", {"x": x.view(np.uint8), "w": np.ones((70, 512, 3), np.uint8)}, ["w"]),
        StockNode("com.microsoft.CausalConvWithState", channels_first, ["weight"], ("y", "present")),
    ):
        assert most_lanes(open_model(case.model), case.feeds) > 1


@pytest.mark.parametrize("weights", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("rows", [40, 400])
def test_rounded_layers(rng, weights, rows):
    graph = Graph(rng)
    tokens = graph.op("Conv", graph.input(1, 32, rows), normal(rng, WIDTH, 32, 3))
    model, feeds = graph.model(feed_forward(graph, graph.op("Transpose", tokens, perm=[0, 2, 1])))
    assert most_lanes(open_model(model, weights=weights), feeds) > 1


@pytest.mark.parametrize("make", [gated, routed])
def test_fused_chains(make, rng):
    chain = make(rng, 300, 512, 64)
    chain[0][1]["group_list"][-1] = 300
    model, feeds = chain_model(chain)
    assert most_lanes(open_model(model), feeds) > 1


def test_a_step_plan(tmp_path):
    model = tiny_llama(vocab_size=40001, hidden_size=192, num_hidden_layers=1)
    llm = catlass_ep.LLM(catlass_ep.export.export_llm(model, tmp_path, method="rtn"), threads=4)
    cache = steps(llm, list(range(40)), [2, *[1] * 8, 20, 1])[1]
    assert cache.plan.counts()["barriers"]


def test_callers_share_sessions_while_others_come_and_go(rng):
    cases = [
        OneNode(ops.quant_linear, x=normal(rng, 1, 256), k=256, **random_weight(rng, n, 256, 4))
        for n in (900, 1200)
    ]
    sessions = [open_session(case, "auto") for case in cases]

    def work(index):
        case = cases[index % 2]
        session = sessions[index % 2] if index % 7 else open_session(case, "auto")
        return session.run(None, case.feeds)[0].tobytes()

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(work, range(400)))) == 2
