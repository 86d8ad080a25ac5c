"""Each request may bring a LoRA adapter, which runs unmerged beside the one copy of the weights."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import quantized_checkpoints as forms
import torch
import transformers
from families import FAMILIES, tiny_model, tiny_model_with_images
from guessing import check_every_guess
from models import SMOLLM_135M, TEMPLATE, answered, assert_refused, edit_json, mean_kl, torch_logits
from numpy.testing import assert_allclose, assert_array_equal
from peft_adapters import adapted
from safetensors.torch import load_file, save_file

from catlass_ep import LLM, InputError, custom_ops, register_kernel
from catlass_ep._adapters import open_adapter
from catlass_ep._engine.engine import run_to_end
from catlass_ep._engine.params import SamplingParams
from catlass_ep._model.graph_names import LORA_SITES
from catlass_ep.export import export_llm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKENS = np.random.default_rng(0).integers(0, 256, 300).tolist()
PROMPT = TOKENS[:60]
ALL_LINEAR = {"target_modules": "all-linear"}
# PEFT would take an MLP's names for the experts' too. An export rearranges parts of latent attention.
BESIDE_EXPERTS = {"target_modules": ["q_proj", "k_proj", "o_proj"]}
BESIDE_LATENTS = {"target_modules": ["q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"]}
SETTINGS = {
    "gpt2": {**ALL_LINEAR, "fan_in_fan_out": True},
    "granite4": {"target_modules": ["in_proj", "input_linear", "output_linear", "v_proj"]},
    "qwen2": {
        **ALL_LINEAR,
        "use_rslora": True,
        "rank_pattern": {"v_proj": 19},
        "alpha_pattern": {"up_proj": 1},
    },
    "mistral": {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [0, 2]},
    "qwen3": {"target_modules": ["lm_head", "o_proj"]},
    "deepseek_v2": BESIDE_LATENTS,
    "deepseek_v3": BESIDE_LATENTS,
}
QUICK = ["qwen2", "qwen3", "phi3", "gpt2", "qwen3_5", "gemma4"]


def opened(folder, options=None, **settings):
    return LLM(folder, options, threads=1, **settings)


def save_adapter(base, settings, folder):
    return adapted(base, settings, folder, save_embedding_layers=False)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def test_the_logits_are_those_of_peft(family, tmp_path):
    base = tiny_model(family)
    has_experts = any(weight.ndim == 3 and "conv" not in name for name, weight in base.named_parameters())
    settings = SETTINGS.get(family, BESIDE_EXPERTS if has_experts else ALL_LINEAR)
    model = save_adapter(base, settings, tmp_path)
    llm = opened(export_llm(tmp_path / "base", tmp_path / "out", "none"))
    expected = torch_logits(model, PROMPT)
    assert_allclose(llm.logits(PROMPT, adapter=tmp_path / "adapter"), expected, rtol=0, atol=1e-3)
    assert_allclose(llm.logits(PROMPT), torch_logits(base, PROMPT), rtol=0, atol=1e-3)
    # Only the last token gets logits here, so the later nodes have fewer rows than the others.
    (token,) = answered(
        llm._engine,
        PROMPT,
        SamplingParams(1, True, logprobs=0),
        adapter=llm._adapters.get(tmp_path / "adapter"),
    ).logprobs
    assert token.logprob == pytest.approx(torch.tensor(expected[-1]).log_softmax(0).max().item(), abs=1e-3)


def test_an_adapter_of_a_model_with_images(tmp_path):
    model = save_adapter(tiny_model_with_images("gemma3", pad_token_id=257), {}, tmp_path)
    llm = opened(export_llm(tmp_path / "base", tmp_path / "out", "none"))
    assert_allclose(llm.logits(PROMPT, adapter=tmp_path / "adapter"), torch_logits(model, PROMPT), atol=1e-3)


def test_an_export_that_has_balanced_its_weights(tmp_path):
    model = save_adapter(tiny_model("mistral"), ALL_LINEAR, tmp_path)
    expected = torch_logits(model, PROMPT)
    # The same function, from pairs of weights that are far apart. The adapter's factors follow them.
    rows = {
        "q_proj": 2.0**-15,
        "k_proj": 2.0**15,
        "v_proj": 2.0**-20,
        "up_proj": 2.0**-20,
        "input_layernorm": 2.0**20,
    }
    columns = dict.fromkeys(["o_proj", "down_proj"], 2.0**20) | {f"{x}_proj": 2.0**-20 for x in "qkv"}
    for path in (tmp_path / "base" / "model.safetensors", tmp_path / "adapter" / "adapter_model.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name, tensor in tensors.items():
            for module in name.split("."):
                tensor *= 1 if "lora_A" in name else rows.get(module, 1)
                tensor *= 1 if "lora_B" in name else columns.get(module, 1)
        save_file(tensors, path)
    llm = opened(export_llm(tmp_path / "base", tmp_path / "out", "none"))
    assert "row_factors" in llm._engine.session.get_modelmeta().custom_metadata_map[LORA_SITES]
    assert_allclose(llm.logits(PROMPT, adapter=tmp_path / "adapter"), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", ["phi3", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_an_export_that_calibration_has_smoothed(family, tmp_path, monkeypatch):
    monkeypatch.setattr("catlass_ep.export._guesser.learning.wants_guesser", lambda _: False)
    base = tiny_model(family)
    for name, parameter in base.named_parameters():
        if name.endswith("layernorm.weight"):
            parameter.data[::7] *= 3
    model = save_adapter(base, ALL_LINEAR, tmp_path)
    llm = opened(export_llm(tmp_path / "base", tmp_path / "out", "w8a16", kv_cache="fp32"))
    assert "row_factors" in llm._engine.session.get_modelmeta().custom_metadata_map[LORA_SITES]

    def usual_error(source, **adapter):
        """Random layers magnify the rounding of a few tokens tenfold. A wrong factor would spoil all."""
        rows = zip(llm.logits(PROMPT, **adapter), torch_logits(source, PROMPT), strict=True)
        return np.median([relative_error(*pair) for pair in rows])

    error_without = usual_error(base)
    error = usual_error(model, adapter=tmp_path / "adapter")
    assert error < 1.5 * error_without < 0.1


def test_a_checkpoint_that_was_quantized_in_activation_order(tmp_path):
    form = forms.gptq(8, 64, shuffled=True, version=2)
    model = save_adapter(
        forms.save_quantized(tiny_model("phi3"), tmp_path / "gptq", form), ALL_LINEAR, tmp_path
    )
    llm = opened(export_llm(tmp_path / "gptq", tmp_path / "out", "none"))
    expected = torch_logits(model, PROMPT)
    assert relative_error(llm.logits(PROMPT, adapter=tmp_path / "adapter"), expected) < 0.02
    assert relative_error(llm.logits(PROMPT), expected) > 0.2


@pytest.mark.parametrize(("family", "changes"), [("qwen3_5", {"linear_value_head_dim": 32}), ("granite", {})])
def test_a_gguf_file_whose_converter_has_reordered_the_heads(family, changes, tmp_path):
    # The model that tests/fixtures/gguf/write.py converted.
    sizes = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, **changes}
    base = tiny_model(family, **sizes, bos_token_id=None, eos_token_id=None)
    for tensor in base.state_dict().values():
        tensor.copy_((tensor * 8).round() / 8)
    model = save_adapter(base, ALL_LINEAR, tmp_path)
    expected = torch_logits(model, PROMPT)
    file = FIXTURES / "gguf" / f"{family}.gguf"
    llm = opened(export_llm(file, tmp_path / "out", "none"))
    assert_allclose(llm.logits(PROMPT, adapter=tmp_path / "adapter"), expected, atol=1e-3)
    # The file itself runs with an fp16 cache.
    in_place = opened(file, {"compute": "fp32"}).logits(PROMPT, adapter=tmp_path / "adapter")
    assert relative_error(in_place, expected) < 0.01


@pytest.mark.slow
def test_a_real_model_loses_no_more_with_an_adapter_than_without(tmp_path, monkeypatch):
    monkeypatch.setattr("catlass_ep.export._guesser.learning.wants_guesser", lambda _: False)
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM_135M, dtype=torch.float32)
    model = adapted(base, {**ALL_LINEAR, "r": 16, "lora_alpha": 4}, tmp_path)
    llm = LLM(export_llm(SMOLLM_135M, tmp_path / "out"))
    tokens = llm._engine.tokenizer.encode(json.__doc__, False)[:256]
    plain = torch_logits(base, tokens)
    expected = torch_logits(model, tokens)
    loss = mean_kl(expected, llm.logits(tokens, adapter=tmp_path / "adapter"))
    loss_without = mean_kl(plain, llm.logits(tokens))
    effect = mean_kl(expected, plain)
    print(f"KL: {loss:.3f} with the adapter and {loss_without:.3f} without; its effect is {effect:.3f}")
    assert loss < 1.5 * loss_without < effect


@pytest.fixture(scope="module")
def adapters(tiny_adapters):
    return [*tiny_adapters, None]


@pytest.fixture(scope="module")
def export(tiny_checkpoint, tmp_path_factory):
    return export_llm(tiny_checkpoint, tmp_path_factory.mktemp("base"), method="rtn")


def test_a_mixed_batch_gives_each_request_its_own_bits(export, adapters, isa, steps, monkeypatch):
    check_every_guess(monkeypatch)
    engine = LLM(export, {"isa": isa}, threads=2)._engine
    loras = [open_adapter(engine, source) for source in adapters]
    cases = [(TOKENS[:length], lora) for length in (3, 290, 20) for lora in loras]
    params = SamplingParams(12, True, logprobs=0)
    together = [engine.request(prompt, params, adapter=lora) for prompt, lora in cases]
    run_to_end(engine.follow(together))
    assert max(len({span.adapter for span in spans}) for spans in steps) == 4
    alone = [answered(engine, prompt, params, owner=None, adapter=lora) for prompt, lora in cases]
    assert [request.logprobs for request in together] == [request.logprobs for request in alone]
    assert len({tuple(request.tokens) for request in together[:4]}) == 4


def test_guesses_and_step_plans_keep_the_bits(export, adapters, steps, monkeypatch):
    check_every_guess(monkeypatch)
    llm = opened(export)
    prompt = TOKENS[:4] * 5
    answer = list(llm.stream(prompt, 40, True, adapter=adapters[0]))
    assert any(span.guesses for spans in steps for span in spans)
    assert llm._engine.client.scheduler.caches.plan.counts()["runs"] > 10
    logits = llm.logits(prompt + answer, adapter=adapters[0])
    assert logits[len(prompt) - 1 : -1].argmax(axis=1).tolist() == answer
    lora = llm._adapters.get(adapters[0])
    assert_array_equal(llm._engine.forward(prompt + answer, as_decode_steps=True, adapter=lora), logits)


@pytest.mark.parametrize("kernel", ["basic", "gemv", "splitk", "reference"])
def test_every_kernel_of_ours_applies_an_adapter(export, adapters, kernel):
    expected = opened(export, {"compute": "fp32"}).logits(PROMPT, adapter=adapters[0])
    llm = opened(export, {"compute": "fp32", "kernel.op.QuantLinear": kernel})
    assert_allclose(llm.logits(PROMPT, adapter=adapters[0]), expected, rtol=0, atol=5e-3)


def test_an_adapter_is_part_of_the_cache_key(export, adapters, tmp_path):
    copy = shutil.copytree(adapters[0], tmp_path / "copy")
    sources = [adapters[0], None, adapters[1], copy, None]
    for has_restarted in (False, True):
        engine = opened(export, prompt_cache=tmp_path / "prompts")._engine
        requests = [
            answered(engine, TOKENS * 2, SamplingParams(1), adapter=open_adapter(engine, x)) for x in sources
        ]
        engine.client.scheduler.transfers.writer.wait()
        assert [request.reused for request in requests] == [512 if has_restarted else 0] * 3 + [599] * 2


def test_every_method_takes_an_adapter(export, adapters):
    llm = opened(export)
    alone = [llm.generate("Hi", 8, adapter=source) for source in adapters]
    assert len(set(alone)) == 4
    assert llm.generate(["Hi"] * 4, 8, adapter=adapters) == alone
    assert llm.generate(["Hi"] * 2, 8, adapter=str(adapters[1])) == [alone[1]] * 2
    with ThreadPoolExecutor(4) as pool:
        messages = [{"role": "user", "content": "Hi"}]
        chats = pool.map(lambda source: llm.chat(messages, max_new_tokens=8, adapter=source), adapters)
        assert [chat.text.strip() for chat in chats] == [text.strip() for text in alone]
    assert llm.score("Hi", ["!"], adapter=adapters[0]) != llm.score("Hi", ["!"])
    with pytest.raises(InputError, match="lists 4 adapters, but there are 1 prompts"):
        llm.generate("Hi", adapter=adapters)
    with pytest.raises(InputError, match="adapter is a int"):
        llm.logits([1], adapter=3)


def test_an_adapter_that_is_saved_again_is_read_again(export, adapters, tmp_path):
    llm = opened(export)
    for source in adapters[:2]:
        folder = shutil.copytree(source, tmp_path / "adapter", dirs_exist_ok=True)
        assert_array_equal(llm.logits(PROMPT, adapter=folder), llm.logits(PROMPT, adapter=source))
        assert llm._adapters.get(folder) is llm._adapters.get(folder)


def test_a_chat_template_that_only_the_adapter_has_is_named(export, adapters, tmp_path, capsys):
    copy = shutil.copytree(adapters[0], tmp_path / "copy")
    for template, is_named in [(TEMPLATE, False), (f"Pirate! {TEMPLATE}", True)]:
        (copy / "chat_template.jinja").write_text(template)
        opened(export).logits([1], adapter=copy)
        assert ("another chat template" in capsys.readouterr().err) == is_named


def test_a_draft_leaves_an_adapters_tokens(export, adapters, steps, monkeypatch):
    check_every_guess(monkeypatch)
    expected = list(opened(export).stream(PROMPT, 20, True, speculate=False, adapter=adapters[0]))
    assert list(opened(export, draft=export).stream(PROMPT, 20, True, adapter=adapters[0])) == expected
    assert any(span.guesses and span.adapter for spans in steps for span in spans)


def test_guesses_beside_recurrent_layers_keep_the_bits(tmp_path, steps, monkeypatch):
    check_every_guess(monkeypatch)
    save_adapter(tiny_model("qwen3_5"), ALL_LINEAR, tmp_path)
    export = export_llm(tmp_path / "base", tmp_path / "out", method="rtn")
    engine = opened(export, draft=export)._engine
    loras = [None, open_adapter(engine, tmp_path / "adapter")]
    together = [engine.request(PROMPT, SamplingParams(12, True, logprobs=0), adapter=x) for x in loras]
    run_to_end(engine.follow(together))
    assert any(span.guesses and span.adapter for spans in steps for span in spans)
    plain = SamplingParams(12, True, speculate=False, logprobs=0)
    alone = [answered(engine, PROMPT, plain, owner=None, adapter=lora) for lora in loras]
    assert [request.logprobs for request in together] == [request.logprobs for request in alone]
    assert alone[0].tokens != alone[1].tokens


@pytest.mark.slow
def test_the_command_takes_an_adapter_without_torch(export, adapters, tmp_path, cli):
    expected = opened(export).generate("Hi", 8, adapter=adapters[0])
    flags = ["generate", export, "--threads", "1", "-n", "8", "--adapter", adapters[0]]
    code = (
        "import sys; from catlass_ep._cli.main import main; main(sys.argv[1:]); "
        "assert not {'torch', 'transformers', 'peft'} & sys.modules.keys()"
    )
    for more in (["-p", "Hi"], ["--chat"]):
        command = [sys.executable, "-c", code, *flags, "--json", *more]
        output = subprocess.run(command, input=b"Hi\n", stdout=subprocess.PIPE, check=True).stdout
        assert json.loads(output)["text"].strip() == expected.strip()
    (tmp_path / "prompts.txt").write_text("Hi\n")
    job = ["--prompts", tmp_path / "prompts.txt", "--output", tmp_path / "answers.jsonl"]
    assert cli(*flags, *job)[0] == 0
    assert json.loads((tmp_path / "answers.jsonl").read_text())["text"] == expected
    assert_refused(cli(*flags[:-1], adapters[1], *job), "model")


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen2", {"use_dora": True}, "uses DoRA"),
        ("qwen2", {"lora_bias": True}, "has a lora_bias"),
        ("qwen2", {"bias": "all"}, r"replaces '.*\.bias'"),
        ("qwen2", {"modules_to_save": ["lm_head"]}, "replaces 'lm_head.weight'"),
        ("qwen2", {"target_modules": ["embed_tokens"]}, "changes the embedding"),
        (
            "qwen2",
            {"target_modules": ["lm_head"]},
            "holds all of 'lm_head.weight'.*save_embedding_layers=False",
        ),
        ("qwen2", {"trainable_token_indices": [1]}, "replaces 'embed_tokens.weight'"),
        ("mixtral", ALL_LINEAR, "changes '.*experts.*', which is no plain linear layer"),
        ("deepseek_v2", {"target_modules": ["o_proj"]}, "changes '.*o_proj.weight', which is no plain"),
    ],
)
def test_an_adapter_that_can_only_be_merged_is_refused(family, settings, message, tmp_path):
    adapted(tiny_model(family), settings, tmp_path)
    llm = opened(export_llm(tmp_path / "base", tmp_path / "out", "none"))
    with pytest.raises(InputError, match=f"{message}.*merge it: catlass-ep export"):
        llm.logits([1], adapter=tmp_path / "adapter")


def with_sites(export, folder, change):
    """A copy of an export, whose record for adapters is changed."""
    (path,) = shutil.copytree(export, folder).glob("paged-*.onnx")
    graph = onnx.load(path, load_external_data=False)
    (entry,) = (entry for entry in graph.metadata_props if entry.key == LORA_SITES)
    sites = json.loads(entry.value)
    change(sites)
    entry.value = json.dumps(sites)
    path.write_bytes(graph.SerializeToString())
    return folder


def test_an_adapter_of_another_model_is_refused(export, adapters, tmp_path):
    adapted(tiny_model("qwen2", num_hidden_layers=2), {}, tmp_path)
    with pytest.raises(InputError, match=r"is for another model: its '.*q_proj.weight' has shape \[64, 64\]"):
        opened(export).logits([1], adapter=tmp_path / "adapter")
    llm = opened(
        with_sites(export, tmp_path / "named", lambda sites: sites.update(base="maker/Tiny-Instruct"))
    )
    copy = shutil.copytree(adapters[0], tmp_path / "copy")
    for base in ("unsloth/tiny-instruct-unsloth-bnb-4bit", "/home/someone/model", None):
        edit_json(
            copy / "adapter_config.json",
            lambda config, base=base: config.update(base_model_name_or_path=base),
        )
        llm.logits([1], adapter=copy)
    edit_json(
        copy / "adapter_config.json", lambda config: config.update(base_model_name_or_path="maker/Tiny")
    )
    with pytest.raises(InputError, match="was trained on maker/Tiny, but this model is maker/Tiny-Instruct"):
        llm.logits([1], adapter=copy)


def test_a_damaged_adapter_is_refused(export, adapters, tmp_path):
    llm = opened(export)
    path = shutil.copytree(adapters[0], tmp_path / "copy") / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    first = min(tensors)
    for damaged in (tensors[first] * np.nan, tensors[first][:1], tensors[first][0], None):
        save_file({name: x for name, x in (tensors | {first: damaged}).items() if x is not None}, path)
        with pytest.raises(InputError, match=r"is damaged at 'layers.0.mlp.down_proj.weight'"):
            llm.logits([1], adapter=path.parent)
    path.write_bytes(path.read_bytes()[:-1])
    for source, message in [
        (path.parent, "is damaged"),
        (export, "no adapter_config.json"),
        ("no such", "no folder"),
    ]:
        with pytest.raises(InputError, match=message):
            llm.logits([1], adapter=source)


@pytest.mark.parametrize(
    "change",
    [
        lambda node: node.update(column_factors="AAAAAA=="),
        lambda node: node.update(column_order="/38AAA=="),
        lambda node: node.update(column_order="AAAAAA=="),
        lambda node: node["weights"][0].update(rows=[[0, 1]]),
        lambda node: node["weights"][0].update(rows="all"),
    ],
)
def test_a_damaged_record_in_the_export_is_an_error(export, adapters, tmp_path, change):
    llm = opened(with_sites(export, tmp_path / "model", lambda sites: change(sites["nodes"][0])))
    with pytest.raises(InputError, match=f"{LORA_SITES}|qkv_proj"):
        llm.logits([1], adapter=adapters[0])
    assert_array_equal(llm.logits(PROMPT), opened(export).logits(PROMPT))


def test_a_model_that_would_ignore_an_adapter_refuses_it(export, adapters):
    for source in (FIXTURES / "export_v4", export / "model.onnx"):
        with pytest.raises(InputError, match="takes no adapters; that needs a new export"):
            opened(source).logits([1], adapter=adapters[0])
    register_kernel("QuantLinear", "in_numpy", custom_ops.quant_linear)
    node = "model.layers.1.mlp.down_proj"
    for kernel in ("cpu_ep", "in_numpy"):
        with pytest.raises(InputError, match=f"needs one of our kernels for the node '{node}'"):
            opened(export, {f"kernel.node.{node}": kernel}).logits([1], adapter=adapters[0])
