"""The families by model_type."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from catlass_ep._errors import InputError
from catlass_ep.export._families import dense, sparse
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import llama


@dataclass(frozen=True)
class Family:
    architecture: str
    read: Callable[[ConfigFields], DecoderConfig]
    defaults: Mapping[str, Any]  # transformers' own, for fields that a config leaves out


def _family(
    architecture: str, read: Callable[[ConfigFields], DecoderConfig], context: int, **defaults: Any
) -> Family:
    return Family(architecture, read, ({"max_position_embeddings": context} if context else {}) | defaults)


_QWEN = {"sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA3 = {**_GEMMA, "vocab_size": 262208, "rope_theta": 1e6}
_DEEPSEEK = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_DEEPSEEK_V3 = {
    **_DEEPSEEK,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "norm_topk_prob": True,
    "rope_interleave": True,
}

FAMILIES = {
    "llama": _family("LlamaForCausalLM", llama, 2048),
    "mistral": _family(
        "MistralForCausalLM", dense.mistral, 131072, num_key_value_heads=8, sliding_window=4096
    ),
    "qwen2": _family("Qwen2ForCausalLM", dense.qwen2, 32768, **_QWEN),
    "qwen3": _family("Qwen3ForCausalLM", dense.qwen3, 32768, head_dim=128, **_QWEN),
    "gemma2": _family(
        "Gemma2ForCausalLM",
        dense.gemma2,
        8192,
        final_logit_softcapping=30,
        attn_logit_softcapping=50,
        **_GEMMA,
    ),
    "gemma3_text": _family("Gemma3ForCausalLM", dense.gemma3, 131072, **_GEMMA3),
    "gemma3": _family("Gemma3ForConditionalGeneration", dense.gemma3, 131072, **_GEMMA3),
    "phi3": _family(
        "Phi3ForCausalLM", dense.phi3, 4096, rms_norm_eps=1e-5, original_max_position_embeddings=4096
    ),
    "gpt2": _family("GPT2LMHeadModel", dense.gpt2, 0),
    "granite": _family("GraniteForCausalLM", dense.granite, 2048),
    "granitemoe": _family("GraniteMoeForCausalLM", sparse.granite_moe, 2048, num_experts_per_tok=2),
    "mixtral": _family(
        "MixtralForCausalLM",
        sparse.mixtral,
        131072,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        rope_theta=1e6,
        num_experts_per_tok=2,
    ),
    "qwen3_moe": _family(
        "Qwen3MoeForCausalLM", sparse.qwen3_moe, 32768, num_key_value_heads=4, num_experts_per_tok=8, **_QWEN
    ),
    "deepseek_v2": _family(
        "DeepseekV2ForCausalLM",
        sparse.deepseek_v2,
        2048,
        n_shared_experts=2,
        routed_scaling_factor=1,
        **_DEEPSEEK,
    ),
    "deepseek_v3": _family("DeepseekV3ForCausalLM", sparse.deepseek_v3, 4096, **_DEEPSEEK_V3),
}

# Any family's code in transformers may obey these.
_ONLY_VALUES = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "per_layer_config": None,
}


def read_config(name: str, config: dict[str, Any]) -> tuple[DecoderConfig, list[str]]:
    """Also returns the fields that mean nothing to the family, here or in transformers."""
    where, kind = f"the config of {name}", config.get("model_type")
    family = FAMILIES.get(kind) if isinstance(kind, str) else None
    if family is None or config.get("architectures") not in (None, [], [family.architecture]):
        needed = family.architecture if family else f"one of the model types {', '.join(FAMILIES)}"
        raise InputError(
            f"{name} has an unsupported architecture (model_type {kind!r}, architectures "
            f"{config.get('architectures')}); the exporter needs {needed}"
        )
    own = config
    if kind == "gemma3":
        # transformers caps the logits only in the model that has no images.
        own = ConfigFields(where, config).get("text_config", dict) | {"final_logit_softcapping": None}
    defaults = {key: value for key, value in family.defaults.items() if key not in own}
    fields = ConfigFields(where, own | defaults)
    fields.require(_ONLY_VALUES)
    description = family.read(fields)
    return description, [
        key for key in fields.unread() if key in own and key not in ("model_type", "architectures")
    ]
