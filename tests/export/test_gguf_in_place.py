"""GGUF files that run as they are, from a path or from a hub that the test serves itself."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gguf_variants import FILES, quantized
from local_hub import MAIN
from numpy.testing import assert_allclose, assert_array_equal

from catlass_ep import LLM, InputError, compare, explain
from catlass_ep._base.graph_files import load_with_weights
from catlass_ep._export_cache import cache_entries
from catlass_ep._opening import exported
from catlass_ep.export import export_llm
from catlass_ep.export._graph.weights import all_weights

EXPECTED = dict(np.load(FILES / "expected.npz"))
FAMILIES = [name.removesuffix(".logits").replace(" ", "_") for name in EXPECTED if name.endswith(".logits")]
TOKENS = list(range(5, 205, 3))
EXACT = {"compute": "fp32", "threads": 1}


def last_logits(source):
    return LLM(source, EXACT).logits(TOKENS)[-1]


def assert_is_family(source, family):
    """The cache of keys and values is in fp16."""
    expected = EXPECTED[f"{family}.logits"]
    assert_allclose(last_logits(source), expected, rtol=0, atol=0.01 * np.abs(expected).max())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_file_gives_the_logits_of_its_decoded_weights(family, tmp_path):
    file, decoded = quantized(family, "Q5_0", tmp_path)
    expected = last_logits(export_llm(decoded, tmp_path / "out", "none", kv_cache="fp16", paged=True))
    assert_allclose(last_logits(file), expected, rtol=0, atol=3e-3 * np.abs(expected).max())
    assert explain(file).step_plan


@pytest.mark.parametrize("family", ["llama", "mixtral", "phi3_longrope", "gpt_oss"])
def test_no_matrix_is_copied_and_nothing_is_written_beside_the_file(family, tmp_path):
    (folder := tmp_path / "models").mkdir()
    file = quantized(family, "Q4_1", folder)[0]
    before = sorted(folder.iterdir())
    entry = exported(file)
    assert sorted(folder.iterdir()) == before
    weights = all_weights(load_with_weights(entry / "model.onnx").graph)
    assert {Path(weight.const_value.path) for weight in weights if len(weight.shape) == 3} == {file}
    assert (entry / "model.onnx.data").stat().st_size < 0.1 * file.stat().st_size
    assert [(found.model, found.state) for found in cache_entries()] == [(str(file), "ready")]


def test_a_file_of_floats_a_split_one_and_one_without_its_ending(tmp_path):
    blob = shutil.copy(FILES / "granite.gguf", tmp_path / "sha256-0123")
    for source in (blob, *FILES.glob("split-*")):
        assert_is_family(source, "granite")
    assert len(cache_entries()) == 2


def test_a_file_runs_on_our_kernels_as_its_export_does(tmp_path, capfd):
    file = FILES / "quantized.gguf"
    result = compare(file, tokens=40)
    assert "No kernel reads IQ3_S" in capfd.readouterr().err
    assert result.passed and sum(node.op_type == "QuantLinear" for node in result.nodes) > 12
    expected = last_logits(export_llm(file, tmp_path / "out", "none", kv_cache="fp16"))
    assert_allclose(last_logits(file), expected, rtol=0, atol=0.02 * np.abs(expected).max())


def test_the_commands_take_a_file(cli, tmp_path):
    file = quantized("llama", "Q8_0", tmp_path)[0]
    (prompts := tmp_path / "prompts.txt").write_text("hi\n")
    for command, *arguments in [
        ("generate", "-p", "hi", "-n", 3),
        ("generate", "--prompts", prompts, "--output", tmp_path / "answers.jsonl", "-n", 3),
        ("explain", "--profile"),
        ("bench", "--prefill", 8, "--decode", 2, "--repeats", 1),
    ]:
        assert cli(command, file, *arguments, "--threads", 1)[0] == 0
    assert json.loads((tmp_path / "answers.jsonl").read_text())


def test_even_the_first_run_imports_neither_transformers_nor_torch():
    program = (
        "import sys, catlass_ep; catlass_ep.LLM(sys.argv[1], threads=1).generate('hi', 2);"
        "sys.exit(bool({'torch', 'transformers'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", program, FILES / "qwen3.gguf"], check=True)


def test_a_changed_file_is_read_again_even_if_its_size_and_time_are_the_same(tmp_path):
    file = Path(shutil.copy(FILES / "llama.gguf", tmp_path))
    entry = exported(file)
    before = last_logits(file)
    made = (entry / "model.onnx").stat().st_ctime_ns
    assert (exported(file) / "model.onnx").stat().st_ctime_ns == made
    status = file.stat()
    key = b"layer_norm_rms_epsilon"
    with file.open("r+b") as stream:
        stream.seek(stream.read().index(key) + len(key) + 4)
        stream.write(np.float32(0.5).tobytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    # A server holds on to the entry's path.
    after = last_logits(entry)
    assert np.abs(after - before).max() > 0.01
    assert_array_equal(after, last_logits(shutil.copy(file, tmp_path / "copy.gguf")))
    file.unlink()
    with pytest.raises(InputError, match=r"cannot read .*llama\.gguf"):
        LLM(entry)


OVERWRITE = """
import sys, numpy, catlass_ep
llm = catlass_ep.LLM(sys.argv[1], threads=1, prefix_mb=0)
def results():
    return llm.logits(list(range(50))), llm.generate("hi", 4, ignore_eos=True, temperature=0)
before = results()
open(sys.argv[1], "wb").close()
numpy.testing.assert_equal(results(), before)
"""


@pytest.mark.parametrize("family", ["quantized", "gpt_oss"])
def test_an_open_model_outlives_its_file(family, tmp_path):
    """In a process of its own, since reading past the end of a mapped file is fatal."""
    file = shutil.copy(FILES / f"{family}.gguf", tmp_path)
    subprocess.run([sys.executable, "-c", OVERWRITE, file], check=True)


def test_a_moved_file_runs_from_its_new_place(tmp_path):
    file = Path(shutil.copy(FILES / "llama.gguf", tmp_path))
    (link := tmp_path / "link.gguf").symlink_to(file)
    assert_is_family(link, "llama")
    (folder := tmp_path / "Mes modèles 模型").mkdir()
    moved = file.rename(folder / "LLAMA.GGUF")
    assert_is_family(moved, "llama")
    with pytest.raises(InputError, match=r"there is no file .*link\.gguf"):
        LLM(link)
    link.unlink()
    link.symlink_to(FILES / "qwen2.gguf")
    assert_is_family(link, "qwen2")


def test_parts_of_different_models_are_refused(tmp_path):
    first, second = (Path(shutil.copy(part, tmp_path)) for part in sorted(FILES.glob("split-*")))
    assert_is_family(first, "granite")
    for stranger in (first, FILES / "granite.gguf"):
        shutil.copy(stranger, second)
        with pytest.raises(InputError, match=r"00002-of-00002\.gguf is not part 2 of"):
            LLM(first)


def test_a_folder_outside_the_cache_cannot_read_weights_elsewhere(tmp_path):
    stranger = shutil.copytree(exported(FILES / "llama.gguf"), tmp_path / "downloads" / "model")
    with pytest.raises(InputError, match="is missing"):
        LLM(stranger)


def test_what_is_no_usable_file_is_refused_and_leaves_no_entry(tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes((FILES / "llama.gguf").read_bytes()[:50_000])
    for source, message in [
        (cut, "cut short"),
        (str(tmp_path / "absent.gguf"), "there is no file"),
        (tmp_path, "name one of its GGUF files"),
        (shutil.copy(FILES / "split-00001-of-00002.gguf", tmp_path), r"cannot read .*split-00002"),
    ]:
        with pytest.raises(InputError, match=message):
            LLM(source)
    assert cache_entries() == []


@pytest.fixture
def repository(hub):
    """A hub whose only files are GGUF files."""
    folder = hub.folders[MAIN]
    shutil.rmtree(folder)
    (folder / "Q8_0").mkdir(parents=True)
    for name, fixture in {
        "tiny-Q4_K_M.gguf": "llama",
        "tiny-Q6_K.gguf": "qwen2",
        "tiny-Q6_K_L.gguf": "qwen3",
        "tiny.BF16.gguf": "olmo3",
        "tiny-F16.gguf": "gemma2",
        "mmproj-F16.gguf": "gemma3",
        "tiny-Q2_K.gguf": "lfm2",
        "tiny-UD-Q2_K.gguf": "smollm3",
        "Q8_0/tiny-Q8_0-00001-of-00002.gguf": "split-00001-of-00002",
        "Q8_0/tiny-Q8_0-00002-of-00002.gguf": "split-00002-of-00002",
    }.items():
        shutil.copy(FILES / f"{fixture}.gguf", folder / name)
    return hub


@pytest.mark.parametrize(
    ("wanted", "family", "files"),
    [
        ("q4_k_m", "llama", 1),
        ("Q6_K", "qwen2", 1),
        ("F16", "gemma2", 1),
        ("tiny-Q2_K.gguf", "lfm2", 1),
        ("Q8_0", "granite", 2),
    ],
)
def test_a_hub_id_with_a_type_downloads_only_that_model_and_only_once(repository, wanted, family, files):
    assert_is_family(f"our/tiny-GGUF:{wanted}", family)
    assert len(list(repository.cache.rglob("*.gguf"))) == files
    repository.stop()
    assert_is_family(f"our/tiny-GGUF:{wanted}", family)
    with pytest.raises(InputError, match="did not list the files of our/tiny-GGUF"):
        LLM("our/tiny-GGUF:BF16")


def test_export_and_explain_take_a_hub_id_with_a_type(repository, tmp_path):
    assert_is_family(export_llm("our/tiny-GGUF:Q4_K_M", tmp_path / "out", "none"), "llama")
    assert explain("our/tiny-GGUF:Q4_K_M").step_plan


def test_a_missing_or_ambiguous_type_gets_the_list(repository, tiny_checkpoint):
    listed = "Q8_0, F16, tiny-Q2_K.gguf, Q4_K_M, Q6_K, Q6_K_L, tiny-UD-Q2_K.gguf, BF16$"
    with pytest.raises(InputError, match=f"no GGUF file for 'Q4_K'; it has {listed}"):
        LLM("our/tiny-GGUF:Q4_K")
    with pytest.raises(
        InputError, match=r"several GGUF files for 'Q2_K'.*tiny-Q2_K.gguf, tiny-UD-Q2_K.gguf$"
    ):
        LLM("our/tiny-GGUF:Q2_K")
    for _ in range(2):
        with pytest.raises(InputError, match=f"choose one as in our/tiny-GGUF:Q8_0. It has {listed}"):
            LLM("our/tiny-GGUF")
        # Some such repositories also have the checkpoint's config.
        shutil.copy(tiny_checkpoint / "config.json", repository.folders[MAIN])
    assert not list(repository.cache.rglob("*.gguf"))


def test_a_type_for_a_checkpoint_or_a_gated_model_is_explained(hub):
    with pytest.raises(InputError, match="has no GGUF files; to export its checkpoint, leave out ':Q4_0'"):
        LLM("our/tiny:Q4_0")
    hub.status = 401
    with pytest.raises(InputError, match="hf auth login"):
        LLM("our/tiny:Q4_0")
