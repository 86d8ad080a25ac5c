"""What only the real wheel can show. It is imported before emulation, so this needs its own process."""

import operator
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch_npu as wheel
from families import tiny_model

import catlass_ep
from ascend.calls import CALLS
from ascend.test_backend import ASCEND, OURS, on_ascend, runnable_cases, stock_cases
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.ascend._schemas import SCHEMAS, TYPE_NUMBERS


def described(results):
    return [(tuple(x.shape), x.dtype) for x in torch.utils._pytree.tree_leaves(results)]


def on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def test_the_stand_in_has_the_real_schemas_and_numbers(torch_npu):
    assert torch_npu is wheel and wheel.__version__.startswith("2.13.0")
    for name, schema in SCHEMAS.items():
        real = operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.npu)
        assert str(torch._C.parse_schema(f"npu::{name}{schema}")) == str(real._schema)
    assert {name: getattr(torch_npu, name) for name in TYPE_NUMBERS} == TYPE_NUMBERS


# Packing has no Meta kernel.
PACK = "npu_convert_weight_to_int4pack"


@pytest.mark.parametrize("title", [title for title, call in CALLS.items() if call.op != PACK])
def test_emulation_gives_the_meta_kernels_shapes_and_types(title):
    assert described(CALLS[title].run()) == described(CALLS[title].run(on_meta))


@pytest.fixture
def checked_calls(monkeypatch):
    """Repeats each of the back end's calls on Huawei's Meta kernel, and counts them."""
    counts, call = Counter(), Npu.__call__

    def checked(npu, op, **arguments):
        results = call(npu, op, **arguments)
        if op == PACK:
            return results
        shadows = torch.utils._pytree.tree_map_only(torch.Tensor, on_meta, arguments)
        assert described(call(npu, op, **shadows)) == described(results)
        counts[op] += 1
        return results

    monkeypatch.setattr(Npu, "__call__", checked)
    return counts


@pytest.mark.parametrize(
    ("family", "quant", "products"),
    [
        ("qwen3", "rotated", "weight_quant_batchmatmul"),
        ("qwen3", "w8a8-token", "weight_quant_batchmatmul dynamic_quant quant_matmul"),
        ("granitemoe", "rotated", "weight_quant_batchmatmul grouped_matmul"),
    ],
)
def test_every_call_for_a_decoder_suits_the_meta_kernels(family, quant, products, checked_calls, tmp_path):
    llm = catlass_ep.LLM(
        catlass_ep.export.export_llm(tiny_model(family), tmp_path, quant, method="rtn"), ASCEND
    )
    assert len(list(llm.stream(list(range(10)), 2))) == 2
    others = "rms_norm rotary_mul fused_infer_attention_score"
    assert set(checked_calls) == {f"npu_{name}" for name in f"{products} {others}".split()}


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["w8a8", "w8a8-token"])
def test_every_call_for_smollm_suits_the_meta_kernels(smollm, quant, checked_calls):
    assert len(list(catlass_ep.LLM(smollm(quant), ASCEND).stream(list(range(1000, 1010)), 2))) == 2
    expected = {"npu_rms_norm": 61, "npu_rotary_mul": 30, "npu_fused_infer_attention_score": 30}
    if quant == "w8a8":
        expected |= {"npu_weight_quant_batchmatmul": 211}
    else:
        expected |= {"npu_dynamic_quant": 210, "npu_quant_matmul": 210, "npu_weight_quant_batchmatmul": 1}
    assert checked_calls == {op: 2 * count for op, count in expected.items()}


@pytest.mark.slow
def test_every_call_for_single_nodes_suits_the_meta_kernels(checked_calls, rng):
    for case in [*stock_cases(rng), *(case for name in OURS for case in runnable_cases(name, 6))]:
        on_ascend(case)
    assert len(checked_calls) == 8


@pytest.mark.slow
def test_without_cann_the_stand_in_takes_the_wheels_place():
    hidden = ("LD_LIBRARY_PATH", "TORCH_DEVICE_BACKEND_AUTOLOAD")
    code = (
        "import catlass_ep; catlass_ep.ascend.emulate(); import torch, torch_npu\n"
        "print(torch_npu.npu_swiglu(torch.zeros(1, 4).npu()))"
    )
    environment = {key: value for key, value in os.environ.items() if key not in hidden}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout == "tensor([[0., 0.]], device='npu:0')\n", done.stderr
