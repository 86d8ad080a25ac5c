"""What every type of layer is built from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import rms_norm
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._graph.builder import GraphBuilder, dims_of
from catlass_ep.export._layers.interfaces import Interface


@dataclass(frozen=True)
class Parts:
    """The residual stream is kept divided by ``residual_scale``, which only the norms' epsilon notices."""

    builder: GraphBuilder
    tensors: Tensors
    config: DecoderConfig
    interface: Interface

    def layer_name(self, index: int) -> str:
        """As the checkpoint has it, such as model.layers.3."""
        return f"{self.tensors.root}{self.config.names.layers}.{index}"

    def linear(
        self, module: str, x: ir.Value, rows: int, has_bias: bool = False, **epilogue: Any
    ) -> ir.Value:
        """The checkpoint's linear module of this name, with ``rows`` outputs."""
        parent, _, name = module.rpartition(".")
        return self.linears(parent, name, [name], [name], [rows], x, has_bias, **epilogue)

    def linears(
        self,
        parent: str,
        node: str,
        stored: Sequence[str],
        parts: Sequence[str],
        widths: Sequence[int],
        x: ir.Value,
        has_bias: bool,
        **epilogue: Any,
    ) -> ir.Value:
        """One node for projections that share x. A fused matrix is split, so each part has its bits."""
        tensors, k = self.tensors, dims_of(x)[-1]
        modules = dict(
            zip(
                (f"{parent}.{name}" for name in stored),
                widths if len(stored) > 1 else [sum(widths)],
                strict=True,
            )
        )
        matrices = [
            tensors.matrix(module, rows, k, self.config.names.transposed) for module, rows in modules.items()
        ]
        if len(matrices) < len(parts):
            matrices = matrices[0].split([f"{parent}.{part}" for part in parts], widths)
        biases = [tensors.floats(f"{module}.bias", rows) for module, rows in modules.items() if has_bias]
        return self.builder.linear(
            f"{parent}.{node}", x, matrices, np.concatenate(biases) if biases else None, **epilogue
        )

    def add_to_stream(
        self, index: int, half: int, module: str, x: ir.Value, has_bias: bool, stream: ir.Value
    ) -> ir.Value:
        """Adds a linear module's output to the stream. ``half`` is 0 for the mixer, and 1 for the MLP."""
        if not (norm := self.config.names.norms_after[half]):
            return self.linear(module, x, self.config.hidden, has_bias, residual=stream)
        normed = self.norm(
            f"{self.layer_name(index)}.{norm}", self.linear(module, x, self.config.hidden, has_bias)
        )
        return self.builder.stock("Add", f"{module.rpartition('.')[0]}.added", stream, normed)

    def gains(self, module: str, size: int) -> Array:
        return self.tensors.floats(f"{module}.weight", size) + self.config.norm_offset

    def norm(self, name: str, x: ir.Value, factor: float = 1.0) -> ir.Value:
        builder, config = self.builder, self.config
        weight = builder.constant(f"{name}.weight", self.gains(name, config.hidden) * factor)
        epsilon = config.epsilon / config.residual_scale**2
        if not config.layer_norm:
            return builder.ours(rms_norm, name, 1, x=x, weight=weight, epsilon=epsilon)[0]
        bias = builder.constant(f"{name}.bias", self.tensors.floats(f"{name}.bias", config.hidden) * factor)
        return builder.stock("LayerNormalization", name, x, weight, bias, epsilon=epsilon)


class Mixer(ABC):
    """The first half of a layer, which lets tokens see the ones before them. Attention is one type."""

    module = ""  # its name within a layer of the checkpoint, if that is not the name of attention
    # Whether it can be built for Contiguous and for Paged, the two classes of interfaces.py.
    runs_contiguous, runs_paged = True, False
    # Whether calibration knows the derivative of each of its nodes. If not, it runs them in onnxruntime, and
    # gradients pass this half of the layer only along the residual stream.
    has_derivatives = False

    def __init__(self, parts: Parts, index: int) -> None:
        self.parts, self.index, self.layer = parts, index, parts.config.layers[index]
        self.name = f"{parts.layer_name(index)}.{self.module or parts.config.names.attention}"

    @abstractmethod
    def mix(self, x: ir.Value) -> ir.Value:
        """Takes the normed stream, declares the layer's states, and gives a row for each token."""

    @abstractmethod
    def project(self, mixed: ir.Value, stream: ir.Value) -> ir.Value:
        """The new stream. It must treat each token alone, since in the last layer it gets only some."""
