"""A small model of each family, with seeded random weights and every option that changes its graph."""

import copy
import re

import safetensors.torch
import torch
import transformers
from models import edit_json

_SIZES = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": None,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 175}
_GEMMA = {"head_dim": 24, "sliding_window": 20, "query_pre_attn_scalar": 20}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "logits_scaling": 6.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
}
_DEEPSEEK = {
    **{
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 24,
    },
    **{
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "first_k_dense_replace": 1,
    },
    **{"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5},
}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    **{"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 24},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_GEMMA4 = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 20, "vocab_size_per_layer_input": 258}
_LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 32}
_GRANITE4 = {
    **_GRANITE,
    "layer_types": ["mamba", "attention", "mamba"],
    **{"mamba_n_heads": 4, "mamba_d_state": 24, "shared_intermediate_size": 48, "intermediate_size": 40},
}
_ALTERNATING = {
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
LONG_AFTER = 40

# A name, then the model type and what its config changes.
FAMILIES = {
    "llama dynamic": (
        "llama",
        {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 20, "head_dim": 24}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24, "rope_parameters": _YARN, "tie_word_embeddings": True}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": (
        "gemma3_text",
        {**_GEMMA, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("phi3", {"sliding_window": 20}),
    "phi3 longrope": (
        "phi3",
        {
            "original_max_position_embeddings": LONG_AFTER,
            "rope_parameters": {
                "rope_type": "longrope",
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
                "long_factor": [1.5, 2.0, 4.0, 8.0, 12.0, 16.0],
            },
        },
    ),
    "gpt2": ("gpt2", {"n_inner": 96, "scale_attn_by_inverse_layer_idx": True}),
    "granite": ("granite", _GRANITE),
    "granitemoe": (
        "granitemoe",
        {**_GRANITE, "num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 40},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 20}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "mlp_only_layers": [1]},
    ),
    "deepseek_v2": (
        "deepseek_v2",
        {**_DEEPSEEK, "q_lora_rank": None, "topk_method": "group_limited_greedy", "attention_bias": True},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        {**_DEEPSEEK, "q_lora_rank": 24, "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        {
            **_QWEN3_5,
            **{"num_experts": 6, "num_experts_per_tok": 2},
            **{"moe_intermediate_size": 32, "shared_expert_intermediate_size": 48},
        },
    ),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA4,
            **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2},
            **{"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
            **{"hidden_size_per_layer_input": 16, "final_logit_softcapping": 4.0},
        },
    ),
    "gemma4 experts": (
        "gemma4_text",
        {
            **_GEMMA4,
            "layer_types": ["sliding_attention", "full_attention", "full_attention"],
            **{"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
            **{"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
        },
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {
            **{"head_dim": 16, "global_head_dim": 32, "sliding_window": 20, "final_logit_softcapping": 4.0},
            **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        },
    ),
    "gpt_oss": (
        "gpt_oss",
        {
            **{"head_dim": 16, "sliding_window": 20, "rope_parameters": {**_YARN, "truncate": False}},
            **{"num_local_experts": 6, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
        },
    ),
    "lfm2": ("lfm2", _LFM2),
    "lfm2_moe": (
        "lfm2_moe",
        {
            **{"layer_types": _LFM2["layer_types"], "conv_bias": True, "num_dense_layers": 1},
            **{"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        },
    ),
    "granite4": (
        "granitemoehybrid",
        {**_GRANITE4, "num_local_experts": 0, "position_embedding_type": "nope"},
    ),
    "granite4 experts": (
        "granitemoehybrid",
        {
            **_GRANITE4,
            **{"num_local_experts": 6, "position_embedding_type": "rope"},
            **{"mamba_n_groups": 2, "mamba_proj_bias": True},
        },
    ),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 20}),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 16,
            "rope_parameters": {
                **{**_YARN, "factor": 14.0, "original_max_position_embeddings": 50},
                **{"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
            },
        },
    ),
    "olmo3": ("olmo3", {**_ALTERNATING, "rope_scaling": _YARN}),
}
# gemma4_unified has no layer that gemma4 lacks.
RECENT = [name for name in list(FAMILIES)[list(FAMILIES).index("qwen3_5") :] if name != "gemma4_unified"]


def randomized(model):
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            is_gain = re.search(r"(norm|\.ln_).*weight$|(scale|scalar)$", name)
            is_offset = re.match("gemma[23]|qwen3_5", model.config.model_type) and "linear_attn" not in name
            tensor.normal_(1.0 if is_gain and not is_offset else 0.0, 0.15)
    return model.eval()


def tiny_config(family, **changes):
    kind, own = FAMILIES[family]
    unknown = {
        "gpt2": ("intermediate_size", "num_key_value_heads"),
        "qwen3_5_moe_text": ("intermediate_size",),
    }
    sizes = {key: x for key, x in _SIZES.items() if key not in unknown.get(kind, ())}
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(sizes | own | changes))


def tiny_model_with_images(family, **changes):
    """The same text part, within a model that also sees images. That is how these families are published."""
    text = tiny_config(family, **changes)
    kind = {"ministral3": "mistral3"}.get(text.model_type, text.model_type.removesuffix("_text"))
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if "qwen" in kind:
        vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}
    if kind == "gemma4_unified":
        vision = {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2, "mm_posemb_size": 4}
    own = {"mm_tokens_per_image": 4} if kind == "gemma3" else {}
    vision |= {"image_size": 28, "patch_size": 14} if own else {}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, **own)
    torch.manual_seed(0)
    return randomized(
        transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    )


def tiny_model(family, **changes):
    torch.manual_seed(0)
    config = tiny_config(family, **changes)
    # Only the plain attention applies Gemma's soft cap.
    return randomized(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def with_mxfp4_experts(model, folder):
    """Gives a saved gpt-oss random experts in the published form, and the model their values."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, k, rows = tensors.pop(name).shape
        blocks = torch.randint(256, (count, rows, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(122, 125, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.state_dict()[name].copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", lambda c: c.update(quantization_config={"quant_method": "mxfp4"}))
