"""A published model's widths for each family that we export, with few layers. shapes.py adds the weights."""

from typing import Any

# The layers that are kept have the published mix of kinds, as nearly as so few can. A prompt skips most of
# its last layer, so there are at least two.


def _cut(model_type: str, layers: tuple[int, int], vocabulary: int, **fields: Any) -> dict[str, Any]:
    """``layers`` is how many are kept, of how many. The output layer keeps its share of the weights."""
    kept, published = layers
    size = round(vocabulary * kept / published / 256) * 256
    tokens = {"vocab_size": size, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    common = {"model_type": model_type, "num_hidden_layers": kept, "max_position_embeddings": 8192}
    return common | tokens | fields


def _widths(hidden: int, mlp: int | None, heads: int, kv_heads: int) -> dict[str, Any]:
    widths = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return widths | ({"intermediate_size": mlp} if mlp else {})


def _experts(key: str, count: int, chosen: int, width: int | None = None) -> dict[str, Any]:
    return {key: count, "num_experts_per_tok": chosen} | ({"moe_intermediate_size": width} if width else {})


_SLIDING = "sliding_attention"
_FULL = "full_attention"
_LINEAR = "linear_attention"
QWEN_ROPE = {
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        **{"mrope_section": [11, 11, 10], "mrope_interleaved": True},
    }
}
_DEEPSEEK = {
    **_widths(2048, 10944, 16, 16),
    **{"q_lora_rank": None, "n_shared_experts": 2, "n_group": 1, "topk_group": 1},
    **_experts("n_routed_experts", 32, 6, 1408),
    "first_k_dense_replace": 0,
}

# A mixture whose name says so has only some of the published experts, so that its files stay small.
_MODELS = {
    "Llama-3.2-1B": _cut("llama", (3, 16), 128256, **_widths(2048, 8192, 32, 8), tie_word_embeddings=True),
    "SmolLM3-3B": _cut("smollm3", (4, 36), 128256, **_widths(2048, 11008, 16, 4)),
    "Mistral-7B": _cut("mistral", (2, 32), 32768, **_widths(4096, 14336, 32, 8), sliding_window=None),
    "Ministral-3-3B": _cut(
        "ministral3", (2, 26), 131072, **_widths(3072, 9216, 32, 8), tie_word_embeddings=True
    )
    | {"max_position_embeddings": 262144},
    "Qwen2.5-0.5B": _cut("qwen2", (10, 24), 151936, **_widths(896, 4864, 14, 2), tie_word_embeddings=True),
    "Qwen3-0.6B": _cut("qwen3", (10, 28), 151936, **_widths(1024, 3072, 16, 8), tie_word_embeddings=True),
    "Qwen3.5-0.8B": _cut(
        "qwen3_5_text",
        (8, 24),
        248320,
        **_widths(1024, 3584, 8, 2),
        **QWEN_ROPE,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    ),
    "Gemma-2-2B": _cut("gemma2", (2, 26), 256000, **_widths(2304, 9216, 8, 4)),
    "Gemma-3-1B": _cut("gemma3_text", (6, 26), 262144, **_widths(1152, 6912, 4, 1), sliding_window=512),
    "Gemma-4-E2B": _cut(
        "gemma4_text",
        (5, 35),
        262144,
        **_widths(1536, 6144, 8, 1),
        layer_types=[_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
        num_kv_shared_layers=3,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
        vocab_size_per_layer_input=37376,
    ),
    "Phi-3-mini": _cut("phi3", (2, 32), 32064, **_widths(3072, 8192, 32, 32), sliding_window=2047),
    "OLMo-3-7B": _cut(
        "olmo3", (2, 32), 100278, **_widths(4096, 11008, 32, 32), layer_types=[_SLIDING, _FULL]
    ),
    # Its table of positions is a weight, so the context is no longer than the long prompt needs.
    "GPT-2-large": _cut(
        "gpt2",
        (8, 36),
        50257,
        hidden_size=1280,
        num_attention_heads=20,
        max_position_embeddings=2304,
        n_ctx=2304,
    ),
    "Granite-3.3-2B": _cut("granite", (3, 40), 49159, **_widths(2048, 8192, 32, 8), tie_word_embeddings=True),
    "Granite-4.0-H-Micro": _cut(
        "granitemoehybrid",
        (4, 40),
        100352,
        **_widths(2048, 8192, 32, 8),
        **_experts("num_local_experts", 0, 0),
        layer_types=["mamba", "mamba", "attention", "mamba"],
        mamba_n_heads=64,
        mamba_d_state=128,
        shared_intermediate_size=8192,
        position_embedding_type="nope",
        tie_word_embeddings=True,
    ),
    "LFM2-1.2B": _cut(
        "lfm2", (3, 16), 65536, **_widths(2048, 12288, 32, 8), layer_types=["conv", _FULL, "conv"]
    ),
    "Granite-3.1-1B-A400M": _cut(
        "granitemoe",
        (8, 24),
        49155,
        **_widths(1024, 512, 16, 8),
        **_experts("num_local_experts", 32, 8),
        tie_word_embeddings=True,
    ),
    "LFM2-8B-A1B, 16 experts": _cut(
        "lfm2_moe",
        (3, 24),
        65536,
        **_widths(2048, 7168, 32, 8),
        **_experts("num_experts", 16, 4, 1792),
        layer_types=["conv", _FULL, "conv"],
        num_dense_layers=0,
    ),
    "Qwen3-30B-A3B, 64 experts": _cut(
        "qwen3_moe",
        (2, 48),
        151936,
        **_widths(2048, 6144, 32, 4),
        **_experts("num_experts", 64, 8, 768),
        head_dim=128,
    ),
    "Qwen3.5-35B-A3B, 64 experts": _cut(
        "qwen3_5_moe_text",
        (3, 40),
        248320,
        **_widths(2048, None, 16, 2),
        **_experts("num_experts", 64, 8, 512),
        **QWEN_ROPE,
        layer_types=[_LINEAR, _LINEAR, _FULL],
    ),
    "Gemma-4-26B-A4B, 32 experts": _cut(
        "gemma4_text",
        (2, 30),
        262144,
        **_widths(2816, 2112, 16, 8),
        **{"enable_moe_block": True, "num_experts": 32, "top_k_experts": 8, "moe_intermediate_size": 704},
        layer_types=[_SLIDING, _FULL],
        sliding_window=1024,
        attention_k_eq_v=True,
        num_global_key_value_heads=2,
        hidden_size_per_layer_input=0,
        final_logit_softcapping=30.0,
    ),
    "Mixtral-8x7B, 3 experts": _cut(
        "mixtral", (2, 32), 32000, **_widths(4096, 14336, 32, 8), **_experts("num_local_experts", 3, 2)
    ),
    "DeepSeek-V2-Lite, 32 experts": _cut("deepseek_v2", (2, 27), 102400, **_DEEPSEEK),
    "Moonlight-16B-A3B, 32 experts": _cut("deepseek_v3", (2, 27), 163840, **_DEEPSEEK),
}
# By the names of their folders.
TITLES = {f"{title.partition(',')[0]}-cut": title for title in _MODELS}
CONFIGS = {name: _MODELS[title] for name, title in TITLES.items()}
