"""Attention with grouped heads, as in Llama."""

from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._model.graph_names import PAGE_SIZE, PAGES
from catlass_ep.custom_ops import gated_activation, head_norm, paged_attention, shared_attention
from catlass_ep.custom_ops._attention.kv_cache import stored_size
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._layers.parts import Mixer, Parts

_CACHES = ("key", "value")


class Attention(Mixer):
    has_derivatives = True

    def __init__(self, parts: Parts, index: int) -> None:
        super().__init__(parts, index)
        self._size, self._heads = self.layer.head_size or parts.config.head_size, parts.config.heads
        self._kv_heads = (
            0 if self.layer.cache_of is not None else self.layer.kv_heads or parts.config.kv_heads
        )

    def mix(self, x: ir.Value) -> ir.Value:
        qkv, gate = (
            self._gated_projections(x) if self.parts.config.output_gate else (self._projections(x), None)
        )
        attended = self._attend(self._normed(qkv))
        if gate is None:
            return attended
        operands = {"gate": gate, "up": attended}
        return self.parts.builder.ours(
            gated_activation, f"{self.name}.gated", activation="sigmoid", **operands
        )[0]

    def _projections(self, x: ir.Value) -> ir.Value:
        parts, stored, has_bias = self.parts, self.parts.config.names.qkv, self.parts.config.qkv_bias
        widths = [heads * self._size for heads in (self._heads, self._kv_heads, self._kv_heads)]
        if not self._kv_heads:
            return parts.linear(f"{self.name}.{stored[0]}", x, widths[0], has_bias)
        stored = (*stored[:2], stored[1]) if self.layer.keys_as_values else stored
        return parts.linears(
            self.name, "qkv_proj", stored, ["q_proj", "k_proj", "v_proj"], widths, x, has_bias
        )

    def _gated_projections(self, x: ir.Value) -> tuple[ir.Value, ir.Value]:
        """In q_proj, each head's query is followed by its gate."""
        parts, config = self.parts, self.parts.config
        both, key, value = (
            parts.projection(f"{self.name}.{module}", x, heads * self._size, config.qkv_bias)
            for module, heads in zip(
                config.names.qkv, (2 * self._heads, self._kv_heads, self._kv_heads), strict=True
            )
        )
        rows = np.arange(both.matrix.rows).reshape(self._heads, 2, self._size)
        query, gate = (
            both.take(f"{self.name}.{name}", rows[:, half].ravel())
            for half, name in enumerate(("q_proj", "gate_proj"))
        )
        return parts.multiply(f"{self.name}.qkv_proj", x, [query, key, value]), parts.multiply(
            f"{self.name}.gate_proj", x, [gate]
        )

    def _normed(self, qkv: ir.Value) -> ir.Value:
        parts, config, size = self.parts, self.parts.config, self._size
        counts = [self._heads, self._kv_heads]
        norms = {
            f"{self.name}.{norm}": n for norm, n in zip(config.names.head_norms, counts, strict=True) if n
        }

        def normed(name: str, x: ir.Value, gains: Array, start: int = 0) -> ir.Value:
            weight = parts.builder.constant(f"{name}.weight", gains)
            return parts.builder.ours(
                head_norm, name, x=x, weight=weight, epsilon=config.epsilon, start=start
            )[0]

        if config.whole_norms:
            for (norm, count), start in zip(norms.items(), (0, self._heads * size), strict=False):
                qkv = normed(norm, qkv, parts.gains(norm, count * size)[None], start)
        if not config.head_norms:
            return qkv
        gains = [np.tile(parts.gains(norm, size), (count, 1)) for norm, count in norms.items()]
        gains.append(np.ones((self._kv_heads * config.value_norm, size), np.float32))
        return normed(f"{self.name}.qk_norm", qkv, np.concatenate(gains))

    def _attend(self, qkv: ir.Value) -> ir.Value:
        builder, config, interface, own = (
            self.parts.builder,
            self.parts.config,
            self.parts.interface,
            self.layer,
        )
        arguments: dict[str, Any] = {
            "num_heads": self._heads,
            "scale": own.scale,
            "window": own.window,
            "softcap": config.softcap,
            "scale_growth": config.scale_growth,
            "growth_period": config.growth_period,
            **interface.placement,
            **interface.rotation(own.rotary),
        }
        if own.cache_of is not None:
            caches = {kind: interface.presented(own.cache_of, kind) for kind in _CACHES}
            return builder.ours(shared_attention, self.name, q=qkv, **caches, **arguments)[0]
        if config.sinks:
            arguments["sinks"] = self.parts.constant(f"{self.name}.sinks", self._heads)
        size = stored_size(interface.cache_type.numpy(), self._size)
        dims: list[int | str] = [PAGES, self._kv_heads, PAGE_SIZE, size]
        caches = {f"past_{kind}": interface.past(self.index, kind, dims, own.window) for kind in _CACHES}
        attended, *present = builder.ours(paged_attention, self.name, qkv=qkv, **caches, **arguments)
        for kind, value in zip(_CACHES, present, strict=True):
            interface.present(self.index, kind, value)
        return attended

    def project(self, mixed: ir.Value, stream: ir.Value) -> ir.Value:
        config = self.parts.config
        module = f"{self.name}.{config.names.attention_out}"
        return self.parts.add_to_stream(self.index, 0, module, mixed, config.out_bias, stream)
