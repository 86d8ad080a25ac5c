"""Models that have a published model's shapes, and seeded random weights. Speed ignores the values."""

from pathlib import Path
from typing import Any

LLAMA, QWEN, LFM2 = "Llama-3.2-1B-shapes", "Qwen3.5-0.8B-shapes", "LFM2-1.2B-shapes"

_COMMON = {"max_position_embeddings": 8192, "tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 2}
_QWEN_TEXT = {
    **{"vocab_size": 248320, "hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        **{"mrope_section": [11, 11, 10], "mrope_interleaved": True},
    },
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
}


def save_random(name: str, folder: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIGS[name])
    kind: Any = (
        transformers.AutoModelForImageTextToText if name == QWEN else transformers.AutoModelForCausalLM
    )
    kind.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
