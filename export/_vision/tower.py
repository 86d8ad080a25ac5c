"""What all vision graphs are built from. A *tower* is a stack of encoder layers over an image's patches."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._model.folder import MOST_LAYERS
from catlass_ep._model.graph_names import PATCHES, PLACES
from catlass_ep.custom_ops import rms_norm
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.matrices import Matrix, Repacker
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._families.catalog import VISION
from catlass_ep.export._families.description import (
    DecoderConfig,
    EncoderAttentionSettings,
    Layer,
    MlpSettings,
    Names,
    Rotary,
)
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import ACTIVATIONS
from catlass_ep.export._graph.builder import TOKEN_AXIS, GraphBuilder, dims_of
from catlass_ep.export._layers.decoder import add_layer
from catlass_ep.export._layers.interface import Interface
from catlass_ep.export._layers.parts import Parts

IMAGE_TOKEN_AXIS = "image_tokens"
ROW, COLUMN = 1, 2  # in pair_axes
_ACTIVATIONS = ACTIVATIONS | {"gelu": "gelu_erf"}


def activation_of(fields: ConfigFields, key: str) -> str:
    return _ACTIVATIONS[fields.choice(key, _ACTIVATIONS)]


def layer_stack(
    vision: ConfigFields, names: Names, epsilon: float, *, is_like_llama: bool, activation: str = "hidden_act"
) -> DecoderConfig:
    """Layers like Llama's have RMS norms and a gated MLP. The others are like BERT's, with biases."""
    hidden = vision.count("hidden_size")
    heads = vision.count("num_attention_heads")
    attention = EncoderAttentionSettings(
        heads=heads,
        kv_heads=vision.count("num_key_value_heads", heads),
        head_size=vision.count("head_dim", hidden // heads),
        rotary=None,
        qkv_bias=not is_like_llama,
        out_bias=not is_like_llama,
        causal=False,
    )
    mlp = MlpSettings(
        width=vision.count("intermediate_size"),
        activation=activation_of(vision, activation),
        has_biases=not is_like_llama,
        gated=is_like_llama,
    )
    return DecoderConfig(
        vocabulary=0,
        hidden=hidden,
        layers=(Layer(attention, mlp),) * vision.count("num_hidden_layers", most=MOST_LAYERS),
        context=0,
        epsilon=epsilon,
        tied=False,
        layer_norm=not is_like_llama,
        norm_bias=not is_like_llama,
        names=names,
    )


def axis_frequencies(vision: ConfigFields, size: int) -> Array:
    """Those of a plain rotary embedding that turns ``size`` elements."""
    rope = ConfigFields(vision.where, vision.get("rope_parameters", dict))
    rope.require({"rope_type": "axial"})
    return np.asarray(1 / rope.positive("rope_theta") ** (np.arange(0, size, 2) / size), np.float32)


class _PatchInterface(Interface):
    """Shows a decoder's layers the patches of one image, as one sequence."""

    def __init__(self, builder: GraphBuilder, places: ir.Value, pair_axes: Array | None) -> None:
        self._places = places
        self._pair_axes = pair_axes
        super().__init__(builder, ir.DataType.FLOAT)

    def _add_inputs(self) -> None:
        self.q_lens = self._builder.stock("Shape", "patch_count", self._places, dims=[1], end=1)

    def wanted(self, name: str, x: ir.Value) -> ir.Value:
        return x

    def rotation(self, rotary: Rotary | None) -> dict[str, Any]:
        if rotary is None:
            return {}
        pair_axes = self._builder.constant("pair_axes", self._pair_axes)
        return super().rotation(rotary) | {"places": self._places, "pair_axes": pair_axes}


class Tower:
    """The patches of one token lie side by side, in reading order."""

    def __init__(
        self, builder: GraphBuilder, checkpoint: Checkpoint, tensors: Tensors, repacker: Repacker | None
    ) -> None:
        self.builder = builder
        self.stock = builder.stock
        self.floats = checkpoint.floats
        self._checkpoint = checkpoint
        self._tensors = tensors
        self._repacker = repacker

    def root_of(self, tensor: str) -> str:
        """What comes before this end of a tensor's name. It differs between versions of transformers."""
        for name in self._checkpoint.tensors:
            if re.match(VISION, name) and name.endswith(f".{tensor}"):
                return name.removesuffix(tensor)
        raise InputError(f"{self._checkpoint.name} has no tensor '{tensor}'")

    def patches(self, patch: int, group: int) -> ir.Value:
        """Adds the graph's inputs, and gives a row of pixels for each patch. This comes first."""
        self.patch = patch
        self.group = group
        sizes = (IMAGE_TOKEN_AXIS, group * group)
        pixels = self.builder.input(PATCHES, ir.DataType.FLOAT, *sizes, 3 * patch * patch)
        places = self.builder.input(PLACES, ir.DataType.INT64, *sizes, 2)
        self.places = self.stock("Reshape", "places_of_patches", places, [-1, 2], dims=[TOKEN_AXIS, 2])
        width = dims_of(pixels)[-1]
        return self.stock("Reshape", "pixels_of_patches", pixels, [-1, width], dims=[TOKEN_AXIS, width])

    def embed(
        self, name: str, x: ir.Value, weight: Array, bias: Array | None, positions: ir.Value | None = None
    ) -> ir.Value:
        """``weight`` is [outputs, rows, columns, colours]. It stays in floats, to keep faint detail."""
        rows = weight.reshape(len(weight), -1)
        matrix = Matrix(name, *rows.shape, lambda: Weight(rows), ir.DataType.FLOAT)
        return self.builder.linear(name, x, [matrix], bias, stays_float=True, residual=positions)

    def by_place(self, name: str, by_row: Array, by_column: Array) -> ir.Value:
        """For each patch, the sum of its row's entry in one table and its column's in the other."""
        dims = [TOKEN_AXIS, *by_row.shape[1:]]
        found = []
        for axis, table in enumerate((by_row, by_column)):
            indices = self.stock(
                "Gather", f"{name}.axis_{axis}", self.places, np.int64(axis), dims=[TOKEN_AXIS], axis=1
            )
            found.append(self.stock("Gather", f"{name}.{axis}", table, indices, dims=dims))
        return self.stock("Add", name, *found)

    def layers(
        self,
        root: str,
        config: DecoderConfig,
        x: ir.Value,
        turns: dict[int, Array] | None = None,
        parts_class: type[Parts] = Parts,
    ) -> ir.Value:
        """``turns`` has the rotary frequencies for ROW and for COLUMN, in the order of their pairs."""
        pair_axes = None
        if turns:
            config = config.with_attention(rotary=Rotary(np.concatenate(list(turns.values()))))
            pair_axes = np.concatenate([np.full(len(x), axis, np.int64) for axis, x in turns.items()])
        config = replace(config, names=replace(config.names, roots=(root,)))
        tensors = Tensors(self._checkpoint, config, self._repacker)
        parts = parts_class(
            self.builder, tensors, config, _PatchInterface(self.builder, self.places, pair_axes)
        )
        for index in range(len(config.layers)):
            x = add_layer(parts, index, x)
        return x

    def grouped(self, name: str, x: ir.Value) -> ir.Value:
        """[tokens, patches of a token, width]."""
        sizes = [self.group**2, dims_of(x)[-1]]
        return self.stock("Reshape", f"{name}.grouped", x, [-1, *sizes], dims=[IMAGE_TOKEN_AXIS, *sizes])

    def joined(self, name: str, x: ir.Value, width: int) -> ir.Value:
        """One row of ``width`` for each token."""
        return self.stock("Reshape", f"{name}.joined", x, [-1, width], dims=[IMAGE_TOKEN_AXIS, width])

    def averaged(self, name: str, x: ir.Value) -> ir.Value:
        """For each token, the mean of its patches."""
        dims = [IMAGE_TOKEN_AXIS, dims_of(x)[-1]]
        return self.stock("ReduceMean", name, self.grouped(name, x), [1], dims=dims, keepdims=0)

    def linear(
        self, module: str, x: ir.Value, rows: int, has_bias: bool = False, **epilogue: Any
    ) -> ir.Value:
        matrix = self._tensors.matrix(module, rows, dims_of(x)[-1])
        bias = self.floats(f"{module}.bias", rows) if has_bias else None
        return self.builder.linear(module, x, [matrix], bias, **epilogue)

    def layer_norm(self, module: str, x: ir.Value, epsilon: float) -> ir.Value:
        constants = (self.floats(f"{module}.{part}", dims_of(x)[-1]) for part in ("weight", "bias"))
        return self.stock("LayerNormalization", module, x, *constants, epsilon=epsilon)

    def rms_norm(self, name: str, x: ir.Value, epsilon: float, gains: Array | None = None) -> ir.Value:
        """By default, the gains are those of the module of this name."""
        gains = self.floats(f"{name}.weight", dims_of(x)[-1]) if gains is None else gains
        weight = self.builder.constant(f"{name}.weight", gains)
        return self.builder.ours(rms_norm, name, 1, x=x, weight=weight, epsilon=epsilon)[0]
