"""Builds a decoder's float graph from a checkpoint. Its weights are read only when something needs them."""

from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from catlass_ep._errors import InputError
from catlass_ep.custom_ops import cached_attention, quant_embedding, quant_linear, rms_norm
from catlass_ep.custom_ops._definition import IR_VERSION, Op
from catlass_ep.custom_ops._linear import PART_SUFFIXES
from catlass_ep.export._checkpoint import Checkpoint
from catlass_ep.export._llama import DecoderConfig
from catlass_ep.export._store import add_initializer

CACHE_TYPES = {"fp32": ir.DataType.FLOAT, "fp16": ir.DataType.FLOAT16}
_EXAMPLE_TOKENS = 16


class DecoderBuilder:
    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig, kv_cache: str) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._cache_type = CACHE_TYPES[kv_cache]
        self._used: set[str] = set()
        self._graph = ir.Graph([], [], nodes=[], name="decoder")
        self._ids = self._input("input_ids", ir.DataType.INT64, "batch_size", "sequence_length")
        self._mask = self._input("attention_mask", ir.DataType.INT64, "batch_size", "total_sequence_length")
        self._frequencies = self._constant("rotary_frequencies", config.frequencies)
        # An initializer that is also an input is an optional input with a default.
        self._logits_start = self._constant("logits_start", np.array([-1]))
        self._slice_end = self._constant("slice_end", np.array([np.iinfo(np.int64).max]))
        self._slice_axis = self._constant("slice_axis", np.array([1]))

    def build(self) -> ir.Model:
        config = self._config
        table = self._weight("model.embed_tokens", config.vocabulary, config.hidden)
        x = self._add(quant_embedding, "model.embed_tokens", ids=self._ids, k=config.hidden, weight=table)[0]
        for index in range(config.layers):
            x = self._layer(index, x)
        head = table if config.tied else self._weight("lm_head", config.vocabulary, config.hidden)
        logits = self._add(
            quant_linear, "lm_head", x=self._norm("model.norm", x), k=config.hidden, weight=head
        )[0]
        # onnxruntime-genai reads from this 1 that prefill gives only the last position.
        logits.name, logits.shape = "logits", ir.Shape(["batch_size", 1, config.vocabulary])
        self._graph.outputs.insert(0, logits)
        self._graph.inputs.append(self._logits_start)
        self._check_all_used()
        return ir.Model(self._graph, ir_version=IR_VERSION)

    def _layer(self, index: int, x: ir.Value) -> ir.Value:
        config, layer = self._config, f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        q_width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size
        qkv = self._linear(
            f"{attention}.qkv_proj",
            self._norm(f"{layer}.input_layernorm", x),
            {
                f"{attention}.q_proj": q_width,
                f"{attention}.k_proj": kv_width,
                f"{attention}.v_proj": kv_width,
            },
            config.attention_bias,
        )
        attended = self._attention(index, attention, qkv)
        if index == config.layers - 1:
            # From here on, only the positions whose logits are wanted matter.
            attended, x = self._wanted(f"{attention}.wanted", attended), self._wanted(f"{layer}.wanted", x)
        name = f"{attention}.o_proj"
        x = self._linear(name, attended, {name: config.hidden}, config.attention_bias, residual=x)
        inner = self._linear(
            f"{mlp}.gate_up_proj",
            self._norm(f"{layer}.post_attention_layernorm", x),
            {f"{mlp}.gate_proj": config.intermediate, f"{mlp}.up_proj": config.intermediate},
            config.mlp_bias,
            activation=config.activation,
            gated=1,
        )
        name = f"{mlp}.down_proj"
        return self._linear(name, inner, {name: config.hidden}, config.mlp_bias, residual=x)

    def _attention(self, index: int, name: str, qkv: ir.Value) -> ir.Value:
        config = self._config
        shape = ("batch_size", config.kv_heads, "past_sequence_length", config.head_size)
        past = {
            f"past_{kind}": self._input(f"past_key_values.{index}.{kind}", self._cache_type, *shape)
            for kind in ("key", "value")
        }
        attended, *present = self._add(
            cached_attention,
            name,
            qkv=qkv,
            attention_mask=self._mask,
            frequencies=self._frequencies,
            num_heads=config.heads,
            **past,
        )
        for kind, value in zip(("key", "value"), present, strict=True):
            value.name = f"present.{index}.{kind}"
            value.shape = ir.Shape(
                ["batch_size", config.kv_heads, "present_sequence_length", config.head_size]
            )
            self._graph.outputs.append(value)
        return attended

    def _linear(
        self, name: str, x: ir.Value, rows: dict[str, int], has_bias: bool, **epilogue: Any
    ) -> ir.Value:
        assert x.shape is not None
        k = x.shape[-1]
        assert isinstance(k, int)
        inputs: dict[str, ir.Value] = {}
        for suffix, (module, count) in zip(PART_SUFFIXES, rows.items(), strict=False):
            inputs[f"weight{suffix}"] = self._weight(module, count, k)
        if has_bias:
            biases = [
                self._tensor(f"{module}.bias", count).astype(np.float32) for module, count in rows.items()
            ]
            inputs["bias"] = self._constant(f"{name}.bias", np.concatenate(biases))
        return self._add(quant_linear, name, x=x, k=k, **inputs, **epilogue)[0]

    def _norm(self, name: str, x: ir.Value) -> ir.Value:
        weight = self._tensor(f"{name}.weight", self._config.hidden).astype(np.float32)
        node = rms_norm.node(
            name, x=x, weight=self._constant(f"{name}.weight", weight), epsilon=self._config.epsilon
        )
        node.resize_outputs(1)
        self._graph.append(node)
        return node.outputs[0]

    def _wanted(self, name: str, x: ir.Value) -> ir.Value:
        assert x.shape is not None
        result = ir.Value(
            name=f"{name}.y", type=x.type, shape=ir.Shape(["batch_size", "logits_length", x.shape[2]])
        )
        inputs = [x, self._logits_start, self._slice_end, self._slice_axis]
        self._graph.append(ir.node("Slice", inputs, outputs=[result], name=name))
        return result

    def _add(self, op: Op, name: str, **arguments: Any) -> list[ir.Value]:
        node = op.node(name, **arguments)
        self._graph.append(node)
        return list(node.outputs)

    def _weight(self, module: str, rows: int, k: int) -> ir.Value:
        self._used.add(f"{module}.weight")
        return add_initializer(self._graph, self._checkpoint.tensor(f"{module}.weight", rows, k))

    def _tensor(self, name: str, *shape: int) -> npt.NDArray[Any]:
        self._used.add(name)
        return self._checkpoint.tensor(name, *shape).numpy()

    def _constant(self, name: str, array: npt.NDArray[Any]) -> ir.Value:
        return add_initializer(self._graph, ir.Tensor(array, name=name))

    def _input(self, name: str, dtype: ir.DataType, *dims: int | str) -> ir.Value:
        self._graph.inputs.append(ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(dims)))
        return self._graph.inputs[-1]

    def _check_all_used(self) -> None:
        """A tensor that the config does not account for means that the graph would be another model."""
        unused = {
            name for name in self._checkpoint.tensor_names() if not name.endswith("rotary_emb.inv_freq")
        }
        unused -= self._used
        if "lm_head.weight" in unused:
            shape = (self._config.vocabulary, self._config.hidden)
            if np.array_equal(
                self._tensor("lm_head.weight", *shape), self._tensor("model.embed_tokens.weight", *shape)
            ):
                unused.remove("lm_head.weight")
        if unused:
            raise InputError(
                f"{self._checkpoint.name} has {len(unused)} tensor(s) that its config does not account for, "
                f"such as '{min(unused)}'"
            )


def example_feeds(config: DecoderConfig, kv_cache: str) -> dict[str, npt.NDArray[Any]]:
    """A few random tokens without a past, with logits for each."""
    ids = np.random.default_rng(0).integers(config.vocabulary, size=(1, min(_EXAMPLE_TOKENS, config.context)))
    empty = np.zeros((1, config.kv_heads, 0, config.head_size), CACHE_TYPES[kv_cache].numpy())
    past = {f"past_key_values.{n}.{kind}": empty for n in range(config.layers) for kind in ("key", "value")}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **past, "logits_start": np.array([0])}
