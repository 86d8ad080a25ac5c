"""The emulated device, as scripts for an NPU use it."""

import copy
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from models import tiny_llama
from torch.testing import assert_close

import catlass_ep
from ascend.calls import CALLS
from ascend.test_calls import assert_right

UNIT_TEST = Path(__file__).parent / "scripts" / "matmul_unit_test.py"


def ascend_run(*arguments):
    command = [sys.executable, "-m", "catlass_ep", "ascend", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_unit_test_for_an_npu_passes_unchanged():
    done = ascend_run(UNIT_TEST, "-v")
    assert done.returncode == 0 and "Ran 3 tests" in done.stderr and "test_swiglu" in done.stderr, done.stderr
    assert done.stderr.count("emulated") == 1


@pytest.mark.slow
def test_a_script_has_its_own_arguments_neighbours_and_errors(tmp_path):
    (tmp_path / "neighbour.py").write_text("PATH = 'absent.pt'")
    (script := tmp_path / "a script.py").write_text(
        "import sys, neighbour\nprint(sys.argv[1:])\nopen(neighbour.PATH)"
    )
    done = ascend_run(script, "--json", "-x", "1")
    assert done.stdout == "['--json', '-x', '1']\n" and done.returncode == 1
    assert "line 3" in done.stderr and "FileNotFoundError" in done.stderr and "runpy" not in done.stderr


def test_a_missing_script_is_named(cli):
    status, _, err = cli("ascend", "run", "absent.py")
    assert status == 2 and "absent.py" in err


@pytest.mark.parametrize(
    "make",
    [
        lambda device: torch.zeros(2, 3, device=device),
        lambda device: torch.tensor([[1, 2], [3, 4]], device=device),
        lambda device: torch.arange(2, 11, 3, device=device),
        lambda device: torch.eye(3, device=device).unsqueeze_(0).transpose_(0, 2),
        lambda device: torch.linspace(0, 1, 5, device=device).to(torch.bfloat16),
        lambda device: torch.randn(3, 2, device=device),
        lambda device: torch.randint(9, (4,), device=device)[torch.tensor([0, 2])],
        lambda device: torch.randperm(5, device=device).sort()[1],
        lambda device: torch.ones_like(torch.ones(3), device=device) * torch.tensor(2.0),
        lambda device: torch.add(torch.ones(3).to(device), 1, out=torch.empty(0, device=device)),
        lambda device: copy.deepcopy(torch.full((2,), 7, device=device)),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_tensor_is_what_the_cpu_would_make(make, mode):
    def made(device):
        torch.manual_seed(0)
        with mode():
            return make(device)

    # Nothing of the emulation belongs to one thread.
    with ThreadPoolExecutor(1) as other:
        found = other.submit(made, "npu").result()
    assert found.is_npu and found.device == torch.device("npu:0") and "npu:0" in repr(found)
    assert found.shape == made("cpu").shape and found.tolist() == made("cpu").tolist()


def test_views_write_through():
    x = torch.zeros(2, 3).npu()
    x[1, 1:] = 5
    x.view(-1)[0] += 1
    assert x.tolist() == [[1, 0, 0], [0, 5, 5]] and f"{x.sum():.1f}" == "11.0"


def test_a_model_runs_and_learns_as_on_the_cpu():
    ids, losses = torch.arange(12)[None], {}
    for device, model in {"cpu": tiny_llama(), "npu": tiny_llama().npu()}.items():
        assert model.lm_head.weight is model.model.embed_tokens.weight
        optimizer, given = torch.optim.SGD(model.parameters(), 0.1), ids.to(device)
        model(given, labels=given).loss.backward()
        optimizer.step()
        losses[device] = model(given, labels=given).loss.item()
        losses[device, "text"] = model.generate(given, max_new_tokens=3, do_sample=False).tolist()
    assert (
        losses["npu"] == pytest.approx(losses["cpu"], 1e-4) and losses["npu", "text"] == losses["cpu", "text"]
    )


def test_weights_are_saved_and_loaded():
    layer, file = torch.nn.Linear(3, 2).npu().half(), io.BytesIO()
    torch.save(layer.state_dict(), file)
    for place in ("npu:0", "cpu"):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)["weight"]
        assert str(loaded.device) == place and loaded.tolist() == layer.weight.tolist()


def test_a_loader_that_pins_memory_feeds_the_device():
    loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, pin_memory=True)
    assert [batch.npu(non_blocking=True).tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_autocast_narrows_products():
    x = torch.ones(2, 2, device="npu")
    with torch.npu.amp.autocast():
        assert ((x @ x).dtype, (x + x).dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize(
    "mix",
    [
        lambda host, device: host + device,
        lambda host, device: torch.cat([device, host]),
        lambda host, device: torch.nn.Linear(2, 2)(device),
        lambda host, device: host[device.long()],
        lambda host, device: torch.ops.npu.npu_rms_norm(device, host[0]),
        lambda host, device: sys.modules["torch_catlass"].basic_matmul(device, host, "float32"),
    ],
)
def test_mixing_devices_fails(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(2, 2), torch.ones(2, 2).npu())


def test_there_is_one_device_and_no_array_of_it():
    with pytest.raises(RuntimeError, match="no device npu:1"):
        torch.ones(1).to("npu:1")
    with pytest.raises(TypeError, match=r"Tensor\.cpu"):
        torch.ones(1).npu().numpy()


def test_memory_and_transfers_are_counted():
    memory, transferred = torch.npu.memory_allocated(), torch.npu.transferred_bytes()
    x = torch.ones(1000).npu()
    view = (x * 2)[:10]
    assert torch.npu.memory_allocated() - memory == 8000
    view.cpu()
    assert torch.npu.transferred_bytes() - transferred == 4040
    del x, view
    assert torch.npu.memory_allocated() == memory


def test_a_graph_does_its_work_at_each_replay_and_none_at_its_capture():
    x, count, graph = torch.ones(3).npu(), torch.zeros(1).npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        count += 1
        y = (x * 2)[1:] + count + torch.arange(2, device="npu")
    address = y.data_ptr()
    for step in (1, 2):
        x.copy_(torch.tensor([0, step, 10]))
        graph.replay()
        assert_close(y.cpu(), torch.tensor([3.0 * step, 21 + step]))
    assert y.data_ptr() == address


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero, lambda x: x[x > 0]])
def test_a_capture_may_not_wait_for_the_device(wait):
    x = torch.ones(1).npu()
    with (
        pytest.raises(RuntimeError, match="while a graph is captured"),
        torch.npu.graph(torch.npu.NPUGraph()),
    ):
        wait(x)


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype)


def int8(*shape):
    return ones(*shape, dtype=torch.int8)


def paged(**changes):
    pool, table = ones(4, 2, 128, 32), torch.zeros(1, 2, dtype=torch.int32)
    sizes = {"num_heads": 2, "input_layout": "BNSD", "block_size": 128, "actual_seq_lengths_kv": [130]}
    return {"query": ones(1, 2, 3, 32), "key": pool, "value": pool, "block_table": table} | sizes | changes


WEIGHT_ONLY = {"x": ones(2, 64), "weight": int8(64, 8), "antiquant_scale": ones(8)}
GROUPED = {"x": [ones(3, 64)], "weight": [int8(2, 64, 8)], "antiquant_scale": [ones(2, 8)], "split_item": 2}
GROUPED |= {"group_list": torch.tensor([1, 3]), "group_type": 0}
EXACT = {"x1": int8(2, 8), "x2": int8(8, 8), "scale": torch.ones(1)}
ROTARY = {"input": ones(1, 3, 2, 8), "r1": ones(1, 3, 1, 8), "r2": ones(1, 3, 1, 8)}
LEGAL = {
    "weight_quant_batchmatmul": WEIGHT_ONLY,
    "convert_weight_to_int4pack": {"weight": ones(2, 8, dtype=torch.int32)},
    "quant_matmul": EXACT,
    "grouped_matmul": GROUPED,
    "transpose_batchmatmul": {"input": ones(2, 3, 16), "weight": ones(2, 16, 32)},
    "dynamic_quant": {"input": ones(2, 8)},
    "rms_norm": {"input": ones(2, 8), "gamma": ones(8)},
    "add_rms_norm": {"x1": ones(2, 8), "x2": ones(2, 8), "gamma": ones(8)},
    "rotary_mul": ROTARY,
    "fused_infer_attention_score": paged(),
}


@pytest.mark.parametrize(
    ("op", "change", "words"),
    [
        ("weight_quant_batchmatmul", {"weight": int8(64, 65536), "antiquant_scale": ones(1)}, "N is 65536"),
        ("weight_quant_batchmatmul", {"weight": ones(64, 8192, dtype=torch.int32)}, "N is 65536"),
        ("weight_quant_batchmatmul", {"x": torch.ones(2, 64)}, "x is torch.float32"),
        ("weight_quant_batchmatmul", {"x": ones(0, 64)}, "not empty"),
        ("weight_quant_batchmatmul", {"antiquant_group_size": 64}, "is 64, but an NPU needs 32 to 63"),
        ("weight_quant_batchmatmul", {"antiquant_offset": ones(1)}, "antiquant_offset"),
        ("convert_weight_to_int4pack", {"weight": 8 * ones(2, 8, dtype=torch.int32)}, "-8 to 7"),
        ("quant_matmul", {"x2": int8(8, 65536)}, "last axis of x2"),
        ("quant_matmul", {"output_dtype": torch.float32}, "output_dtype"),
        ("grouped_matmul", {"antiquant_scale": [ones(2, 2, 8)]}, "scales by group"),
        ("grouped_matmul", {"group_list": torch.tensor([1, 2])}, "add up to 3"),
        ("grouped_matmul", {"group_list": torch.full((1025,), 3)}, "groups is 1025"),
        ("grouped_matmul", {"x": [int8(3, 64)], "output_dtype": torch.int32}, "32 bits"),
        ("transpose_batchmatmul", {"weight": ones(2, 16, 24)}, "steps of 16"),
        ("dynamic_quant", {"input": torch.ones(2, 8)}, "float32"),
        ("rms_norm", {"gamma": torch.ones(8)}, "gamma"),
        ("add_rms_norm", {"x2": ones(1, 8)}, "x2"),
        ("rotary_mul", {"r1": 2 * ones(1, 3, 1, 8)}, "r1 reaches 2"),
        ("rotary_mul", {"input": ones(1, 3, 1000, 8)}, "B or N is 1000"),
        ("fused_infer_attention_score", {"query": ones(1, 2, 3, 24)}, "D is 24"),
        ("fused_infer_attention_score", {"query": ones(1, 3, 2, 32).transpose(1, 2)}, "not contiguous"),
        ("fused_infer_attention_score", {"block_size": 64}, "block_size is 64"),
        ("fused_infer_attention_score", {"actual_seq_lengths_kv": [600]}, "pool has 4 pages"),
        ("fused_infer_attention_score", {"atten_mask": int8(3, 130)}, "256 keys"),
        ("fused_infer_attention_score", {"atten_mask": int8(3, 256), "sparse_mode": 3}, "2048"),
        ("fused_infer_attention_score", {"query_rope": ones(1, 2, 3, 64)}, "heads of 512"),
    ],
)
def test_a_documented_limit_is_enforced(op, change, words):
    call = replace(next(iter(CALLS.values())), op=f"npu_{op}", arguments=LEGAL[op])
    assert call.run(torch.Tensor.npu)[0].is_npu
    with pytest.raises(catlass_ep.InputError, match=f"npu_{op}: .*{words}"):
        replace(call, arguments=LEGAL[op] | change).run(torch.Tensor.npu)


def test_every_op_gives_its_documented_result_on_the_device_or_names_a_limit():
    ran = set()
    for call in CALLS.values():
        try:
            assert_right(call, call.run(torch.Tensor.npu))
            ran.add(call.op)
        except catlass_ep.InputError as error:
            assert "but an NPU needs" in str(error)
    # The rotary calls' random tables pass 1.
    assert {call.op for call in CALLS.values()} - ran == {"npu_rotary_mul"}


def test_an_op_that_we_lack_is_named_when_it_is_called(torch_npu):
    with pytest.raises(catlass_ep.InputError, match="has no npu_fusion_attention; it has npu_quant_matmul"):
        torch_npu.npu_fusion_attention()
