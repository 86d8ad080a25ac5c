import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from families import LONG_AFTER, tiny_model
from models import edit_json, tiny_llama, torch_logits
from nodes import ORT_VERSION, stock_session
from numpy.testing import assert_allclose

from catlass_ep import LLM, InputError, create_session
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.runners import runner_for
from catlass_ep._model.folder import open_folder
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.export import export_llm
from catlass_ep.export._quantize.schemes import round_to_nearest

TOKENS = np.random.default_rng(0).integers(0, 256, 600).tolist()
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def checkpoint(tiny_checkpoint, tmp_path):
    return Path(shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint"))


@pytest.fixture
def earlier(tiny_export, tmp_path):
    folder = Path(shutil.copytree(tiny_export, tmp_path / "out"))
    (folder / "notes.txt").write_text("mine")
    return folder


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True},
        {"head_dim": 20, "num_key_value_heads": 6, "hidden_act": "gelu_pytorch_tanh"},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5000.0, **LLAMA3}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}},
    ],
    ids=["plain", "untied with biases", "own head size", "llama3 rotary", "linear rotary"],
)
def test_llama_variants_match_transformers(changes, tmp_path):
    model = tiny_llama(**changes)
    found = LLM(export_llm(model, tmp_path / "out", "none")).logits(TOKENS)
    assert_allclose(found, torch_logits(model, TOKENS), rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_shards_and_a_model_in_memory_give_the_same_export(dtype, tmp_path):
    model = tiny_llama().to(dtype)
    model.save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    assert (tmp_path / "shards" / "model.safetensors.index.json").exists()
    assert contents(export_llm(model, tmp_path / "a")) == contents(
        export_llm(tmp_path / "shards", tmp_path / "b")
    )


@pytest.mark.parametrize(("table", "scales"), [("blocks", 3), ("rows", 1)])
def test_tied_table_is_stored_once_at_8_bits(tiny_checkpoint, tmp_path, table, scales):
    tiny_export = export_llm(
        tiny_checkpoint,
        tmp_path,
        "w4a8",
        method="rtn",
        table=table,
        verify_options={"enable_pass_verify": True},
    )
    onnx.checker.check_model(tiny_export / "model.onnx")
    graph = onnx.load(tiny_export / "model.onnx", load_external_data=False).graph
    block_bytes = {tensor.name: tensor.dims[2] for tensor in graph.initializer if len(tensor.dims) == 3}
    assert graph.node[0].input[1:3] == graph.node[-1].input[1:3]
    assert block_bytes.pop(graph.node[0].input[1]) == 32
    assert set(block_bytes.values()) == {16}
    assert [list(t.dims) for t in graph.initializer if t.name == graph.node[0].input[2]] == [[258, scales]]


@pytest.mark.parametrize("bits", [4, 8])
def test_round_to_nearest_stays_within_a_step(bits):
    matrix = np.random.default_rng(0).standard_normal((40, 70)).astype(np.float32)
    matrix[3] = 0
    weight = round_to_nearest("w", matrix, Integers(bits))
    steps = np.repeat(np.abs(weight.scales.astype(np.float64)), 32, axis=1)[:, :70]
    error = np.abs(weight.decode(70, 32) - matrix)
    # Only an element opposite to its block's extreme can be clipped, and by one step at most.
    assert (error <= 1.1 * steps).all() and (error <= 0.5001 * steps).mean() > 0.98
    matrix[5, 5] = np.nan
    with pytest.raises(InputError, match="'w' holds nan"):
        round_to_nearest("w", matrix, Integers(bits))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "unsupported architecture.*mamba.*llama"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported architecture"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method.*'hqq'; choose from gptq"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope_type.*'spiral'"),
        ({"hidden_act": "tanh"}, "hidden_act.*'tanh'"),
        ({"hidden_size": "72"}, "hidden_size.*expected int.*'72'"),
        ({"vocab_size": None}, "vocab_size.*expected int"),
        ({"intermediate_size": 96}, r"gate_proj.weight' has shape \[100, 72\].*\[96, 72\]"),
        ({"num_hidden_layers": 3}, "no tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, "does not account for.*model.layers.1"),
    ],
)
def test_bad_config_is_refused_and_leaves_nothing(checkpoint, tmp_path, changes, message):
    edit_json(checkpoint / "config.json", lambda config: config.update(changes))
    with pytest.raises(InputError, match=message):
        export_llm(checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_damaged_or_escaping_files_are_named(checkpoint, tmp_path):
    os.truncate(checkpoint / "model.safetensors", 50_000)
    with pytest.raises(InputError, match=r"model.safetensors is damaged"):
        export_llm(checkpoint, tmp_path / "out")
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(InputError, match="outside that folder"):
        export_llm(checkpoint, tmp_path / "out")


def test_new_export_replaces_the_old_and_keeps_other_files(checkpoint, earlier, tmp_path):
    export_llm(checkpoint, earlier, "w8a8")
    assert contents(earlier) == contents(export_llm(checkpoint, tmp_path / "fresh", "w8a8")) | {
        "notes.txt": b"mine"
    }


@pytest.mark.parametrize("quant", ["none", "w8a8"])
def test_an_open_model_keeps_its_weights_under_a_new_export(checkpoint, tmp_path, quant):
    folder = export_llm(checkpoint, tmp_path / "out", quant, method="rtn")
    expected = LLM(folder).logits([1, 2, 3])
    opened = LLM(folder)
    other = tiny_llama()
    for parameter in other.parameters():
        parameter.data *= -1.5
    export_llm(other, folder, quant, method="rtn")
    assert abs(LLM(folder).logits([1, 2, 3]) - expected).max() > 1
    assert (opened.logits([1, 2, 3]) == expected).all()


def test_an_open_model_does_not_mind_a_change_of_the_working_folder(tiny_export, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny_export.parent)
    llm = LLM(tiny_export.name)
    monkeypatch.chdir(tmp_path)
    assert llm.generate("a", 3) == LLM(tiny_export).generate("a", 3)


def test_the_paged_graph_refuses_a_stale_longrope_cache(tmp_path):
    session = create_session(
        export_llm(tiny_model("phi3 longrope"), tmp_path, "none", paged=True) / "model.onnx"
    )
    pools = {
        value.name: np.zeros((1, value.shape[1], 2 * LONG_AFTER, value.shape[3]), np.float32)
        for value in session.get_inputs()
        if value.name.startswith("past")
    }

    def run(past, new, **planned):
        lists = {"input_ids": [1] * new, "q_lens": [new], "kv_lens": [past + new], "logits_rows": [0]}
        feeds = {name: np.array(values, np.int64) for name, values in (lists | planned).items()}
        return session.run(["logits"], feeds | pools | {"block_table": np.zeros((1, 1), np.int32)})[0]

    for logits in (
        run(LONG_AFTER - 1, 1),
        run(0, LONG_AFTER + 1),
        run(LONG_AFTER + 1, 1),
        run(LONG_AFTER, 1, planned_lengths=[LONG_AFTER + 1]),
    ):
        assert np.isfinite(logits).all()
    with pytest.raises(Exception, match=f"past {LONG_AFTER} tokens, run the whole sequence again"):
        run(LONG_AFTER, 1)


def test_the_users_own_tokenizer_files_are_neither_removed_nor_replaced(checkpoint, tmp_path):
    folder = export_llm(tiny_llama(), tmp_path / "out", "none")
    mine = {path.name: path.read_bytes() for path in checkpoint.glob("tokenizer*")}
    for name, content in mine.items():
        (folder / name).write_bytes(content)
    before = contents(export_llm(tiny_llama(), folder, "none"))
    assert mine.items() < before.items() and LLM(folder).generate("a", 3)
    with pytest.raises(
        InputError, match=r"holds tokenizer\.json and tokenizer_config\.json, which no export"
    ):
        export_llm(checkpoint, folder)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["model.onnx", "tokenizer.json", "chat_template.jinja"])
def test_a_file_that_the_user_put_in_the_way_is_kept(checkpoint, earlier, name):
    (earlier / name).write_text("mine")
    before = contents(earlier)
    with pytest.raises(InputError, match=name):
        export_llm(checkpoint, earlier)
    assert contents(earlier) == before


def test_an_earlier_exports_tokenizer_goes_with_it(earlier):
    assert not list(export_llm(tiny_llama(), earlier, "none").glob("tokenizer*"))


def test_an_export_without_a_record_is_replaced_by_its_own_checkpoint(checkpoint, tmp_path):
    folder = Path(shutil.copytree(Path(__file__).parents[1] / "fixtures" / "export_v1", tmp_path / "out"))
    (folder / "logits.npy").unlink()
    (checkpoint / "special_tokens_map.json").write_text("{}")
    for path in checkpoint.glob("*token*"):
        shutil.copy(path, folder)
    fresh = export_llm(checkpoint, tmp_path / "fresh", "none")
    assert contents(export_llm(checkpoint, folder, "none")) == contents(fresh)


def interrupted_export(checkpoint, out, number, target, call):
    """Exports in a process that sends itself a signal at a given call of `target`."""
    program = f"""
import itertools, os, signal, sys, catlass_ep.export._quantize.passes as weights
from catlass_ep._cli.main import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
calls, original = itertools.count(1), {target}
def counted(*arguments):
    if next(calls) == {call}:
        os.kill(os.getpid(), {int(number)})
    return original(*arguments)
{target} = counted
sys.exit(main())
"""
    command = [sys.executable, "-c", program, "export", checkpoint, out, "--quant=w8a8", "--method=rtn"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM])
@pytest.mark.parametrize(
    ("target", "call"), [("weights.round_to_nearest", 5), ("os.replace", 3), ("os.replace", 8)]
)
def test_interrupted_export_leaves_the_earlier_one(checkpoint, earlier, number, target, call):
    before = contents(earlier)
    result = interrupted_export(checkpoint, earlier, number, target, call)
    assert result.returncode == 128 + number and "Traceback" not in result.stderr
    assert contents(earlier) == before


@pytest.mark.parametrize(("target", "call"), [("weights.round_to_nearest", 5), ("os.replace", 3)])
@pytest.mark.slow
def test_interrupted_first_export_leaves_nothing(checkpoint, tmp_path, target, call):
    interrupted_export(checkpoint, tmp_path / "out", signal.SIGINT, target, call)
    assert not (tmp_path / "out").exists()


def test_killed_export_leaves_the_earlier_one(checkpoint, earlier):
    before = contents(earlier)
    assert (
        interrupted_export(checkpoint, earlier, signal.SIGKILL, "weights.round_to_nearest", 5).returncode < 0
    )
    assert before.items() < contents(earlier).items()
    export_llm(checkpoint, earlier)
    assert contents(earlier) == before


def test_export_killed_while_renaming_is_undone_by_the_next(checkpoint, earlier):
    before = contents(earlier)
    interrupted_export(checkpoint, earlier, signal.SIGKILL, "os.replace", 8)
    assert not (earlier / "model.onnx").exists()
    edit_json(checkpoint / "config.json", lambda config: config.update(num_hidden_layers=3))
    with pytest.raises(InputError):
        export_llm(checkpoint, earlier)
    assert contents(earlier) == before


@pytest.mark.parametrize("name", ["export_v1", "export_v1_paged", "export_v2", "export_v3"])
def test_every_released_format_still_runs(name):
    folder = Path(__file__).parents[1] / "fixtures" / name
    expected = np.load(folder / "logits.npy")
    tokens = list(range(len(expected)))
    assert_allclose(LLM(folder, {"compute": "fp32"}).logits(tokens), expected, rtol=0, atol=2e-3)
    # The paged one has a Pad with `axes`, which onnxruntime 1.30 spoils by moving a Transpose past it.
    optimized = name != "export_v1_paged" or ORT_VERSION >= (1, 32)
    stock = Engine(runner_for(open_folder(folder), stock_session(folder / "model.onnx", optimized)))
    assert_allclose(stock.forward(tokens), expected, rtol=0, atol=2e-3)


def test_newer_format_is_refused(earlier):
    model = onnx.load(earlier / "model.onnx", load_external_data=False)
    onnx.helper.set_model_props(model, {"catlass_ep.format_version": "99"})
    (earlier / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match=r"export format 99.*upgrade"):
        LLM(earlier)
