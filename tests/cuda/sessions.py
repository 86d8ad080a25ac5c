"""Cases and sessions for the GPU."""

import numpy as np
from cases import DECODER_CASES, pick
from library_cases import LIBRARY_CASES
from nodes import our_session, run_ours

from catlass_ep import explain
from catlass_ep._provider.library import GPU_EP_NAME
from catlass_ep._provider.plugin import describe_gpu
from catlass_ep._provider.session import node_records

CUDA = {"backend": "cuda"}
CASES = DECODER_CASES | LIBRARY_CASES
OWN_OPS = [op["type"] for op in describe_gpu()["ops"] if op["type"] in CASES]


def stays_on_cpu(case):
    given = case.arguments
    weights = [given[name].dtype for name in ("w_uv", "w_o") if name in given]
    return (
        given.get("a_mode") == "group"
        or given.get("mode") == "matrix"
        or np.float32 in weights
        or given.get("sinks") is not None
        or any(len(given.get(name, ())) for name in ("positions", "parents", "ahead", "places"))
        or given.get("activation") == "gelu_erf"
        or any(given.get(name) for name in ("scale_growth", "start"))
    )


def gpu_cases(name, count):
    """Each with one of the op's kernels."""
    kernels = next([k["name"] for k in op["kernels"]] for op in describe_gpu()["ops"] if op["type"] == name)
    rng = np.random.default_rng(0)
    while count:
        if not stays_on_cpu(case := CASES[name](rng)):
            count -= 1
            yield case, {f"kernel.op.{name}": pick(rng, *kernels)}


def run_on_gpu(case, **options):
    session = our_session(case.model, CUDA | options)
    outputs = run_ours(session, case.feeds)
    assert {record.isa for record in node_records(session)} == {"cuda"}
    return outputs


def assert_only_indices_stay_on_the_cpu(folder):
    """The host works out which positions get logits."""
    left = [node.name for node in explain(folder, CUDA) if node.provider != GPU_EP_NAME]
    assert all(name.startswith(("new.", "wanted.")) for name in left), left
