"""SmolLM2, GPT-2 and Granite, against torch and against stock onnxruntime."""

import copy
import json
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from drawings import drawings
from models import SMOLLM_135M, SMOLLM_360M, SMOLVLM, decoded_logits, mean_kl, step, torch_logits
from nodes import stock_session
from numpy.testing import assert_allclose, assert_array_equal
from seeing_models import Seeing, asking, our_prompt

import catlass_ep
from catlass_ep._provider.session import node_records
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.export._quantize.schemes import round_to_nearest

GRANITE, GPT2 = "ibm-granite/granite-3.1-1b-a400m-instruct", "openai-community/gpt2"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def source():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM_135M, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM_135M)


@pytest.fixture(scope="module")
def text(tokenizer):
    return tokenizer(topics["execmodel"][:4000]).input_ids[:300]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return catlass_ep.export.export_llm(SMOLLM_360M, tmp_path_factory.mktemp("smollm-360m"), method="rtn")


def test_answers_with_every_matmul_and_attention_on_this_provider(large):
    llm = catlass_ep.LLM(large)
    assert "Paris" in llm.generate(QUESTION)
    records = node_records(llm._engine.session)
    # Only the choice of rows, and any given embeddings, are left to the CPU provider.
    assert {record.op_type for record in records if not record.runs} == {"Gather", "ScatterND"}
    ran = [record.op_type for record in records if record.runs]
    assert (ran.count("QuantLinear"), ran.count("PagedAttention")) == (4 * 32 + 1, 32)


def run_measured(*arguments):
    """The command's output, and its peak memory."""
    program = (
        "import sys; from catlass_ep._cli.main import main; assert not main(sys.argv[1:]);"
        "print(*[line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line], file=sys.stderr)"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=True
    )
    return json.loads(result.stdout), int(result.stderr.split()[-1]) * 1024


@pytest.mark.slow
@pytest.mark.parametrize(("quant", "least_bytes"), [("w4a8", 7e8), ("none", 2**31)])
def test_granite_streams_through_the_exporter_and_answers(tmp_path, quant, least_bytes):
    written, peak = run_measured(
        "export", GRANITE, tmp_path / "out", "--quant", quant, "--method=rtn", "--json"
    )
    # A layer takes 107 MB of the checkpoint's 2670.
    assert written["bytes"] > least_bytes and peak < 600e6
    llm = catlass_ep.LLM(tmp_path / "out")
    assert "Paris" in llm.generate(QUESTION, 12)
    assert (
        sum(
            record.op_type == "ExpertLinear" and record.runs > 0
            for record in node_records(llm._engine.session)
        )
        == 48
    )
    shutil.rmtree(tmp_path / "out")


@pytest.mark.slow
def test_gpt2_gives_torchs_greedy_text(tmp_path):
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(GPT2),
        transformers.AutoTokenizer.from_pretrained(GPT2),
    )
    prompt = tokenizer("The history of lighthouses", return_tensors="pt").input_ids
    expected = model.generate(prompt, max_new_tokens=40, do_sample=False)[0, prompt.shape[1] :]
    llm = catlass_ep.LLM(catlass_ep.export.export_llm(GPT2, tmp_path, "none"))
    assert len(expected) == 40 and llm.generate("The history of lighthouses", 40) == tokenizer.decode(
        expected
    )


@pytest.mark.memory
@pytest.mark.parametrize("prompt", [QUESTION, topics["execmodel"][:5000]], ids=["short", "long"])
def test_peak_memory_of_generate(large, prompt):
    answer, peak = run_measured("generate", large, "-p", prompt, "-n", "16", "--json")
    cache, size = (
        (answer["prompt_tokens"] + 16) * 32 * 2 * 5 * 64 * 2,
        (large / "model.onnx.data").stat().st_size,
    )
    print(f"peak {peak / 1e6:.0f} MB, model {size / 1e6:.0f} MB, cache {cache / 1e6:.0f} MB")
    assert peak <= 1.3 * size + cache + 150e6


def test_unquantized_logits_match_torch(smollm, source, text):
    error = np.abs(catlass_ep.LLM(smollm("none")).logits(text) - torch_logits(source, text)).max()
    print(f"largest difference {error:.1e}")
    assert error < 1e-3


def test_unquantized_greedy_text_matches_torch(smollm, source, tokenizer):
    llm, request = catlass_ep.LLM(smollm("none")), "Tell me a long story about a lighthouse."
    chat = tokenizer.apply_chat_template([{"role": "user", "content": request}], add_generation_prompt=True)
    prompt = chat["input_ids"]
    expected = source.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[0, len(prompt) :]
    assert llm._engine.tokenizer.encode(request, True, None) == prompt
    assert len(expected) == 32 and list(llm.stream(prompt, 32)) == expected.tolist()
    assert llm.generate(request, 32) == tokenizer.decode(expected)


@pytest.mark.parametrize("quant", ["none", "w4a8"])
def test_decoding_step_by_step_equals_one_prefill(smollm, text, quant):
    llm = catlass_ep.LLM(smollm(quant))
    assert_array_equal(decoded_logits(llm, text[:140], 1), llm.logits(text[:140]))


@pytest.mark.parametrize("quant", ["w4a8", pytest.param("w8a8", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kv_cache", "tolerance"), [pytest.param("fp32", 1e-3, marks=pytest.mark.slow), (None, 2e-2)]
)
def test_stock_onnxruntime_runs_the_export(smollm, text, quant, kv_cache, tolerance):
    folder = smollm(quant, kv_cache)
    session = stock_session(folder / "model.onnx")
    first, past = step(session, [text[:-1]])
    stock = np.concatenate([first[0], step(session, [text[-1:]], past=past)[0][0]])
    ours, divergence = (
        catlass_ep.LLM(folder, {"compute": "fp32"}).logits(text),
        mean_kl(stock, catlass_ep.LLM(folder).logits(text)),
    )
    print(f"largest difference {np.abs(ours - stock).max():.1e}; KL of int8 activations {divergence:.4f}")
    assert_allclose(ours, stock, rtol=0, atol=tolerance)
    assert 0 < divergence < 0.005


@pytest.mark.slow
def test_w8a8_stays_close_to_torch(smollm, source, text):
    exact = torch_logits(source, text)
    divergence = {
        quant: mean_kl(exact, catlass_ep.LLM(smollm(quant)).logits(text)) for quant in ("w8a8", "w4a8")
    }
    print(f"KL from torch {divergence}")
    assert divergence["w8a8"] < 0.01


def test_w4a8_equals_torch_with_the_same_rounded_weights(smollm, source, text):
    rounded = copy.deepcopy(source)
    for name, parameter in rounded.named_parameters():
        if parameter.ndim == 2:
            weight = round_to_nearest(name, parameter.detach().numpy(), Integers(8 if "embed" in name else 4))
            parameter.data = torch.from_numpy(weight.decode(parameter.shape[1], 32)).float()
    found = catlass_ep.LLM(smollm("w4a8", "fp32"), {"compute": "fp32"}).logits(text)
    assert_allclose(found, torch_logits(rounded, text), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_compare_passes_a_healthy_model_and_names_a_faulty_node(smollm):
    def last_column_doubled(*inputs, **attributes):
        y = catlass_ep.custom_ops.quant_linear(*inputs, **attributes)
        y[..., -1] *= 2
        return y

    catlass_ep.register_kernel("QuantLinear", "doubled", last_column_doubled)
    guilty = "model.layers.17.mlp.down_proj"
    result = catlass_ep.compare(smollm("w4a8"), options={f"kernel.node.{guilty}": "doubled"}, tokens=32)
    assert len(result.nodes) == 213 and [node.name for node in result.nodes if not node.passed] == [guilty]


@pytest.mark.slow
def test_smolvlm_answers_about_pictures_as_transformers_does(tmp_path):
    source = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    seeing = Seeing(source, transformers.AutoProcessor.from_pretrained(SMOLVLM))
    llm = catlass_ep.LLM(catlass_ep.export.export_llm(SMOLVLM, tmp_path))
    expected, found = [], []
    for image, question in drawings().values():
        messages = asking(image, question)
        theirs = source.generate(
            **seeing.inputs(messages), max_new_tokens=48, output_logits=True, return_dict_in_generate=True
        )
        ids, inputs = our_prompt(llm, messages)
        tokens = theirs.sequences[0].tolist()
        assert tokens[: len(ids)] == ids
        expected.append(torch.cat(theirs.logits).numpy())
        found.append(llm._engine.forward(tokens[:-1], len(ids) - 1, inputs=inputs))
    divergence = mean_kl(np.concatenate(expected), np.concatenate(found))
    print(f"KL {divergence:.4f} over {sum(map(len, found))} tokens")
    assert divergence <= 0.03
    assert "9.75" in llm.chat(asking(*drawings()["receipt"]), max_new_tokens=48).text
