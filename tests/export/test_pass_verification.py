"""Each export pass is checked against golden data, and the first wrong one is named."""

import json

import numpy as np
import onnx_ir as ir
import pytest
import torch

from catlass_ep import InputError
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export import (
    PassVerificationError,
    _finishing,
    export,
    export_llm,
    set_verify_golden_data,
    set_verify_options,
)
from catlass_ep.export._modules import passes
from catlass_ep.export._quantize import passes as quantizing
from catlass_ep.export._quantize.calibrated import smoothing
from catlass_ep.export._verify import options as verify_options
from catlass_ep.export._verify.verifier import mismatch

ON = {"enable_pass_verify": True}
MAPS = ["map_linear", "map_rms_norm", "map_attention", "map_gated_activation"]


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.gate, self.up = torch.nn.RMSNorm(64), torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)

    def forward(self, x):
        x = torch.nn.functional.scaled_dot_product_attention(*[self.norm(x)] * 3)
        return torch.nn.functional.silu(self.gate(x)) * self.up(x)


@pytest.fixture
def x():
    return torch.randn(1, 2, 5, 64, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def default_options(monkeypatch):
    monkeypatch.setattr(verify_options, "_options", verify_options.VerifyOptions())


@pytest.fixture
def gelu_for_silu(monkeypatch):
    right = passes._activation_of
    monkeypatch.setattr(passes, "_activation_of", lambda value: (f := right(value)) and ("gelu", f[1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_healthy_passes_are_saved_and_change_nothing(x, tmp_path, dtype):
    saving = {"pass_verify_save_tensor": True, "pass_verify_save_tensor_dir": tmp_path / "saved"}
    module, x = Block().to(dtype), x.to(dtype)
    checked = export(module, x, tmp_path / "a" / "m.onnx", verify_options=ON | saving)
    assert checked.read_bytes() == export(module, x, tmp_path / "b" / "m.onnx").read_bytes()
    report = json.loads((tmp_path / "saved" / "report.json").read_text())
    assert report == [
        {"pass": name, "problem": None} for name in ["original", *MAPS, "quantize", "choose_kernels"]
    ]
    tensors = np.load(tmp_path / "saved" / "05_quantize.npz")
    assert len(tensors) >= 6 and np.array_equal(tensors["x"], x.float().numpy())


def test_the_faulty_pass_is_named_and_nothing_is_written(x, tmp_path, gelu_for_silu):
    set_verify_options(enable_pass_verify=True)
    with pytest.raises(
        PassVerificationError, match="after the pass 'map_gated_activation': output"
    ) as caught:
        export(Block(), x, tmp_path / "out" / "m.onnx")
    assert caught.value.pass_name == "map_gated_activation" and not (tmp_path / "out").exists()


def test_the_filter_and_the_tolerance_decide_what_fails(x, tmp_path, gelu_for_silu):
    def run(**options):
        return export(Block(), x, tmp_path / "m.onnx", "none", verify_options=ON | options)

    with pytest.raises(PassVerificationError, match=r"'remove_unused' \(not checked before it: map_gated"):
        run(pass_verify_pass_filter=["map_attention", "remove_unused"])
    assert run(pass_verify_pass_filter=[]).exists()
    assert run(pass_verify_pass_filter="all", pass_verify_error_tol=[1, 1]).exists()


def test_goldens_are_held_against_the_original_graph(x, tmp_path):
    module = Block()
    set_verify_golden_data(goldens=[x, module(x) + 0.01])
    with pytest.raises(PassVerificationError, match="before any pass"):
        export(module, x, tmp_path / "m.onnx", verify_options=ON)
    set_verify_golden_data(goldens=[module(x)])
    with pytest.raises(InputError, match="1 entries, but the graph has 1 inputs and 1 outputs"):
        export(module, x, tmp_path / "m.onnx", verify_options=ON)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pass_verify_pass_filter": ["fuse"]}, "'fuse'; choose from all, map_linear"),
        ({"enable_verify": True}, "choose from enable_pass_verify"),
        ({"pass_verify_error_tol": 1e-3}, "rtol, atol"),
        ({"enable_pass_verify": "no"}, "True or False"),
    ],
)
def test_wrong_options(options, words):
    with pytest.raises(InputError, match=words):
        set_verify_options(**options)


def test_a_healthy_decoder_passes(cli, tiny_checkpoint, tmp_path):
    status, _, err = cli("export", tiny_checkpoint, tmp_path / "out", "--verify")
    assert status == 0 and "Verified: original, smooth, quantize, choose_kernels" in err
    assert "Verified: padded_graph" in err and "Verified: paged_graph" in err


def test_a_wrong_padded_graph(tiny_checkpoint, tmp_path, monkeypatch):
    def with_a_window(*arguments, right=_finishing.padded_model):
        model = right(*arguments)
        model.graph.node("model.layers.0.self_attn").attributes.add(ir.AttrInt64("window", 2))
        return model

    monkeypatch.setattr(_finishing, "padded_model", with_a_window)
    with pytest.raises(PassVerificationError, match="'padded_graph': output 'logits' is off"):
        export_llm(tiny_checkpoint, tmp_path, "none", verify_options=ON)


def test_a_smoothing_that_is_not_undone(cli, tiny_checkpoint, tmp_path, monkeypatch):
    right = smoothing.change_lazily
    monkeypatch.setattr(smoothing, "change_lazily", lambda value, f: "norm" in value.name or right(value, f))
    status, _, err = cli("export", tiny_checkpoint, tmp_path / "out", "--verify")
    assert status == 1 and "after the pass 'smooth'" in err


def test_swapped_nibbles(tiny_checkpoint, tmp_path, monkeypatch):
    def swapped(*arguments, right=quantizing.round_to_nearest):
        weight = right(*arguments)
        return (
            Weight(weight.values << 4 | weight.values >> 4, weight.scales)
            if "1.mlp.up" in arguments[0]
            else weight
        )

    monkeypatch.setattr(quantizing, "round_to_nearest", swapped)
    with pytest.raises(
        PassVerificationError, match=r"'quantize': weight 'model.layers.1.mlp.up_proj.weight' moved"
    ):
        export_llm(tiny_checkpoint, tmp_path, method="rtn", verify_options=ON)


@pytest.mark.parametrize(
    ("size", "count", "change", "passes"),
    [
        (100, 5, 0.01, True),
        (100, 6, 0.01, False),
        (4000, 4, 0.01, True),
        (4000, 5, 0.01, False),
        (100, 1, 1, False),
        (100, 1, np.nan, False),
    ],
)
def test_the_rule_allows_a_few_small_misses(size, count, change, passes):
    found = np.ones(size)
    found[:count] += change
    assert (mismatch(found, np.ones(size), 1e-3, 1e-3) is None) == passes
