"""Checkpoints that are already quantized."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import quantized_checkpoints as forms
import torch
import transformers
from families import tiny_model, tiny_model_with_images
from models import edit_json, mean_kl, torch_logits
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file

from catlass_ep import LLM, InputError, explain
from catlass_ep.export import export_llm

TOKENS = np.random.default_rng(0).integers(0, 256, 60).tolist()
CASES = {
    "gptq": ("qwen2", forms.gptq()),
    "gptq in activation order": ("qwen2", forms.gptq(shuffled=True)),
    "gptq, fused and in activation order": ("phi3", forms.gptq(8, 64, shuffled=True, version=2)),
    "gptq by channel": ("mistral", forms.gptq(group=None, symmetric=True)),
    "gptq at 3 bits": ("mistral", forms.gptq(3)),
    "gptq at 2 bits in groups of 48": ("mistral", forms.gptq(2, 48)),
    "awq": ("phi3", forms.awq()),
    "awq with experts": ("mixtral", forms.awq()),
    "packed": ("qwen3_moe", forms.packed()),
    "packed with zero points and an order": ("gemma2", forms.packed(symmetric=False, shuffled=True)),
    "packed at 8 bits": ("qwen3", forms.packed(8, None)),
    "int8": ("qwen3", forms.int8_by_channel()),
    "fp8 by tensor": ("mixtral", forms.fp8()),
    "fp8 by block": ("deepseek_v3", forms.fp8(32)),
    "mxfp4": ("qwen3_moe", forms.mxfp4()),
}


@pytest.mark.parametrize("case", CASES)
def test_repacked_model_is_the_same_model(case, tmp_path):
    family, form = CASES[case]
    expected = torch_logits(forms.save_quantized(tiny_model(family), tmp_path, form), TOKENS)
    folder = export_llm(tmp_path, tmp_path / "out", "none")
    assert_allclose(LLM(folder).logits(TOKENS), expected, rtol=0, atol=1e-3)
    tensors = onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
    assert {len(tensor.dims) for tensor in tensors if tensor.name.endswith("_proj.weight")} == {3}


def test_ministral_3_in_fp8_with_static_scales_of_activations(tmp_path):
    """In the published form, where both scales of a matrix are scalars."""
    tiny_model_with_images("ministral3").save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if "language_model" in name and name.endswith("_proj.weight")]:
        tensors[f"{name}_scale_inv"] = scale = tensors[name].abs().max() / 448
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.02, dtype=torch.bfloat16)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    settings["modules_to_not_convert"] = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=settings))
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    found = LLM(export_llm(tmp_path, tmp_path / "out", "none")).logits(TOKENS)
    assert_allclose(found, torch_logits(model, TOKENS), rtol=0, atol=1e-3)


def test_the_command_names_the_format_that_it_kept(cli, tmp_path):
    forms.save_quantized(tiny_model("qwen2"), tmp_path, forms.gptq())
    assert "(gptq, " in cli("export", tmp_path, tmp_path / "out", "--quant", "w8a8")[1]
    assert json.loads(cli("export", tmp_path, tmp_path / "out", "--json")[1])["quant"] == "gptq"


def test_by_default_activations_are_int8_and_the_floats_that_are_left_get_8_bits(tmp_path, capfd):
    expected = torch_logits(
        forms.save_quantized(tiny_model("qwen2"), tmp_path, forms.gptq(symmetric=True)), TOKENS
    )
    folder = export_llm(tmp_path, tmp_path / "out", verify_options={"enable_pass_verify": True})
    assert "already quantized (gptq)" in capfd.readouterr().err
    shapes = {
        t.name: t.dims[-1]
        for t in onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
        if t.dims
    }
    assert (shapes["lm_head.weight"], shapes["model.layers.0.mlp.up_proj.weight"]) == (32, 16)
    assert not any(name.endswith("zero_points") for name in shapes)
    assert {node.compute for node in explain(folder) if node.name.endswith("_proj")} == {"int8"}
    assert mean_kl(expected, LLM(folder).logits(TOKENS)) < 2e-3


@pytest.mark.parametrize(
    ("family", "form", "changes", "settings", "message"),
    [
        ("qwen2", forms.gptq(), {}, {"quant": "mxfp4"}, "cannot become mxfp4"),
        ("qwen2", forms.gptq(), {}, {"size": 1}, "neither a size"),
        ("qwen2", forms.gptq(), {"checkpoint_format": "marlin"}, {}, "checkpoint_format.*'marlin'"),
        ("qwen2", forms.gptq(), {"bits": 8}, {}, r"q_proj.qweight' has shape \[8, 64\]"),
        ("qwen2", forms.gptq(), {"group_size": 128}, {}, "no one group size"),
        ("qwen2", forms.gptq(group=8), {}, {}, "multiple of 16"),
        ("mixtral", forms.gptq(shuffled=True), {}, {}, "activation order"),
        ("qwen2", forms.awq(), {"version": "gemv"}, {}, "version.*'gemv'"),
        ("qwen2", forms.packed(), {"format": "nvfp4-pack-quantized"}, {}, "format.*nvfp4"),
        (
            "qwen2",
            forms.packed(),
            {"transform_config": {"config_groups": {"R1": {}}}},
            {},
            "transform_config",
        ),
    ],
)
def test_what_cannot_be_repacked_is_refused(family, form, changes, settings, message, tmp_path):
    forms.save_quantized(tiny_model(family), tmp_path, form)
    edit_json(tmp_path / "config.json", lambda config: config["quantization_config"].update(changes))
    with pytest.raises(InputError, match=message):
        export_llm(tmp_path, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


FIXTURES = Path(__file__).parents[1] / "fixtures" / "quantized"


def assert_gives_the_tools_logits(checkpoint, out):
    found = LLM(export_llm(checkpoint, out, "none")).logits(range(0, 32, 3))
    assert_allclose(found, np.load(checkpoint / "logits.npy"), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", sorted(path.parent.name for path in FIXTURES.glob("*/config.json")))
def test_files_that_the_quantizers_wrote_themselves(name, tmp_path):
    assert_gives_the_tools_logits(FIXTURES / name, tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "settings"),
    [
        ("gptq_4", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(name, file, settings, tmp_path):
    folder = Path(shutil.copytree(FIXTURES / name, tmp_path / name))
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    with pytest.raises(InputError, match=f"has quantized tensors.*{file}"):
        export_llm(folder, tmp_path / "out")
    (folder / file).write_text(json.dumps(settings))
    assert_gives_the_tools_logits(folder, tmp_path / "out")
