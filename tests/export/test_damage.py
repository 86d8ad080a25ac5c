"""The hash of an export's weights."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import transformers
from models import assert_refused

from catlass_ep import LLM, Encoder, InputError, create_session
from catlass_ep.export import export, export_llm

DAMAGED = r"model\.onnx\.data is damaged"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def zero_the_first_half(path):
    data = path.read_bytes()
    path.write_bytes(bytes(len(data) // 2) + data[len(data) // 2 :])


@pytest.fixture
def folder(tiny_export, tmp_path):
    return Path(shutil.copytree(tiny_export, tmp_path / "export"))


@pytest.fixture(scope="module")
def module_export(tmp_path_factory):
    """It has one weight, which any tool would save in the same place."""
    path = tmp_path_factory.mktemp("module") / "model.onnx"
    return export(torch.nn.Linear(64, 64, bias=False), (torch.ones(2, 64),), path, quant="none").parent


@pytest.mark.parametrize("damage", [flip_a_bit, zero_the_first_half])
def test_damage_is_named_by_both_graphs(cli, folder, damage):
    LLM(folder)
    damage(folder / "model.onnx.data")
    for graph in (folder, folder / "model.onnx"):
        with pytest.raises(InputError, match=DAMAGED):
            LLM(graph)
    assert_refused(cli("explain", folder, "-okernel.op.RmsNorm=cpu_ep"), "model.onnx.data is damaged")


def test_damage_to_an_encoder_is_named(tmp_path):
    config = dict(
        vocab_size=50, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    export_llm(transformers.BertModel(transformers.BertConfig(**config)), tmp_path)
    flip_a_bit(tmp_path / "model.onnx.data")
    with pytest.raises(InputError, match=DAMAGED):
        Encoder(tmp_path)


def test_damage_to_a_module_is_named_also_after_an_edit_of_its_graph(module_export, tmp_path):
    path = shutil.copytree(module_export, tmp_path / "copy") / "model.onnx"
    model = onnx.load(path, load_external_data=False)
    model.graph.node[0].name = "renamed"
    onnx.save(model, path)
    create_session(path)
    flip_a_bit(path.with_name("model.onnx.data"))
    with pytest.raises(InputError, match=DAMAGED):
        create_session(path)


def save_anew(model, path):
    path.with_name("model.onnx.data").unlink()
    onnx.save(model, path, save_as_external_data=True, location="model.onnx.data")


def save_with_onnx_ir(model, path):
    ir.save(ir.from_proto(model), path, external_data="model.onnx.data")


def save_whole_beside_other_data(model, path):
    onnx.save(model, path)
    flip_a_bit(path.with_name("model.onnx.data"))


@pytest.mark.parametrize("save", [save_anew, save_with_onnx_ir, save_whole_beside_other_data])
def test_edited_weights_are_no_damage(module_export, tmp_path, save):
    path = shutil.copytree(module_export, tmp_path / "copy") / "model.onnx"
    model = onnx.load(path)
    (weight,) = model.graph.initializer
    weight.raw_data = np.ones(weight.dims, np.float32).tobytes()
    save(model, path)
    session = create_session(path)
    assert (session.run(None, {session.get_inputs()[0].name: np.ones((2, 64), np.float32)})[0] == 64).all()
