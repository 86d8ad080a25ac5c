"""--quant and --method of `generate` and `serve`."""

import pytest
from gguf_variants import FILES
from local_hub import hub  # noqa: F401 (a fixture)
from models import assert_refused
from test_several_models import catalog_for

from catlass_ep._export_cache import cache_entries
from catlass_ep.export import export_llm

pytestmark = pytest.mark.usefixtures("hub")
FLAGS = ("--quant", "w8a8-token", "--method", "rtn")


def weights_in(folder):
    return (folder / "model.onnx.data").read_bytes()


def test_each_choice_is_exported_once_and_kept_apart(cli, tiny_checkpoint, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("hi\n")
    assert "Exported" in cli("generate", "some/model", "--prompts", prompts, "-n", 2, *FLAGS)[2]
    status, _, notes = cli("generate", "some/model", "-p", "hi", "-n", 2, *FLAGS)
    assert status == 0 and "Exported" not in notes
    catalog_for("some/model", "--method", "rtn")
    catalog_for("some/model", *FLAGS)
    assert [(entry.model, entry.kind) for entry in cache_entries()] == [
        ("some/model", "rotated+rtn"),
        ("some/model", "w8a8-token+rtn"),
    ]
    for entry, quant in zip(cache_entries(), ["rotated", "w8a8-token"], strict=True):
        expected = export_llm(tiny_checkpoint, tmp_path / quant, quant, method="rtn")
        assert weights_in(entry.path) == weights_in(expected)


@pytest.mark.parametrize("command", [("generate", "-p", "hi"), ("serve", "--port", 0)])
def test_a_flag_that_is_wrong_or_would_do_nothing_is_refused(command, cli, tiny_export):
    assert_refused(cli(*command, "some/model", "--quant", "Q4_K_M"), "quant", "w4a8")
    assert_refused(cli(*command, "some/model", "--method", "../fast"), "method", "rtn")
    for model in (tiny_export, FILES / "llama.gguf", "some/model-GGUF:Q4_0"):
        assert_refused(cli(*command, model, "--method", "rtn"), "--method says how to export")
    assert cache_entries() == []
