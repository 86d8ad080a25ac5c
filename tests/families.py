"""A small model of each family, with seeded random weights and every option that changes its graph."""

import copy

import torch
import transformers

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
}


def randomized(model):
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            is_gain = ("norm" in name or ".ln_" in name) and name.endswith("weight")
            tensor.normal_(1.0 if is_gain and "gemma" not in model.config.model_type else 0.0, 0.15)
    return model.eval()


def tiny_config(family, **changes):
    kind, own = FAMILIES[family]
    sizes = {
        key: x
        for key, x in _SIZES.items()
        if kind != "gpt2" or key not in ("intermediate_size", "num_key_value_heads")
    }
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(sizes | own | changes))


def tiny_model(family, **changes):
    torch.manual_seed(0)
    config = tiny_config(family, **changes)
    # Only the plain attention applies Gemma's soft cap.
    return randomized(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
