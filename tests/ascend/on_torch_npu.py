"""What only the real wheel can show. `make test-ascend` runs this."""

import operator
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch

import catlass_ep
from ascend.calls import CALLS
from ascend.on_backend import ASCEND, OURS, on_ascend, runnable_cases, stock_cases
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.ascend._schemas import SCHEMAS, TYPE_NUMBERS


def described(results):
    return [(tuple(x.shape), x.dtype) for x in torch.utils._pytree.tree_leaves(results)]


def on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def test_the_stand_in_has_the_real_schemas_and_numbers(torch_npu):
    assert torch_npu.__version__.startswith("2.13.0")
    for name, schema in SCHEMAS.items():
        real = operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.npu)
        assert str(torch._C.parse_schema(f"npu::{name}{schema}")) == str(real._schema)
    assert {name: getattr(torch_npu, name) for name in TYPE_NUMBERS} == TYPE_NUMBERS


@pytest.mark.parametrize("title", CALLS)
def test_emulation_gives_the_meta_kernels_shapes_and_types(title):
    assert described(CALLS[title].run()) == described(CALLS[title].run(on_meta))


@pytest.fixture
def checked_calls(monkeypatch):
    """Repeats each of the back end's calls on Huawei's Meta kernel, and counts them."""
    counts, call = Counter(), Npu.__call__

    def checked(npu, op, **arguments):
        results = call(npu, op, **arguments)
        shadows = torch.utils._pytree.tree_map_only(torch.Tensor, on_meta, arguments)
        assert described(call(npu, op, **shadows)) == described(results)
        counts[op] += 1
        return results

    monkeypatch.setattr(Npu, "__call__", checked)
    return counts


@pytest.mark.parametrize("quant", ["w8a8", "w8a8-token"])
def test_every_call_for_smollm_suits_the_meta_kernels(smollm, quant, checked_calls):
    assert len(list(catlass_ep.LLM(smollm(quant), ASCEND).stream(list(range(1000, 1010)), 2))) == 2
    expected = {"npu_rms_norm": 61, "npu_rotary_mul": 30, "npu_fused_infer_attention_score": 30}
    if quant == "w8a8":
        expected |= {"npu_weight_quant_batchmatmul": 211}
    else:
        expected |= {"npu_dynamic_quant": 210, "npu_quant_matmul": 210, "npu_weight_quant_batchmatmul": 1}
    assert checked_calls == {op: 2 * count for op, count in expected.items()}


@pytest.mark.parametrize("name", [*OURS, "stock"])
def test_every_call_for_single_nodes_suits_the_meta_kernels(name, checked_calls, rng):
    for case in stock_cases(rng) if name == "stock" else runnable_cases(name, 6):
        on_ascend(case)
    assert checked_calls


def test_without_cann_the_stand_in_takes_the_wheels_place():
    hidden = ("LD_LIBRARY_PATH", "TORCH_DEVICE_BACKEND_AUTOLOAD")
    code = (
        "import catlass_ep; catlass_ep.ascend.emulate(); import torch, torch_npu\n"
        "print(list(torch_npu.npu_swiglu(torch.ones(2, 6)).shape))"
    )
    environment = {key: value for key, value in os.environ.items() if key not in hidden}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (
        done.stdout == "[2, 3]\n" and "gives a stand-in, since torch_npu does not load without" in done.stderr
    )
