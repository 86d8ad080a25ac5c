"""An adapter that PEFT saved means what PEFT takes it to mean."""

import shutil

import numpy as np
import pytest
import transformers
from families import tiny_model, tiny_model_with_images
from models import edit_json, torch_logits
from numpy.testing import assert_allclose
from peft_adapters import adapted
from safetensors.torch import load_file, save_file

from catlass_ep import LLM, InputError
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep.export import export_llm
from catlass_ep.export._checkpoint.opening import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = np.random.default_rng(0).integers(0, 256, 60).tolist()
ADDED = [258, 259, 260]
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
BOTH_TABLES = ["embed_tokens", "lm_head"]


def assert_exports_as(source, model, folder, tokens=TOKENS):
    found = LLM(export_llm(source, folder / "out", "none"), {"threads": 1}).logits(tokens)
    assert_allclose(found, torch_logits(model, tokens), rtol=0, atol=1e-3)


def assert_merged_from_files_and_memory(model, folder, tokens=TOKENS):
    before = torch_logits(model, tokens)
    for source in (folder / "adapter", model):
        assert_exports_as(source, model, folder, tokens)
    assert np.array_equal(torch_logits(model, tokens), before)


# qwen3's embedding is tied, and qwen2's is not.
ADAPTERS = {
    "plain": ("qwen2", {"target_modules": "all-linear", "lora_alpha": 3}),
    "patterns": (
        "qwen2",
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"^model.layers.1.*q_proj": 1}},
    ),
    "dora and biases": ("qwen2", {"use_dora": True, "bias": "all"}),
    "dora on an embedding": ("gemma2", {"use_dora": True, "target_modules": ["embed_tokens"]}),
    "lora_bias": ("qwen2", {"lora_bias": True}),
    "one of a tied pair": ("qwen3", {"target_modules": ["embed_tokens"]}),
    "both of a tied pair": ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "a saved head": ("qwen3", {"modules_to_save": ["lm_head"]}),
    "saved norms": ("qwen3", {"modules_to_save": ["norm", "layers.1.mlp"]}),
    "gpt2": ("gpt2", {"fan_in_fan_out": True, "target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "mica": ("qwen2", {"init_lora_weights": "mica"}),
    "velora": ("qwen2", {"velora_config": {}}),
    "monteclora": ("qwen2", {"monteclora_config": {}}),
    "experts that are saved one by one": ("mixtral", {"target_modules": "all-linear"}),
    "experts beside shared ones": ("deepseek_v3", {"target_modules": "all-linear"}),
    "only the experts' first matrices": ("lfm2_moe", {"target_parameters": ["experts.gate_up_proj"]}),
    "experts under other names": ("granitemoe", {**EXPERTS, "alpha_pattern": {"experts.down_proj": 2}}),
    "experts that are transposed": ("gpt_oss", EXPERTS),
    "experts beside an MLP": ("gemma4 experts", EXPERTS),
}


RARE = ("mica", "velora", "monteclora", "experts beside shared ones", "experts beside an MLP")


@pytest.mark.parametrize(
    "adapter", [pytest.param(name, marks=[pytest.mark.slow] * (name in RARE)) for name in ADAPTERS]
)
def test_an_adapter_is_merged_from_files_and_from_memory(adapter, tmp_path, capfd):
    family, settings = ADAPTERS[adapter]
    assert_merged_from_files_and_memory(adapted(tiny_model(family), settings, tmp_path), tmp_path)
    assert "Not used" not in capfd.readouterr().err


ADDED_TOKENS = {
    "resized": ("qwen2", {}),
    "resized and tied": ("qwen3", {}),
    "both saved": ("qwen3", {"modules_to_save": BOTH_TABLES}),
    "the embedding saved": ("qwen3", {"modules_to_save": ["embed_tokens"]}),
    "saved and tied": ("qwen3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "an update of the embedding": ("qwen3", {"target_modules": ["embed_tokens"]}),
    "trained tokens": ("qwen2", {"trainable_token_indices": [260, 5, 258]}),
    "trained and tied tokens": ("gemma2", {"trainable_token_indices": ADDED}),
    "other tokens in the head": (
        "qwen3",
        {"trainable_token_indices": {"embed_tokens": ADDED, "lm_head": [7, 259]}},
    ),
}


@pytest.mark.parametrize("adapter", ADDED_TOKENS)
def test_an_adapter_with_added_tokens(adapter, tmp_path):
    family, settings = ADDED_TOKENS[adapter]
    model = adapted(tiny_model(family), settings, tmp_path, 261)
    assert_merged_from_files_and_memory(model, tmp_path, ADDED + TOKENS)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "ministral3", "qwen3_5"])
def test_an_adapter_of_a_model_with_images(family, tmp_path):
    settings = {"target_modules": r".*(q_proj|qkv|down_proj|lm_head)", "alpha_pattern": {"down_proj": 2}}
    if family == "gemma4":
        settings["target_modules"] = r".*language_model.*(q_proj|down_proj)"
    model = adapted(tiny_model_with_images(family, pad_token_id=257), settings, tmp_path)
    assert_merged_from_files_and_memory(model, tmp_path)


def test_an_adapter_of_only_the_text_part(tmp_path):
    tiny_model_with_images("qwen3_5").save_pretrained(tmp_path / "base")
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), {}, tmp_path)
    assert_exports_as(tmp_path / "adapter", model, tmp_path)


def test_an_adapter_of_an_encoder_whose_checkpoint_has_a_root(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, **sizes)).save_pretrained(
        tmp_path / "base"
    )
    base = transformers.BertModel.from_pretrained(tmp_path / "base")
    merged = adapted(base, {"target_modules": ["query"]}, tmp_path).merge_and_unload()
    name = "encoder.layer.0.attention.self.query.weight"
    found = open_checkpoint(tmp_path / "adapter").tensors[f"bert.{name}"].read()
    assert_allclose(found, merged.state_dict()[name], rtol=0, atol=1e-6)


def test_trained_rows_may_be_all_that_is_saved_of_added_tokens(tmp_path):
    base = tiny_model_with_images("gemma3", pad_token_id=257)
    model = adapted(base, {"trainable_token_indices": ADDED}, tmp_path, 261, save_embedding_layers=False)
    assert_exports_as(tmp_path / "adapter", model, tmp_path, ADDED + TOKENS)


def test_an_update_of_the_head_when_only_that_is_stored_of_a_tied_pair(tmp_path):
    base = tiny_model("qwen3")
    model = adapted(base, {"target_modules": ["lm_head"]}, tmp_path, save_embedding_layers=False)
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "base" / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "base" / "model.safetensors")
    assert_exports_as(tmp_path / "adapter", model, tmp_path)


def test_the_adapters_tokenizer_is_used_and_needs_rows_for_its_tokens(tiny_checkpoint, tmp_path):
    shutil.copytree(tiny_checkpoint, tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint)
    model = adapted(base, {}, tmp_path, 259)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_checkpoint)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert Tokenizer(export_llm(tmp_path / "adapter", tmp_path / "out", "none")).encode("<new>", False) == [
        258
    ]
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(InputError, match=r"259 tokens, but lacks their rows.*save_embedding_layers"):
        export_llm(tmp_path / "adapter", tmp_path / "out", "none")


def test_the_base_lies_beside_the_adapter_only_if_its_weights_do(tmp_path):
    model = adapted(tiny_model("qwen2"), {}, tmp_path)
    shutil.copy(tmp_path / "base" / "config.json", tmp_path / "adapter")
    assert_exports_as(tmp_path / "adapter", model, tmp_path)
    shutil.move(tmp_path / "base" / "model.safetensors", tmp_path / "adapter")
    for source in (
        tmp_path / "adapter",
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"),
    ):
        assert_exports_as(source, model, tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init_lora_weights": "pissa"}, "'pissa'.*path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "olora"}, "'olora'"),
        ({"kasa_config": {}}, "kasa_config"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1, 2], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"lora_bias": True, "target_modules": ["o_proj"]}, "lora_bias for .*o_proj"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, settings, message):
    adapted(tiny_model("qwen2"), settings, tmp_path)
    with pytest.raises(InputError, match=message):
        export_llm(tmp_path / "adapter", tmp_path / "out", "none")


@pytest.mark.parametrize(
    "settings", [{"layer_replication": [[0, 2], [1, 3]]}, {"lora_bias": True, "target_modules": ["o_proj"]}]
)
def test_such_an_adapter_is_refused_in_memory_too(tmp_path, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        export_llm(adapted(tiny_model("qwen2"), settings, tmp_path), tmp_path / "out", "none")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_dora": True}, "magnitude_vector"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({"trainable_token_indices": [1, 10**9]}, "1000000001 tokens"),
        ({"trainable_token_indices": [1]}, "does not fit 'model.embed_tokens"),
    ],
)
def test_a_config_that_does_not_fit_the_tensors_is_refused(tmp_path, changes, message):
    adapted(tiny_model("qwen2"), {"trainable_token_indices": [1, 2]}, tmp_path)
    edit_json(tmp_path / "adapter" / "adapter_config.json", lambda config: config.update(changes))
    with pytest.raises(InputError, match=message):
        export_llm(tmp_path / "adapter", tmp_path / "out", "none")


def test_a_setting_that_we_do_not_know_is_named(tmp_path, capfd):
    adapted(tiny_model("qwen2"), {}, tmp_path)
    edit_json(tmp_path / "adapter" / "adapter_config.json", lambda config: config.update(use_newer=True))
    export_llm(tmp_path / "adapter", tmp_path / "out", "none")
    assert "use_newer" in capfd.readouterr().err
