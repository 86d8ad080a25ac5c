"""Models that have a published model's shapes, and seeded random weights. Speed ignores the values."""

import math
from pathlib import Path
from typing import Any

import family_shapes

LLAMA = "Llama-3.2-1B-shapes"
QWEN = "Qwen3.5-0.8B-shapes"
LFM2 = "LFM2-1.2B-shapes"
GPT_OSS = "gpt-oss-20b-shapes"
LARGE_VOCABULARY = "large-vocabulary"

_COMMON = {"max_position_embeddings": 8192, "tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2}
_QWEN_TEXT = {
    **{"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
    **family_shapes.QWEN_ROPE,
}
CONFIGS: dict[str, dict[str, Any]] = {
    LLAMA: {
        **{"model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192},
        **{"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, **_COMMON},
    },
    # onnxruntime-genai's builder takes only the model that also sees images.
    QWEN: {
        **{"model_type": "qwen3_5", "text_config": _QWEN_TEXT | _COMMON, "tie_word_embeddings": True},
        "vision_config": {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 1024},
    },
    LFM2: {
        **{"model_type": "lfm2", "vocab_size": 65536, "hidden_size": 2048, "block_ff_dim": 12288},
        **{"num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14], **_COMMON},
    },
    # Two of its 24 layers: one with a window, and one without. The other sizes are transformers' defaults.
    GPT_OSS: {
        **{"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32, "vocab_size": 16896},
        **{"bos_token_id": 1, "eos_token_id": 2, "architectures": ["GptOssForCausalLM"]},
    },
    # Gemma's vocabulary. The output layer is larger than a CPU's cache, as a real one is.
    LARGE_VOCABULARY: {
        **{"model_type": "llama", "vocab_size": 262144, "hidden_size": 512, "intermediate_size": 1024},
        **{"num_hidden_layers": 2, "num_attention_heads": 4, **_COMMON, "tie_word_embeddings": False},
    },
    **family_shapes.CONFIGS,
}

# A prime, so that the rows of a matrix differ.
_POOL_SIZE = 1_000_003


def save_random(name: str, folder: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIGS[name])
    kind: Any = (
        transformers.AutoModelForImageTextToText if name == QWEN else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        model = kind.from_config(config, dtype=torch.bfloat16)
    if name == GPT_OSS:
        _save_with_mxfp4_experts(model, folder)
        return
    tensors = {key: _random_tensor(key, tensor.shape) for key, tensor in model.state_dict().items()}
    model.load_state_dict(tensors, assign=True)
    if config.tie_word_embeddings:
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    model.save_pretrained(folder)


def _random_tensor(name: str, shape: Any) -> Any:
    import torch

    if len(shape) < 2:
        return torch.full(shape, 0.0 if "bias" in name else 1.0, dtype=torch.bfloat16)
    # A large embedding keeps the tokens apart, so that a router spreads them over all experts.
    deviation = 4.0 if "embed_tokens" in name else 0.02
    # Repeating a pool is far quicker than drawing every weight.
    count = math.prod(shape)
    pool = torch.randn(min(count, _POOL_SIZE)).mul(deviation).bfloat16()
    return pool.repeat(-(-count // len(pool)))[:count].view(shape).clone()


def _save_with_mxfp4_experts(model: Any, folder: Path) -> None:
    """Writes the experts as gpt-oss is published, without ever holding them as floats."""
    import safetensors.torch
    import torch

    tensors = {}
    for name, parameter in model.state_dict().items():
        if name.endswith("_proj"):
            experts, k, rows = parameter.shape
            blocks = (experts, rows, k // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
            # Scales of 2^-9 to 2^-7 make the experts about as large as the other weights.
            tensors[f"{name}_scales"] = torch.randint(118, 121, blocks, dtype=torch.uint8)
        else:
            tensors[name] = _random_tensor(name, parameter.shape)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(folder)
