"""What every type of layer is built from."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import rms_norm
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._checkpoint.matrices import Matrix
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._graph.builder import GraphBuilder, dims_of
from catlass_ep.export._layers.interface import Interface

_Settings = TypeVar("_Settings")


@dataclass(frozen=True)
class Projection:
    matrix: Matrix
    bias: Array | None

    def take(self, name: str, rows: Array) -> "Projection":
        return Projection(self.matrix.take(name, rows), None if self.bias is None else self.bias[rows])


@dataclass(frozen=True)
class Parts:
    """Adds the checkpoint's modules to the graph.

    The stream is kept divided by ``residual_scale``. A norm cancels that factor, but for its epsilon.
    """

    builder: GraphBuilder
    tensors: Tensors
    config: DecoderConfig
    interface: Interface

    def layer_name(self, index: int) -> str:
        """The layer's name in the checkpoint, such as model.layers.3."""
        return self.config.layers[index].name or f"{self.tensors.root}{self.config.names.layers}.{index}"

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
        """One node for projections that share x. A fused matrix is split, so its parts can differ in bits."""
        sizes = widths if len(stored) > 1 else [sum(widths)]
        found = [
            self.projection(f"{parent}.{name}", x, n, has_bias) for name, n in zip(stored, sizes, strict=True)
        ]
        if len(found) < len(parts):
            pieces = np.split(np.arange(sum(widths)), np.cumsum(widths)[:-1])
            found = [
                found[0].take(f"{parent}.{part}", rows) for part, rows in zip(parts, pieces, strict=True)
            ]
        return self.multiply(f"{parent}.{node}", x, found, **epilogue)

    def projection(self, module: str, x: ir.Value, rows: int, has_bias: bool = False) -> Projection:
        matrix = self.tensors.matrix(module, rows, dims_of(x)[-1], self.config.names.transposed)
        return Projection(matrix, self.tensors.floats(f"{module}.bias", rows) if has_bias else None)

    def multiply(
        self, name: str, x: ir.Value, projections: Sequence[Projection], **epilogue: Any
    ) -> ir.Value:
        biases = [part.bias for part in projections if part.bias is not None]
        matrices = [part.matrix for part in projections]
        return self.builder.linear(name, x, matrices, np.concatenate(biases) if biases else None, **epilogue)

    def look_up(self, name: str, table: Matrix, scale: float) -> ir.Value:
        """The table's row for each token."""
        x = self.builder.embedding(name, self.interface.ids, table)
        return x if scale == 1 else self.builder.stock("Mul", f"{table.name}.scaled", x, scale)

    def constant(self, name: str, *shape: int) -> ir.Value:
        """The checkpoint's tensor of this name."""
        return self.builder.constant(name, self.tensors.floats(name, *shape))

    def read_stream(self, index: int, half: int, stream: ir.Value) -> ir.Value:
        """The input of one half of a layer. ``half`` is 0 for the mixer, and 1 for the MLP."""
        names = self.config.names
        norm = names.norms_before[half]
        if not norm or (names.embedding_norm and index == 0 and half == 0):
            return stream
        return self.norm(f"{self.layer_name(index)}.{norm}", stream)

    def add_to_stream(
        self, index: int, half: int, module: str, x: ir.Value, has_bias: bool, stream: ir.Value
    ) -> ir.Value:
        """Adds a linear module's output to the stream."""
        norm = self.config.names.norms_after[half]
        if not norm:
            return self.linear(module, x, self.config.hidden, has_bias, residual=stream)
        projected = self.linear(module, x, self.config.hidden, has_bias)
        normed = self.norm(f"{self.layer_name(index)}.{norm}", projected)
        return self.builder.stock("Add", f"{module.rpartition('.')[0]}.added", stream, normed)

    def gains(self, module: str, size: int) -> Array:
        return self.tensors.floats(f"{module}.weight", size) + self.config.norm_offset

    def norm(self, name: str, x: ir.Value, factor: float | Array = 1.0) -> ir.Value:
        builder = self.builder
        config = self.config
        weight = builder.constant(f"{name}.weight", self.gains(name, config.hidden) * factor)
        epsilon = config.epsilon / config.residual_scale**2
        if not config.layer_norm:
            return builder.ours(rms_norm, name, 1, x=x, weight=weight, epsilon=epsilon)[0]
        if not config.norm_bias:
            return builder.stock("LayerNormalization", name, x, weight, epsilon=epsilon)
        bias = builder.constant(f"{name}.bias", self.tensors.floats(f"{name}.bias", config.hidden) * factor)
        return builder.stock("LayerNormalization", name, x, weight, bias, epsilon=epsilon)


class Mixer(ABC, Generic[_Settings]):
    """The first half of a layer, which lets tokens see the ones before them. Attention is one type."""

    module = ""  # the mixer's name within a layer of the checkpoint, if not attention's
    # Whether calibration knows the derivative of each of its nodes. If not, it runs them in onnxruntime, and
    # gradients pass this half of the layer only along the residual stream.
    has_derivatives = False

    def __init__(self, parts: Parts, index: int, settings: _Settings) -> None:
        self.parts = parts
        self.index = index
        self.settings = settings
        self.name = f"{parts.layer_name(index)}.{self.module or parts.config.names.attention}"

    @abstractmethod
    def mix(self, x: ir.Value) -> ir.Value:
        """Takes the normed stream, [tokens, hidden], and gives a row for each token. Declares any states."""

    @abstractmethod
    def project(self, mixed: ir.Value, stream: ir.Value) -> ir.Value:
        """Gives the new stream. Each token must be treated alone, since the last layer passes only some."""
