"""GGUF files that llama.cpp's own converter and quantizer wrote."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import onnx_ir as ir
import pytest
from gguf_variants import FILES, PROMPT, VARIANTS, rewritten
from numpy.testing import assert_allclose

from catlass_ep import LLM, InputError, compare
from catlass_ep._base.files import read_json
from catlass_ep._model.folder import open_folder
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep.custom_ops._formats.gguf import GGUF_TYPES
from catlass_ep.export import export_llm
from catlass_ep.export._checkpoint.gguf.checkpoint import GgufFile
from catlass_ep.export._checkpoint.gguf.configs import _ARCHITECTURES
from catlass_ep.export._checkpoint.gguf.file import read_gguf
from catlass_ep.export._graph.weights import all_weights

EXPECTED = dict(np.load(FILES / "expected.npz"))
FAMILIES = [name.removesuffix(".logits") for name in EXPECTED if name.endswith(".logits")]
LLAMA_CPP = dict(np.load(FILES / "llama_cpp.npz"))
TOKENS = list(range(5, 205, 3))


def file_of(family):
    return FILES / f"{family.replace(' ', '_')}.gguf"


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_tokens_are_those_of_the_converted_checkpoint(family, tmp_path, capfd):
    folder = export_llm(file_of(family), tmp_path, "none")
    assert "Not used" not in capfd.readouterr().err
    assert_allclose(LLM(folder).logits(TOKENS)[-1], EXPECTED[f"{family}.logits"], rtol=0, atol=1e-3)
    tokenizer, text = Tokenizer(folder), str(EXPECTED["text"])
    assert (tokens := tokenizer.encode(text, False)) == EXPECTED[f"{family}.tokens"].tolist()
    assert tokenizer.decode(tokens) == text
    assert (
        tokenizer.decode(tokenizer.encode("hi"), ["<s>"]).replace("<s> ", "<s>") == "<s>user: hi\nassistant:"
    )


def test_each_architecture_has_a_file():
    assert {read_gguf(file_of(family))[0]["general.architecture"] for family in FAMILIES} == {*_ARCHITECTURES}


def test_a_turn_ends_at_a_token_that_the_file_does_not_name(tmp_path):
    assert open_folder(export_llm(file_of("llama"), tmp_path, "none")).stop_ids == {1, 2}


def exported(fixture, changes, folder):
    return export_llm(rewritten(fixture, changes, folder / "model.gguf"), folder / "out", "none")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_means_what_it_does_to_llama_cpp(variant, tmp_path):
    folder = exported(*VARIANTS[variant], tmp_path)
    logits = LLM(folder, {"threads": 1}).logits(LLAMA_CPP[f"{variant}.input"].tolist())
    # llama.cpp looks Gemma's GELU up in a table of fp16 numbers.
    tolerance = 3e-3 if "gemma" in VARIANTS[variant][0] else 1e-4
    assert_allclose(logits[-1], LLAMA_CPP[f"{variant}.logits"], rtol=0, atol=tolerance)
    assert Tokenizer(folder).encode(PROMPT, False) == LLAMA_CPP[f"{variant}.tokens"].tolist()
    assert open_folder(folder).stop_ids == set(LLAMA_CPP[f"{variant}.ends"])


@pytest.mark.parametrize(
    ("settings", "defaults"),
    [
        ({}, {"temperature": 0}),
        (
            {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.0, "penalty_repeat": 1.05},
            {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.05},
        ),
        ({"top_k": 64}, {"temperature": 0.8, "top_k": 64}),
        ({"temp": 0.0, "top_k": 64, "penalty_repeat": 1.1, "penalty_last_n": 0}, {"temperature": 0}),
    ],
)
def test_the_sampling_that_a_file_recommends(settings, defaults, tmp_path):
    changes = {f"general.sampling.{key}": value for key, value in settings.items()}
    assert LLM(exported("llama", changes, tmp_path))._engine.sampling_defaults == defaults


def test_a_period_of_zero_gives_every_layer_a_window(tmp_path):
    path = rewritten("gemma3", {"attention.sliding_window_pattern": 0}, tmp_path / "model.gguf")
    assert {attention.window for attention in GgufFile(path).decoder()[0].attentions} == {20}


def test_suppressed_tokens_are_kept_and_a_sampler_that_we_lack_is_named(tmp_path, capfd):
    changes = {"tokenizer.ggml.suppress_tokens": [7, 999], "general.sampling.mirostat": 2}
    assert LLM(exported("llama", changes, tmp_path))._engine.sampling_defaults["logit_bias"] == {7: -100}
    assert "general.sampling.mirostat" in capfd.readouterr().err


@pytest.mark.parametrize(("default", "expected"), [("plain", "plain"), (None, "tools"), ("chatml", "tools")])
def test_a_template_for_tools_is_kept_and_may_stand_in(default, expected, tmp_path):
    changes = {"tokenizer.chat_template": default, "tokenizer.chat_template.tool_use": "tools"}
    settings = read_json(exported("llama", changes, tmp_path) / "tokenizer_config.json")
    assert settings["chat_template"] == expected
    assert settings["named_chat_templates"] == {"tool_use": "tools"}


def test_a_template_that_is_only_named_chatml(tmp_path):
    tokenizer = Tokenizer(exported("llama", {"tokenizer.chat_template": "chatml"}, tmp_path))
    prompt = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.encode("hi") == tokenizer.encode(prompt, False)


def test_a_normal_token_that_pads_is_still_shown(tmp_path):
    tokenizer = Tokenizer(exported(*VARIANTS["a padding that is a normal token"], tmp_path))
    assert tokenizer.decode([3]) == "!"


@pytest.mark.parametrize(
    ("fixture", "changes", "message"),
    [
        ("llama", {"general.type": "adapter"}, "general.type .* 'adapter'"),
        ("mixtral", {"expert_group_count": 2}, "expert_group_count .* is 2"),
        ("gemma2", {"rope.freq_base_swa": 50.0}, "rope.freq_base_swa .* is 50"),
        ("gemma3", {"rope.dimension_count_swa": 4}, "rope.dimension_count_swa .* is 4"),
        ("gemma4", {"rope.dimension_count": 8}, "rope.dimension_count .* is 8"),
        ("phi3_longrope", {"rope.scaling.type": "yarn"}, "rope.scaling.type.*'yarn'"),
        ("gemma4", {"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "prepend_scheme .* 'first'"),
        (
            "llama",
            {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": None},
            "has no bos_token_id",
        ),
    ],
)
def test_a_rule_of_llama_cpp_that_we_lack_is_refused(fixture, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        exported(fixture, changes, tmp_path)


def test_an_export_keeps_the_blocks_of_each_type_as_they_are(tmp_path):
    graph = ir.load(export_llm(FILES / "quantized.gguf", tmp_path) / "model.onnx").graph
    kept = {np.sort(value.const_value.numpy().view(np.uint8), None).tobytes() for value in all_weights(graph)}
    tensors = [x for x in read_gguf(FILES / "quantized.gguf").tensors.values() if x.kind in GGUF_TYPES]
    # The rows of queries and keys are reordered.
    assert all(np.sort(tensor.stored(), None).tobytes() in kept for tensor in tensors)
    assert {tensor.kind for tensor in tensors} == GGUF_TYPES.keys() - {"MXFP4"}


def test_a_quantized_file_runs_on_our_kernels_and_says_what_was_rounded(tmp_path, capfd):
    folder = export_llm(FILES / "quantized.gguf", tmp_path)
    assert "those in IQ3_S are rounded to 8 bits" in capfd.readouterr().err
    result = compare(folder, tokens=40)
    assert result.passed and sum(node.op_type == "QuantLinear" for node in result.nodes) > 12


def test_a_split_file_and_one_without_its_ending(tmp_path):
    shutil.copy(file_of("granite"), blob := tmp_path / "sha256-0123")
    for source in (blob, *FILES.glob("split-*")):
        logits = LLM(export_llm(source, tmp_path / "out", "none")).logits(TOKENS)
        assert_allclose(logits[-1], EXPECTED["granite.logits"], rtol=0, atol=1e-3)
    first = Path(shutil.copy(FILES / "split-00001-of-00002.gguf", tmp_path))
    with pytest.raises(InputError, match=r"cannot read .*split-00002"):
        export_llm(first, tmp_path / "out")
    with pytest.raises(InputError, match="one of 2 parts"):
        export_llm(first.rename(tmp_path / "renamed.gguf"), tmp_path / "out")


def with_first_offset(data, offset):
    field = gguf.GGUFReader(file_of("llama")).tensors[0].field
    end = field.offset + sum(part.nbytes for part in field.parts)
    return data[: end - 8] + offset.to_bytes(8, "little") + data[end:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:3000], "cut short"),
        (lambda data: b"", "damaged"),
        (lambda data: with_first_offset(data, 1), "damaged.*starts at byte"),
        (lambda data: with_first_offset(data, 32), "damaged.*starts at byte"),
        (lambda data: b"version https://git-lfs", "no GGUF file"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture.*'mamba'.*qwen35"),
        (lambda data: data.replace(b"smollm", b"unseen"), "pre in the tokenizer.*'unseen'"),
        (lambda data: data.replace(b"1.ffn_up.", b"1.ffn_op."), "do not|has no tensor"),
        (lambda data: data.replace(b"rope_freqs", b"more_freqs"), "does not account for.*more_freqs"),
    ],
)
def test_a_bad_file_is_refused(damage, message, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(damage(file_of("llama").read_bytes()))
    with pytest.raises(InputError, match=message):
        export_llm(tmp_path / "bad.gguf", tmp_path / "out", "none")
