"""Folders that optimum and onnx-community write, and layers that are spelled out in plain ops."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from families import tiny_model
from models import decoded_logits, torch_logits
from nodes import run_ours, stock_session
from numpy.testing import assert_allclose

from catlass_ep import LLM, InputError, compare, create_session
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.runners import runner_for
from catlass_ep._model.folder import open_folder
from catlass_ep._provider.session import node_records

FIXTURE = Path(__file__).parents[1] / "fixtures" / "optimum"
TOKENS = np.random.default_rng(0).integers(0, 256, 40).tolist()
EXACT = {"compute": "fp32"}


def ran(session):
    return {record.op_type for record in node_records(session) if record.runs}


def hub_folder(tmp_path, graph, name):
    (tmp_path / "onnx").mkdir()
    shutil.copy(FIXTURE / "config.json", tmp_path)
    onnx.save(graph, tmp_path / "onnx" / name)
    return tmp_path


def without_levels(name):
    """The CPU provider then computes in fp32, as we do with EXACT."""
    model = onnx.load(FIXTURE / name)
    for attribute in (a for node in model.graph.node for a in node.attribute if a.name == "accuracy_level"):
        attribute.i = 0
    return model


def assert_like_the_cpu_provider(folder):
    llm, opened = LLM(folder, EXACT), open_folder(folder)
    expected = Engine(runner_for(opened, stock_session(opened.model))).forward(TOKENS)
    assert_allclose(llm.logits(TOKENS), expected, rtol=0, atol=1e-4)
    assert_allclose(decoded_logits(llm, TOKENS, 7), expected[6:], rtol=0, atol=1e-4)
    assert compare(folder, tokens=24).passed
    return llm


@pytest.mark.parametrize(("name", "saved"), [("model", "model_q4"), ("merged", "decoder_model_merged_q4")])
def test_a_hub_folder_runs_with_its_layers_fused(name, saved, tmp_path):
    llm = assert_like_the_cpu_provider(hub_folder(tmp_path, without_levels(f"{name}.onnx"), f"{saved}.onnx"))
    # These stand for attention, the norms and the rotary embedding.
    assert {"Softmax", "ReduceMean", "Neg", "MatMulNBits"} <= ran(llm._engine.session)


def test_an_embedding_graph_of_its_own(tmp_path):
    model = without_levels("model.onnx")
    (look_up,) = [node for node in model.graph.node if node.name == "/model/embed_tokens/Gather"]
    (table,) = [tensor for tensor in model.graph.initializer if tensor.name == look_up.input[0]]
    embeds = onnx.helper.make_tensor_value_info("inputs_embeds", 1, ["batch_size", "sequence_length", 32])
    front = [onnx.helper.make_node("Gather", [table.name, "input_ids"], [embeds.name])]
    front = onnx.helper.make_graph(front, "front", [model.graph.input[0]], [embeds], [table])
    look_up.CopyFrom(onnx.helper.make_node("Identity", [embeds.name], look_up.output))
    model.graph.input[0].CopyFrom(embeds)
    folder = hub_folder(tmp_path, model, "decoder_model_merged_q4.onnx")
    with pytest.raises(InputError, match="input_ids"):
        LLM(folder)
    settings = {"ir_version": model.ir_version, "opset_imports": model.opset_import}
    onnx.save(onnx.helper.make_model(front, **settings), folder / "onnx" / "embed_tokens.onnx")
    logits = assert_like_the_cpu_provider(folder).logits(TOKENS)
    assert_allclose(logits, LLM(FIXTURE, EXACT).logits(TOKENS), rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", ["qwen3", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_a_plain_torch_export_is_fused_and_keeps_its_logits(family):
    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny_model(family, num_hidden_layers=1)

        def forward(self, ids):
            return self.model(ids, use_cache=False).logits

    module, ids = Logits().eval(), torch.tensor([TOKENS])
    session = create_session(torch.onnx.export(module, (ids,), verbose=False).model_proto)
    (found,) = run_ours(session, {"ids": ids.numpy()})
    assert_allclose(found[0], torch_logits(module.model, TOKENS), rtol=0, atol=1e-4)
    assert {"Neg", "ReduceMean"} <= ran(session) and ("Softmax" in ran(session) or family == "gemma2")
