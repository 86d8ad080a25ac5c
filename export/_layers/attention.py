"""Attention with grouped heads, as in Llama."""

from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._model.graph_names import PAGE_SIZE, PAGES
from catlass_ep.custom_ops import (
    encoder_attention,
    gated_activation,
    head_norm,
    paged_attention,
    shared_attention,
)
from catlass_ep.custom_ops._attention.kv_cache import stored_size
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._families.description import AttentionSettings, EncoderAttentionSettings
from catlass_ep.export._layers.parts import Mixer

_CACHES = ("key", "value")


class Attention(Mixer[AttentionSettings]):
    has_derivatives = True

    @property
    def _kv_heads(self) -> int:
        """The KV heads that this layer computes. There are none if it reads another layer's cache."""
        return self.settings.kv_heads if self.settings.cache_of is None else 0

    def mix(self, x: ir.Value) -> ir.Value:
        if not self.settings.output_gate:
            return self._attend(self._normed(self._projections(x)))
        qkv, gate = self._gated_projections(x)
        attended = self._attend(self._normed(qkv))
        name = f"{self.name}.gated"
        return self.parts.builder.ours(gated_activation, name, gate=gate, up=attended, activation="sigmoid")[
            0
        ]

    def _projections(self, x: ir.Value) -> ir.Value:
        settings = self.settings
        stored = self.parts.config.names.qkv
        widths = [heads * settings.head_size for heads in (settings.heads, self._kv_heads, self._kv_heads)]
        if not self._kv_heads:
            return self.parts.linear(f"{self.name}.{stored[0]}", x, widths[0], settings.qkv_bias)
        if settings.keys_as_values:
            stored = (stored[0], stored[1], stored[1])
        pieces = ["q_proj", "k_proj", "v_proj"]
        return self.parts.linears(self.name, "qkv_proj", stored, pieces, widths, x, settings.qkv_bias)

    def _gated_projections(self, x: ir.Value) -> tuple[ir.Value, ir.Value]:
        """In q_proj, each head's query is followed by its gate."""
        parts = self.parts
        settings = self.settings
        counts = (2 * settings.heads, self._kv_heads, self._kv_heads)
        both, key, value = (
            parts.projection(f"{self.name}.{module}", x, heads * settings.head_size, settings.qkv_bias)
            for module, heads in zip(parts.config.names.qkv, counts, strict=True)
        )
        rows = np.arange(both.matrix.rows).reshape(settings.heads, 2, settings.head_size)
        query = both.take(f"{self.name}.q_proj", rows[:, 0].ravel())
        gate = both.take(f"{self.name}.gate_proj", rows[:, 1].ravel())
        qkv = parts.multiply(f"{self.name}.qkv_proj", x, [query, key, value])
        return qkv, parts.multiply(f"{self.name}.gate_proj", x, [gate])

    def _normed(self, qkv: ir.Value) -> ir.Value:
        settings = self.settings
        size = settings.head_size
        query_norm, key_norm = (f"{self.name}.{norm}" for norm in self.parts.config.names.head_norms)
        if settings.whole_norms:
            queries = settings.heads * size
            qkv = self._norm(query_norm, qkv, self.parts.gains(query_norm, queries)[None])
            qkv = self._norm(key_norm, qkv, self.parts.gains(key_norm, self._kv_heads * size)[None], queries)
        if not settings.head_norms:
            return qkv
        gains = [self.parts.gains(query_norm, size)] * settings.heads
        if self._kv_heads:
            gains += [self.parts.gains(key_norm, size)] * self._kv_heads
        if settings.value_norm:
            gains += [np.ones(size, np.float32)] * self._kv_heads
        return self._norm(f"{self.name}.qk_norm", qkv, np.stack(gains))

    def _norm(self, name: str, x: ir.Value, gains: Array, start: int = 0) -> ir.Value:
        builder = self.parts.builder
        weight = builder.constant(f"{name}.weight", gains)
        return builder.ours(
            head_norm, name, x=x, weight=weight, epsilon=self.parts.config.epsilon, start=start
        )[0]

    def _attend(self, qkv: ir.Value) -> ir.Value:
        builder = self.parts.builder
        interface = self.parts.interface
        settings = self.settings
        arguments: dict[str, Any] = {
            "num_heads": settings.heads,
            "scale": settings.scale,
            "window": settings.window,
            "softcap": settings.softcap,
            "scale_growth": settings.scale_growth,
            "growth_period": settings.growth_period,
            **interface.placement,
            **interface.rotation(settings.rotary),
        }
        if settings.cache_of is not None:
            caches = {kind: interface.presented(settings.cache_of, kind) for kind in _CACHES}
            return builder.ours(shared_attention, self.name, q=qkv, **caches, **arguments)[0]
        if settings.sinks:
            arguments["sinks"] = self.parts.constant(f"{self.name}.sinks", settings.heads)
        size = stored_size(interface.cache_type.numpy(), settings.head_size)
        dims: list[int | str] = [PAGES, settings.kv_heads, PAGE_SIZE, size]
        caches = {f"past_{kind}": interface.past(self.index, kind, dims, settings.window) for kind in _CACHES}
        attended, *present = builder.ours(paged_attention, self.name, qkv=qkv, **caches, **arguments)
        for kind, value in zip(_CACHES, present, strict=True):
            interface.present(self.index, kind, value)
        return attended

    def project(self, mixed: ir.Value, stream: ir.Value) -> ir.Value:
        module = f"{self.name}.{self.parts.config.names.attention_out}"
        return self.parts.add_to_stream(self.index, 0, module, mixed, self.settings.out_bias, stream)


class EncoderAttention(Attention):
    settings: EncoderAttentionSettings

    def _attend(self, qkv: ir.Value) -> ir.Value:
        interface = self.parts.interface
        settings = self.settings
        rotation = interface.rotation(settings.rotary)
        # No encoder has interleaved pairs.
        rotation.pop("rotary_interleaved", None)
        return self.parts.builder.ours(
            encoder_attention,
            self.name,
            qkv=qkv,
            q_lens=interface.q_lens,
            num_heads=settings.heads,
            scale=settings.scale,
            kv_heads=settings.kv_heads,
            causal=int(settings.causal),
            window=settings.window,
            **rotation,
        )[0]
