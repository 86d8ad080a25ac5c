"""Layers whose past has a fixed size: a short convolution, by itself or in front of linear attention."""

from typing import TypeVar

import numpy as np
import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops import causal_conv, gated_norm, linear_attention
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._families.description import LinearAttentionSettings, ShortConvSettings
from catlass_ep.export._layers.parts import Mixer, Parts

_Settings = TypeVar("_Settings", bound=ShortConvSettings)


class _Convolved(Mixer[_Settings]):
    has_derivatives = True

    def _convolve(self, name: str, x: ir.Value, order: Array, **attributes: object) -> ir.Value:
        """``order`` has the checkpoint's channel for each of ours."""
        builder = self.parts.builder
        tensors = self.parts.tensors
        interface = self.parts.interface
        taps = self.settings.taps
        channels = len(order)
        weight = tensors.floats(f"{name}.weight", channels, 1, taps)[order, 0].T.copy()
        bias = None
        if self.settings.conv_bias:
            bias = builder.constant(f"{name}.bias", tensors.floats(f"{name}.bias", channels)[order])
        y, present = builder.ours(
            causal_conv,
            name,
            x=x,
            weight=builder.constant(f"{name}.weight", weight),
            past=interface.recurrent(self.index, "conv", taps - 1, channels, in_place=True),
            bias=bias,
            q_lens=interface.q_lens,
            **attributes,
        )
        interface.present(self.index, "conv", present)
        return y

    def project(self, mixed: ir.Value, stream: ir.Value) -> ir.Value:
        has_bias = self.settings.projection_bias
        return self.parts.add_to_stream(self.index, 0, f"{self.name}.out_proj", mixed, has_bias, stream)


class ShortConv(_Convolved[ShortConvSettings]):
    module = "conv"

    def mix(self, x: ir.Value) -> ir.Value:
        hidden = self.parts.config.hidden
        thirds = self.parts.linear(f"{self.name}.in_proj", x, 3 * hidden, self.settings.projection_bias)
        return self._convolve(f"{self.name}.conv", thirds, np.arange(hidden), gated=1)


class _LinearAttention(_Convolved[LinearAttentionSettings]):
    """One node projects the queries, keys and values, which are convolved, and then the norm's gate."""

    def __init__(self, parts: Parts, index: int, settings: LinearAttentionSettings) -> None:
        super().__init__(parts, index, settings)
        if settings.heads % settings.key_heads:
            raise InputError(
                f"'{self.name}' has {settings.heads} heads, no multiple of its {settings.key_heads} key heads"
            )
        self._keys = settings.key_heads * settings.key_size
        self._values = settings.heads * settings.value_size

    def _attend(self, projected: ir.Value, order: Array, gates: ir.Value, **rest: object) -> ir.Value:
        parts = self.parts
        settings = self.settings
        name = self.name
        decay_factors = -np.exp(parts.tensors.floats(f"{name}.A_log", settings.heads))
        y, present = parts.builder.ours(
            linear_attention,
            name,
            qkv=self._convolve(f"{name}.conv1d", projected, order, activation="silu"),
            gates=gates,
            past=parts.interface.recurrent(
                self.index, "recurrent", settings.heads, settings.key_size, settings.value_size, in_place=True
            ),
            decay_factors=parts.builder.constant(f"{name}.decay_factors", decay_factors),
            step_bias=parts.constant(f"{name}.dt_bias", settings.heads),
            key_heads=settings.key_heads,
            q_lens=parts.interface.q_lens,
            **rest,
        )
        parts.interface.present(self.index, "recurrent", present)
        return y

    def _norm(self, y: ir.Value, projected: ir.Value, gains: Array, gate_first: bool) -> ir.Value:
        builder = self.parts.builder
        name = f"{self.name}.norm"
        operands = {"x": y, "gate": projected, "weight": builder.constant(f"{name}.weight", gains)}
        return builder.ours(
            gated_norm, name, epsilon=self.parts.config.epsilon, gate_first=gate_first, **operands
        )[0]


class GatedDelta(_LinearAttention):
    module = "linear_attn"

    def mix(self, x: ir.Value) -> ir.Value:
        parts = self.parts
        settings = self.settings
        name = self.name
        channels = 2 * self._keys + self._values
        wide = ["in_proj_qkv", "in_proj_z"]
        narrow = ["in_proj_a", "in_proj_b"]
        projected = parts.linears(name, "in_proj", wide, wide, [channels, self._values], x, False)
        gates = parts.linears(name, "gates", narrow, narrow, [settings.heads] * 2, x, False, stays_float=True)
        gains = np.tile(parts.tensors.floats(f"{name}.norm.weight", settings.value_size), (settings.heads, 1))
        y = self._attend(projected, np.arange(channels), gates)
        return self._norm(y, projected, gains, gate_first=False)


class Mamba2(_LinearAttention):
    module = "mamba"

    def mix(self, x: ir.Value) -> ir.Value:
        parts = self.parts
        settings = self.settings
        name = self.name
        ends = np.cumsum([self._values, self._values, self._keys, self._keys, settings.heads])
        whole = parts.projection(f"{name}.in_proj", x, int(ends[-1]), settings.projection_bias)
        gate, values, keys, queries, steps = np.split(np.arange(ends[-1]), ends[:-1])
        qkv = np.concatenate([queries, keys, values])
        wide = [whole.take(f"{name}.in_proj_qkv", qkv), whole.take(f"{name}.in_proj_z", gate)]
        projected = parts.multiply(f"{name}.in_proj", x, wide)
        narrow = [whole.take(f"{name}.in_proj_dt", steps)]
        gates = parts.multiply(f"{name}.gates", x, narrow, stays_float=True)
        skip = parts.constant(f"{name}.D", settings.heads)
        y = self._attend(projected, qkv - len(gate), gates, skip=skip, rule="mamba2")
        gains = parts.tensors.floats(f"{name}.norm.weight", self._values).reshape(settings.key_heads, -1)
        return self._norm(y, projected, gains, gate_first=True)
