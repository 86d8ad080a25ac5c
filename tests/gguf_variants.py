"""The GGUF fixtures with other settings: one for each rule that llama.cpp applies to a file."""

from pathlib import Path

import gguf
import numpy as np

FILES = Path(__file__).parent / "fixtures" / "gguf"
# It is longer than the fixtures' windows, and spells the tokens that the variants bring in.
PROMPT = (
    "It's the 2026th  naïve test!</s> they'll SEE 日本<|end|>  and<|fim_pad|> the<PRE> other "
    "<|tool_response>\n\n<|start|>thing<|im_end|> in the same test"
)
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 175}


def last_tokens(*texts):
    """Normal tokens in place of the last ones, which no merge of the fixtures makes."""
    return {
        "tokenizer.ggml.tokens": lambda tokens: [*tokens[: -len(texts)], *texts],
        "tokenizer.ggml.token_type": lambda types: [*types[: -len(texts)], *[1] * len(texts)],
    }


def for_each_layer(*tensors):
    return dict.fromkeys(f"blk.{index}.{tensor}" for index in range(3) for tensor in tensors)


# A name, then the fixture and what changes in it. None removes a setting or a tensor.
VARIANTS = {
    "the old key of a linear scaling": ("qwen2", {"rope.scale_linear": 4.0}),
    "a factor without a type": ("llama", {"rope.scaling.factor": 4.0}),
    "both keys of the factor": ("llama", {"rope.scaling.factor": 2.0, "rope.scale_linear": 4.0}),
    "a factor of zero": ("llama", {"rope.scaling.type": "linear", "rope.scaling.factor": 0.0}),
    "a factor of the type none": ("llama", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
    "a factor beside longrope": (
        "phi3_longrope",
        {"rope.scaling.factor": 2.0, "rope.scaling.original_context_length": 20},
    ),
    "a factor beside windows": ("gemma3", {"rope.scaling.type": None}),
    "a magnitude": ("qwen2", {"rope.scaling.attn_factor": 1.3}),
    "a magnitude under yarn": ("llama", {**YARN, "rope.scaling.attn_factor": 1.3}),
    "a magnitude in Gemma's windows": ("gemma3", {"rope.scaling.attn_factor": 1.3}),
    "no magnitude in OLMo's windows": (
        "olmo3",
        {"rope.scaling.attn_factor": 1.3, "attention.sliding_window_pattern": 2, "rope.freq_base_swa": None},
    ),
    "yarn_attn_factor": ("qwen3", {"rope.scaling.yarn_attn_factor": 0.88}),
    "yarn without its original context": ("qwen3", {"rope.scaling.original_context_length": None}),
    "Gemma 2's defaults": (
        "gemma2",
        dict.fromkeys(["attention.sliding_window", "attn_logit_softcapping", "final_logit_softcapping"]),
    ),
    "no cap on Gemma 3's scores": ("gemma3", {"attn_logit_softcapping": 2.0}),
    "a window in LFM2": ("lfm2", {"attention.sliding_window": 20}),
    "Granite without a rotary embedding": ("granite", {"rope.scaling.finetuned": False}),
    "Granite's scales of zero": (
        "granite",
        dict.fromkeys(["attention.scale", "embedding_scale", "residual_scale"], 0.0),
    ),
    "biases only before attention": ("llama", for_each_layer("attn_output.bias")),
    "Qwen2 without biases": ("qwen2", for_each_layer("attn_q.bias", "attn_k.bias", "attn_v.bias")),
    "ends that are typed as normal": ("llama", last_tokens("<|end|>", "<|fim_pad|>", "<PRE>", "<EOT>")),
    "gpt-oss's ends": ("llama", last_tokens("<|end|>", "<|return|>", "<|call|>", "<|start|>")),
    "ends that the file names": (
        "llama",
        {"tokenizer.ggml.eom_token_id": 310, "tokenizer.ggml.fim_sep_token_id": 311},
    ),
    "Gemma 4's ends": (
        "gemma4",
        {
            "tokenizer.ggml.tokens": lambda tokens: [*tokens[:3], "<eos>", "<|tool_response>", *tokens[5:]],
            "tokenizer.ggml.eos_token_id": 3,
        },
    ),
    "Gemma 4 always starts with a token": ("gemma4", {"tokenizer.ggml.add_bos_token": False}),
    "an end after each text": ("mixtral", {"tokenizer.ggml.add_eos_token": True}),
    "a start that is no token": ("mixtral", {"tokenizer.ggml.bos_token_id": 999}),
    "no types of tokens": ("llama", {"tokenizer.ggml.token_type": None}),
    "whole numbers as scores": ("mixtral", {"tokenizer.ggml.scores": lambda scores: list(map(int, scores))}),
    "a padding that is a normal token": ("llama", {"tokenizer.ggml.padding_token_id": 3}),
    "Phi-3 by its name": (
        "mixtral",
        {
            "general.name": "Phi3 mini",
            "tokenizer.ggml.tokens": lambda tokens: [*tokens[:3], "<|endoftext|>", *tokens[4:]],
        },
    ),
}


def as_fp32(tensor):
    return tensor.data.astype(np.float32, casting="safe"), None


def quantized(fixture, kind, folder):
    """Two files: one with every matrix in this type that can be, and one with what those decode to."""
    kind = gguf.GGMLQuantizationType[kind]

    def blocks(tensor):
        is_matrix = tensor.tensor_type == gguf.GGMLQuantizationType.F16 and tensor.data.shape[-1] % 32 == 0
        if not is_matrix:
            return tensor.data, tensor.tensor_type
        return gguf.quantize(tensor.data.astype(np.float32), kind), kind

    def decoded(tensor):
        return gguf.dequantize(*blocks(tensor)).astype(np.float32), None

    return [rewritten(fixture, {}, folder / f"{form.__name__}.gguf", form) for form in (blocks, decoded)]


def rewritten(fixture, changes, target, stored=as_fp32):
    """Writes the changed file with llama.cpp's own library, with fp32 for fp16, and returns its path."""
    reader = gguf.GGUFReader(FILES / f"{fixture}.gguf")
    settings = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    architecture = settings.pop("general.architecture")
    for key, change in changes.items():
        name = key if key.startswith(("general.", "tokenizer.")) else f"{architecture}.{key}"
        settings[name] = change(settings[name]) if callable(change) else change
    writer = gguf.GGUFWriter(target, architecture)
    for key, value in settings.items():
        if value is not None:
            # llama.cpp wants a single whole number unsigned.
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for tensor in reader.tensors:
        if tensor.name not in changes:
            data, kind = stored(tensor)
            writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
