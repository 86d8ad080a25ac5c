"""A checkpoint means what transformers takes it to mean."""

import errno
import io
import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import onnxruntime_genai
import pytest
import sentencepiece
import transformers
from families import tiny_model
from models import TEMPLATE, edit_json, tiny_llama, torch_logits
from nodes import RUNS_EXPORTS_WITHOUT_PLUGIN
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, pre_tokenizers

from catlass_ep import LLM, InputError
from catlass_ep._base.files import read_json
from catlass_ep._model.folder import open_folder
from catlass_ep._model.messages import Conversation
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep.export import export_llm

TOKENS = np.random.default_rng(0).integers(0, 256, 60).tolist()
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture
def checkpoint(tiny_checkpoint, tmp_path):
    return Path(shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint"))


def assert_exports_as(source, model, out):
    found = LLM(export_llm(source, out, "none")).logits(TOKENS)
    assert_allclose(found, torch_logits(model, TOKENS), rtol=0, atol=1e-3)


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def add_old_shards(folder):
    tiny_llama(hidden_size=96).save_pretrained(folder / "old", max_shard_size="50KB")
    for path in (folder / "old").glob("model*"):
        path.rename(folder / path.name)


def add_old_index(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone.safetensors"}}')


def name_other_weights(folder):
    shutil.copyfile(folder / "model.safetensors", folder / "chosen.safetensors")
    edit_tensors(folder, lambda tensors: tensors[EMBEDDING].neg_())
    set_fields(transformers_weights="chosen.safetensors")(folder)


def set_fields(**fields):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(fields))


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 175}
CHANGES = {
    "old shards": add_old_shards,
    "an old index": add_old_index,
    "weights that the config names": name_other_weights,
    "only the head of a tied pair": lambda f: edit_tensors(f, lambda t: t.update({HEAD: t.pop(EMBEDDING)})),
    "a tied pair that differs": lambda f: edit_tensors(f, lambda t: t.update({HEAD: -t[EMBEDDING]})),
    "an unknown rotary key": set_fields(rope_scaling=YARN | {"attn_factor": 0.87}),
    "two original contexts": set_fields(rope_scaling=YARN, original_max_position_embeddings=50),
    "the older form of theta": set_fields(rope_parameters=None, rope_theta=500.0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_model_is_the_one_that_transformers_loads(checkpoint, tmp_path, change):
    CHANGES[change](checkpoint)
    assert_exports_as(
        checkpoint, transformers.AutoModelForCausalLM.from_pretrained(checkpoint), tmp_path / "o"
    )


def test_mistral_with_layer_types(tmp_path):
    tiny_model("mistral").save_pretrained(tmp_path)
    set_fields(layer_types=["full_attention", "sliding_attention", "full_attention"])(tmp_path)
    assert_exports_as(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path / "out")


def write_settings(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, **settings}))


def listed_token(folder):
    token = AddedToken("<|tool|>", special=True, normalized=False).__getstate__()
    write_settings(folder, bos_token="<s>", added_tokens_decoder={"258": token})


def sentencepiece_only(folder, **settings):
    (folder / "tokenizer.json").unlink()
    model, lines = io.BytesIO(), iter(topics["execmodel"].splitlines())
    options = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    write_settings(folder, tokenizer_class="LlamaTokenizer", add_bos_token=True, **settings)


def llama_2_not_legacy(folder):
    sentencepiece_only(folder, legacy=True)
    transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))
    write_settings(folder, tokenizer_class="LlamaTokenizer", legacy=False)


def vocabulary_and_merges(folder):
    (folder / "tokenizer.json").unlink()
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\nt h\n")
    write_settings(folder, tokenizer_class="GPT2Tokenizer")


@pytest.mark.parametrize(
    "change", [listed_token, sentencepiece_only, llama_2_not_legacy, vocabulary_and_merges]
)
def test_prompts_get_the_tokens_that_transformers_gives(checkpoint, tmp_path, change):
    change(checkpoint)
    ours = Tokenizer(export_llm(checkpoint, tmp_path / "out", "none"))
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint)
    for text in ("the name", " the  🦊\n", "a<s>the</s> b<|tool|>c<|endoftext|>"):
        assert ours.encode(text, False, None) == theirs.encode(text)
    messages = [{"role": "user", "content": "the name"}]
    assert ours.encode_chat(Conversation(messages)) == theirs.apply_chat_template(messages)["input_ids"]
    assert ours.encode_chat(Conversation(messages))[0] == theirs.bos_token_id


def test_the_stop_tokens_are_the_generation_configs_and_the_tokenizers(checkpoint, tmp_path):
    (checkpoint / "generation_config.json").write_text('{"eos_token_id": [5, 6], "temperature": 0}')
    write_settings(checkpoint, eos_token="<s>")
    assert open_folder(export_llm(checkpoint, tmp_path / "out", "none")).stop_ids == {5, 6, 256}


def test_a_tokenizer_may_be_given(checkpoint, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    assert LLM(export_llm(tiny_llama(), tmp_path / "out", "none", tokenizer=tokenizer)).generate("a", 3)
    with pytest.raises(InputError, match="the tokenizer is a str"):
        export_llm(tiny_llama(), tmp_path / "out", "none", tokenizer="gpt2")


NAMED = {"default": TEMPLATE, "tool_use": "{{ tools | length }} tools. " + TEMPLATE}
RESPONSE_TEMPLATE = {"start_anchor": "assistant:", "fields": {"content": {"content": "text"}}}


@pytest.mark.parametrize("as_files", [False, True])
def test_named_templates_and_the_response_template_survive(checkpoint, tmp_path, as_files):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.chat_template = NAMED
    tokenizer.response_template = RESPONSE_TEMPLATE
    tokenizer.save_pretrained(checkpoint, save_jinja_files=as_files)
    assert (checkpoint / "additional_chat_templates" / "tool_use.jinja").exists() == as_files
    exported = Tokenizer(folder := export_llm(checkpoint, tmp_path / "out", "none"))
    assert exported.template().source == NAMED["default"]
    assert exported.template(has_tools=True).source == NAMED["tool_use"]
    assert read_json(folder / "tokenizer_config.json")["response_template"] == RESPONSE_TEMPLATE
    if RUNS_EXPORTS_WITHOUT_PLUGIN:  # genai opens the graph too
        assert onnxruntime_genai.Tokenizer(onnxruntime_genai.Model(str(folder))).encode("hi").size == 2


def test_a_template_that_only_the_processor_has(checkpoint, tmp_path):
    write_settings(checkpoint, chat_template=None)
    (checkpoint / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    exported = transformers.AutoTokenizer.from_pretrained(export_llm(checkpoint, tmp_path / "out", "none"))
    assert exported.chat_template == TEMPLATE


def test_a_chat_never_says_a_suppressed_token(checkpoint, tmp_path):
    allowed = transformers.AutoTokenizer.from_pretrained(checkpoint).convert_tokens_to_ids("z")
    suppressed = [token for token in range(300) if token != allowed]
    (checkpoint / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    llm = LLM(export_llm(checkpoint, tmp_path / "out", "none"))
    assert llm.chat([{"role": "user", "content": "hi"}], max_new_tokens=5).text == "zzzzz"


def test_a_full_temporary_folder_is_named_and_not_blamed_on_the_config(checkpoint, tmp_path):
    full = mock.patch.object(Path, "write_text", side_effect=OSError(errno.ENOSPC, "No space left"))
    with full, pytest.raises(OSError, match=r"No space left.*catlass-"):
        export_llm(checkpoint, tmp_path / "out", "none")
