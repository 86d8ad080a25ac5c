"""What a GGUF file can say of its layers, and a config of transformers cannot."""

import functools
from dataclasses import replace

from catlass_ep.export._checkpoint.gguf.configs import Settings
from catlass_ep.export._families.description import AttentionSettings, DecoderConfig, Rotary


def with_layer_settings(config: DecoderConfig, file: Settings) -> DecoderConfig:
    config = _with_rotary_factors(config, file)
    if file.architecture == "granite" and not file.flag("rope.scaling.finetuned", True):
        # For Granite, this key turns the rotary embedding on and off.
        config = config.with_attention(rotary=None)
    if file.architecture == "lfm2":
        config = config.with_attention(window=file.count_or_zero("attention.sliding_window"))
    # llama.cpp takes these biases with or without one on the output, in any family.
    qkv_bias = any(file.layers_with("attn_q.bias") + file.layers_with("attn_qkv.bias"))
    return config.with_attention(qkv_bias=qkv_bias)


def _with_rotary_factors(config: DecoderConfig, file: Settings) -> DecoderConfig:
    magnitude = file.positive("rope.scaling.attn_factor", 1.0)
    divisors = file.tensors.get("rope_freqs.weight")

    # Layers that share a rotary embedding go on sharing it, so that the graph holds its table once.
    @functools.cache
    def changed(rotary: Rotary | None, has_window: bool) -> Rotary | None:
        if rotary is None or (has_window and file.architecture == "olmo2"):
            return rotary
        if divisors and not has_window:
            rotary = replace(rotary, frequencies=rotary.frequencies / divisors.floats())
        return rotary if magnitude == 1 else replace(rotary, scale=rotary.scale * magnitude)

    for index, layer in enumerate(config.layers):
        if isinstance(layer.mixer, AttentionSettings):
            rotary = changed(layer.mixer.rotary, bool(layer.mixer.window))
            config = config.with_attention([index], rotary=rotary)
    return config
