import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from models import SMOLLM_135M, assert_refused, edit_json

from catlass_ep import LLM


def test_installed_command_exports_and_generates(tiny_checkpoint, tmp_path):
    command, out = Path(sys.executable).with_name("catlass-ep"), tmp_path / "my model"
    subprocess.run(
        [command, "export", tiny_checkpoint, out, "--quant", "w8a8", "--kv-cache", "fp32"], check=True
    )
    result = subprocess.run(
        [command, "generate", out, "--prompt", "hi", "-n", "9"], capture_output=True, check=True
    )
    assert result.stdout.decode() == LLM(out).generate("hi", 9) + "\n"
    assert b"tokens/s" in result.stderr


@pytest.mark.slow
def test_hub_id_is_exported_once(cli):
    arguments = ("generate", SMOLLM_135M, "-p", "What is the capital of France?", "-n", 12)
    first, second = cli(*arguments), cli(*arguments)
    assert "Paris" in first[1] and first[:2] == second[:2]
    assert "Exported" in first[2] and "Exported" not in second[2]


def test_generate_reads_a_prompt_saved_on_windows(cli, tiny_export, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\ufeffa\r\nb\r\n".encode())))
    settings = ("--json", "-n", 6, "--top-k", 50, "--seed", 3)
    piped, given = (
        json.loads(cli("generate", tiny_export, *more, *settings)[1]) for more in ([], ["-p", "a\nb"])
    )
    assert piped["token_ids"] == given["token_ids"] and piped["prompt_tokens"] == given["prompt_tokens"]


def test_bench(cli, tiny_export):
    arguments = ("bench", tiny_export, "--prefill", 40, "--decode", 4, "--repeats", 2, "-o", "isa=portable")
    result = json.loads(cli(*arguments, "--threads", 1, "--json")[1])
    assert (result["isa"], result["threads"]) == ("portable", 1)
    assert 0 < result["decode_tokens_per_s"]["min"] <= result["decode_tokens_per_s"]["max"]
    assert "prefill 40" in cli(*arguments)[1]


def test_info(cli):
    info = json.loads(cli("info", "--json")[1])
    assert Path(info["library"]).is_file() and info["isa"] == info["isas"][-1]
    text = cli("info")[1]
    assert all(name in text for name in [*info["kernels"], *(option["key"] for option in info["options"])])


def test_bad_input_gets_one_line_and_status_2(cli, tiny_export, tiny_checkpoint, tmp_path):
    assert_refused(cli("generate", tmp_path / "absent", "-p", "a"), "no folder", "absent")
    assert_refused(cli("generate", tiny_checkpoint, "-p", "a"), "catlass-ep export")
    assert_refused(cli("generate", tiny_export, "-p", "a", "-o", "isa_=avx2"), "did you mean 'isa'")
    assert_refused(cli("generate", tiny_export, "-p", "a", "-o", "isa"), "key=value")
    assert_refused(cli("generate", tiny_export, "-p", "a" * 800), "818 tokens", "700")
    assert_refused(cli("generate", tiny_export, "--promt", "a"), "--promt")
    assert_refused(cli("bench", tiny_export, "--prefill", 5000), "5000", "700")
    assert_refused(cli("export", tiny_checkpoint, tmp_path / "out", "--quant", "w2"), "mxfp8, mxfp4, none")
    assert_refused(cli("export", tiny_checkpoint, tiny_export / "model.onnx"), "output folder")
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    assert_refused(cli("export", tmp_path, tmp_path / "out"), "unsupported architecture", "t5")


def test_hub_model_that_cannot_be_had(cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_refused(cli("generate", "no-such/model", "-p", "a"), "no-such/model", "hub")


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda folder: os.truncate(folder / "model.onnx.data", 9000), "model.onnx.data"),
        (lambda folder: (folder / "model.onnx.data").unlink(), "model.onnx.data"),
        (lambda folder: os.truncate(folder / "model.onnx", 900), "model.onnx"),
        (lambda folder: os.truncate(folder / "genai_config.json", 90), "genai_config.json"),
        (lambda folder: os.truncate(folder / "tokenizer.json", 90), "tokenizer.json"),
        (
            lambda f: edit_json(
                f / "genai_config.json", lambda c: c["model"]["decoder"].update(filename="/m")
            ),
            "outside",
        ),
    ],
)
def test_damaged_folder(cli, tiny_export, tmp_path, damage, word):
    damage(Path(shutil.copytree(tiny_export, tmp_path / "copy")))
    assert_refused(cli("generate", tmp_path / "copy", "-p", "a"), word)
