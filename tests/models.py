"""Decoders for the tests, and ways to run them."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import catlass_ep
from catlass_ep._engine.engine import run_to_end
from catlass_ep._engine.sampling import Sampler

SMOLLM_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The tiny Gemma 3 of seeing_models.py, exported with the method rtn.
SEEING_EXPORT = Path(__file__).parent / "fixtures" / "export_v5_vision"
TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def tiny_llama(**changes):
    import torch
    import transformers

    sizes = {"vocab_size": 258, "hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 700}
    other = {"tie_word_embeddings": True, "bos_token_id": 256, "eos_token_id": 257}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**(sizes | heads | other | changes)))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.15)
    return model.eval()


def save_tiny_llama(folder):
    """With a tokenizer that has one token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tiny_llama().save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": TEMPLATE}))
    return folder


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def torch_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def step(session, ids, mask=None, past=None):
    """One plain run of an exported decoder. Returns the logits of every position, and the next `past`."""
    ids = np.asarray(ids, np.int64)
    cache = [value for value in session.get_inputs() if value.name.startswith("past_key_values")]
    if past is None:
        dtype = np.float16 if cache[0].type == "tensor(float16)" else np.float32
        sizes = {"batch_size": len(ids), "past_sequence_length": 0}
        past = {v.name: np.zeros([sizes.get(size, size) for size in v.shape], dtype) for v in cache}
    if mask is None:
        mask = np.ones((len(ids), past[cache[0].name].shape[2] + ids.shape[1]))
    feeds = {"input_ids": ids, "attention_mask": np.asarray(mask, np.int64), "logits_start": np.array([0])}
    logits, *present = session.run(None, feeds | past)
    return logits, {value.name: array for value, array in zip(cache, present, strict=True)}


def mean_kl(reference, logits):
    def log_softmax(x):
        x = x.astype(np.float64) - x.max(axis=-1, keepdims=True)
        return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))

    expected, found = log_softmax(reference), log_softmax(logits)
    return (np.exp(expected) * (expected - found)).sum(axis=-1).mean()


def assert_refused(result, *words):
    """For a result of the `cli` fixture: status 2 and one line with these words."""
    status, out, err = result
    assert (status, out, err.count("\n")) == (2, "", 1), err
    assert all(word in err for word in words), err


def built_by_genai(model, tokenizer_folder, work, precision="fp32"):
    """The folder that onnxruntime-genai's builder makes of a model, or of the one saved in `work`."""
    if model is not None:
        model.save_pretrained(work)
    shutil.copy(tokenizer_folder / "tokenizer.json", work)
    (work / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", precision, "-e", "cpu"]
    paths = ["-i", work, "-o", work / "out", "-c", work / "cache"]
    subprocess.run([*builder, *paths, "--extra_options", "hf_token=false"], check=True, capture_output=True)
    return work / "out"


@functools.cache
def _genai_with_our_provider():
    import onnxruntime_genai as genai

    genai.register_execution_provider_library(catlass_ep.get_ep_name(), catlass_ep.get_library_path())
    return genai


def genai_config_for_us(folder):
    config = _genai_with_our_provider().Config(str(folder))
    config.clear_providers()
    config.append_provider(catlass_ep.get_ep_name())
    return config


def decoded_logits(llm, tokens, first):
    """The logits after a prefill of the `first` tokens, and after each later one as a decode step."""
    rows, forced = [], iter([*tokens[first:], 0])

    def pick(_, logits):
        rows.append(logits.copy())
        return next(forced)

    with mock.patch.object(Sampler, "pick", pick):
        list(llm.stream(tokens[:first], len(tokens) - first + 1, ignore_eos=True))
    return rows


def answered(engine, prompt, params, **named):
    """A request that has run to its end."""
    request = engine.request(prompt, params, **named)
    run_to_end(engine.follow([request]))
    return request


def in_order_of_ending(engine, requests):
    """Runs the requests as one call, and returns their indices."""
    return [index for index, piece in engine.follow(requests) if piece.token is None]
