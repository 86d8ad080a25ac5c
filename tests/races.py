"""Threaded kernels for ThreadSanitizer. They use our own pool, since it cannot see into onnxruntime's."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cases import DECODER_CASES, int8_attention
from library_cases import LIBRARY_CASES
from nodes import OneNode, kernels_of, normal, quiet_options, random_weight, run_ours

import catlass_ep
from catlass_ep import custom_ops as ops
from catlass_ep._provider.session import node_records


def open_session(case, kernel):
    sess_options = quiet_options()
    # The arena hands memory from thread to thread under locks that the sanitizer does not know.
    sess_options.enable_cpu_mem_arena, sess_options.intra_op_num_threads = False, 1
    options = {"pool": "own", "threads": 4, f"kernel.op.{case.op.name}": kernel}
    return catlass_ep.create_session(case.model, options, sess_options)


def large_cases(rng):
    """For the ops whose general cases are too small to be shared."""
    yield from (int8_attention(rng) for _ in range(9))
    x, tokens = normal(rng, 96, 512), rng.integers(0, 40, 96)
    yield OneNode(ops.rms_norm, x=x, weight=x[0], residual=x)
    yield OneNode(ops.head_norm, x=x, weight=x[:4, :64].copy())
    yield OneNode(ops.gated_activation, gate=x, up=x)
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
            session = open_session(case, kernel)
            run_ours(session, case.feeds)
            lanes.add(node_records(session)[0].lanes)
    assert max(lanes) > 1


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
