"""Attention with grouped heads, as in Llama."""

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import head_norm
from catlass_ep.custom_ops._attention.kv_cache import stored_size
from catlass_ep.export._layers.parts import Mixer


class Attention(Mixer):
    runs_paged = has_derivatives = True

    def mix(self, x: ir.Value) -> ir.Value:
        parts, index, name, own = self.parts, self.index, self.name, self.layer
        builder, config, interface = parts.builder, parts.config, parts.interface
        widths = [heads * config.head_size for heads in (config.heads, config.kv_heads, config.kv_heads)]
        qkv = parts.linears(
            name, "qkv_proj", config.names.qkv, ["q_proj", "k_proj", "v_proj"], widths, x, config.qkv_bias
        )
        if config.head_norms:
            gains = [parts.gains(f"{name}.{norm}", config.head_size) for norm in config.names.head_norms]
            weight = builder.constant(
                f"{name}.qk_norm.weight", np.repeat(gains, [config.heads, config.kv_heads], axis=0)
            )
            qkv = builder.ours(head_norm, f"{name}.qk_norm", x=qkv, weight=weight, epsilon=config.epsilon)[0]
        dims = interface.cache_dims(
            config.kv_heads, stored_size(interface.cache_type.numpy(), config.head_size)
        )
        attended, *present = builder.ours(
            interface.attention,
            name,
            qkv=qkv,
            past_key=interface.past(index, "key", dims),
            past_value=interface.past(index, "value", dims),
            num_heads=config.heads,
            scale=own.scale,
            window=own.window,
            softcap=config.softcap,
            **interface.placement,
            **interface.rotation(own.rotary),
        )
        for kind, value in zip(("key", "value"), present, strict=True):
            interface.present(index, kind, value)
        return attended

    def project(self, mixed: ir.Value, stream: ir.Value) -> ir.Value:
        config = self.parts.config
        module = f"{self.name}.{config.names.attention_out}"
        return self.parts.add_to_stream(self.index, 0, module, mixed, config.out_bias, stream)
