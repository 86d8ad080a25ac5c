"""Other people's exports and runtimes."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime_genai as genai
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from models import SMOLLM_135M, SMOLLM_360M, genai_config_for_us
from nodes import assert_close, quiet_options, run_ours, stock_session

import catlass_ep
from catlass_ep import _native
from catlass_ep._provider.session import node_records

QUESTION = "What is the capital of France?"


def export_with_genai(model, work):
    # By name, since a mirror of the hub may not list a model's files.
    for file in ("config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config"):
        hf_hub_download(model, f"{file}.json")
    source = Path(hf_hub_download(model, "model.safetensors")).parent
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    extra = ["--extra_options", "hf_token=false", "accuracy_level=4", "block_size=32", "prune_lm_head=true"]
    subprocess.run(
        [*builder, "-i", source, "-o", work / "out", "-c", work / "cache", *extra],
        check=True,
        capture_output=True,
    )
    return work / "out"


@pytest.fixture(scope="module")
def genai_export(tmp_path_factory):
    return export_with_genai(SMOLLM_135M, tmp_path_factory.mktemp("genai"))


def test_llm_opens_a_genai_folder_with_its_heavy_nodes_on_this_provider(genai_export):
    llm = catlass_ep.LLM(genai_export, {"strict": 1})
    assert "Paris" in llm.generate(QUESTION)
    heavy = [
        n
        for n in node_records(llm._engine.session)
        if any(w in n.op_type for w in ("MatMul", "Attention", "Norm", "Quantized"))
    ]
    assert len(heavy) == 243 and all(node.runs for node in heavy)


@pytest.mark.memory
@pytest.mark.slow
def test_stock_weights_are_held_once_by_one_session_or_four(tmp_path):
    # With a smaller model, each session's own overhead would pass for a copy of the weights.
    folder = export_with_genai(SMOLLM_360M, tmp_path)
    program = """
import sys, catlass_ep
def resident():
    return int(open('/proc/self/statm').read().split()[1]) * 4096
start, sessions = resident(), []
for count in (1, 3):
    sessions += [catlass_ep.create_session(sys.argv[1]) for _ in range(count)]
    print(resident() - start)
"""
    output = subprocess.check_output([sys.executable, "-c", program, folder / "model.onnx"])
    one, four = (int(line) / (folder / "model.onnx.data").stat().st_size for line in output.split())
    print(f"resident: {one:.2f} times the file with one session, {four:.2f} with four")
    assert one < 1.4 and four < 1.8


def test_genai_export_in_fp32_matches_the_cpu_provider_at_level_0(genai_export):
    model = onnx.load(genai_export / "model.onnx")
    for attribute in (a for node in model.graph.node for a in node.attribute if a.name == "accuracy_level"):
        attribute.i = 0
    stock, llm = stock_session(model), catlass_ep.LLM(genai_export, {"compute": "fp32"})
    tokens = llm._engine.tokenizer.encode(QUESTION, True, None)
    found, errors = llm.logits(tokens), []
    for length in (1, 20, len(tokens)):
        feeds = {value.name: np.zeros((1, 3, 0, 64), np.float32) for value in stock.get_inputs()}
        feeds |= {"input_ids": np.array([tokens[:length]]), "attention_mask": np.ones((1, length), np.int64)}
        errors.append(np.abs(found[length - 1] - stock.run(["logits"], feeds)[0][0, -1]).max())
    print(f"largest difference {max(errors):.1e}")
    assert max(errors) < 1e-3


@pytest.mark.parametrize("export", ["theirs", "ours"])
def test_genai_runs_on_this_provider(genai_export, smollm, export):
    folder = genai_export if export == "theirs" else smollm("w4a8")
    config = genai_config_for_us(folder)
    config.set_provider_option(catlass_ep.get_ep_name(), "strict", "1")
    record = _native.Record()
    with record:
        model = genai.Model(config)
    llm = catlass_ep.LLM(folder)
    prompt = llm._engine.tokenizer.encode(QUESTION, True, None)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=len(prompt) + 7)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    answer = generator.get_sequence(0)[len(prompt) :]
    assert answer.tolist() == list(llm.stream(prompt, 7)) and "Paris" in genai.Tokenizer(model).decode(answer)
    assert record.read().count('"runs": 7') > 200


@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm(file):
    name = "Xenova/all-MiniLM-L6-v2"
    sentences = ["The cat sat on the mat.", "Quarterly revenue rose by nine percent, beating every forecast."]
    feeds = dict(
        transformers.AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="np")
    )
    (exact,) = stock_session(hf_hub_download(name, "onnx/model.onnx")).run(None, feeds)
    path = hf_hub_download(name, f"onnx/{file}")
    session = catlass_ep.create_session(path, {"kernel.op.MatMul": "auto"}, quiet_options())
    (found,) = run_ours(session, feeds)
    # Each of the 6 layers has 6 products, its attention and 2 norms. The embedding has a norm too.
    # In floats, a layer's products and norms make three groups. In int8, its first three products make one.
    assert sum(bool(node.kernel) for node in node_records(session)) == (25 if file == "model.onnx" else 43)
    if file == "model.onnx":
        assert_close(found, exact, 1e-5)
    else:
        # A last-bit difference flips codes, so each provider is judged by its distance from the float model.
        assert np.linalg.norm(found - exact) < 1.2 * np.linalg.norm(
            stock_session(path).run(None, feeds)[0] - exact
        )


@pytest.mark.slow
def test_plain_torch_export_of_gpt2(tmp_path):
    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

        def forward(self, ids):
            return self.model(ids, use_cache=False).logits

    module, ids = Logits().eval(), torch.arange(1000, 1020)[None]
    torch.onnx.export(module, (ids,), tmp_path / "gpt2.onnx", verbose=False)
    # Each of the 12 layers has 4 products with weights, 2 norms, and attention with 2 products more.
    # A Reshape keeps the head and attention's last product out of any group, so they run on request only.
    on_request = {"kernel.op.Gemm": "auto", "kernel.op.MatMul": "auto"}
    for options, counts in (({}, [36, 24, 25, 12]), (on_request, [48, 25, 25, 12])):
        session = catlass_ep.create_session(tmp_path / "gpt2.onnx", options, quiet_options())
        assert_close(run_ours(session, {"ids": ids.numpy()})[0], module(ids).detach().numpy(), 1e-5)
        ours = [node.op_type for node in node_records(session) if node.kernel or node.fused_into]
        assert [ours.count(op) for op in ("Gemm", "MatMul", "LayerNormalization", "Softmax")] == counts
