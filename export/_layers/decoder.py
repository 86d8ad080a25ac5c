"""Builds a decoder's graph from its description and its checkpoint."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep._model.graph_names import LONG_AFTER
from catlass_ep.custom_ops import expert_linear, head_norm, quant_embedding, rms_norm, route_tokens
from catlass_ep.custom_ops._definition import IR_VERSION, Array
from catlass_ep.custom_ops._kv_cache import stored_size
from catlass_ep.export._checkpoint.matrices import Matrix
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._graph.builder import GraphBuilder, dims_of
from catlass_ep.export._layers.balance import balance
from catlass_ep.export._layers.interfaces import CACHE_TYPES, Contiguous, Paged
from catlass_ep.export._layers.latent import LatentAttention


class DecoderBuilder:
    """The residual stream is kept divided by ``residual_scale``, which only the norms' epsilon notices."""

    def __init__(
        self, builder: GraphBuilder, tensors: Tensors, config: DecoderConfig, kv_cache: str, paged: bool
    ) -> None:
        self._builder, self._tensors, self._config, self._names = builder, tensors, config, config.names
        self._interface = (Paged if paged else Contiguous)(builder, CACHE_TYPES[kv_cache])

    def build(self) -> ir.Model:
        builder, config, root = self._builder, self._config, self._tensors.root
        table = self._tensors.matrix(self._tensors.embedding, config.vocabulary, config.hidden)
        x = self._embedding(table)
        for index in range(len(config.layers)):
            layer = f"{root}{self._names.layers}.{index}"
            x = self._mlp(index, layer, self._attention(index, layer, x))
        head = self._tensors.matrix(self._tensors.head, table.rows, table.k)
        logits = builder.linear(
            "lm_head", self._norm(root + self._names.final_norm, x, config.logits_scale), [head]
        )
        if cap := config.logits_softcap:
            squashed = builder.stock(
                "Tanh", "logits.tanh", builder.stock("Mul", "logits.shrunk", logits, 1 / cap)
            )
            logits = builder.stock("Mul", "logits.capped", squashed, cap)
        logits.name, logits.shape = "logits", ir.Shape([*self._interface.logits_dims, config.vocabulary])
        builder.graph.outputs.insert(0, logits)
        builder.graph.inputs.extend(self._interface.optional_inputs)
        self._tensors.check_all_used()
        balance(builder.graph)
        return ir.Model(
            builder.graph,
            ir_version=IR_VERSION,
            metadata_props={LONG_AFTER: str(config.long_after)} if config.long_after else None,
        )

    def _embedding(self, table: Matrix) -> ir.Value:
        builder, config = self._builder, self._config
        if table.layout.order:
            raise InputError(
                f"'{table.name}' was quantized in activation order, which an embedding cannot take"
            )
        x = builder.ours(
            quant_embedding,
            self._tensors.root + self._names.embedding,
            ids=self._interface.ids,
            **builder.weights(table),
        )[0]
        if (scale := config.embedding_scale / config.residual_scale) != 1:
            x = builder.stock("Mul", f"{table.name}.scaled", x, scale)
        if self._names.positions:
            name = self._tensors.root + self._names.positions
            places = builder.constant(
                f"{name}.weight", self._tensors.floats(f"{name}.weight", config.context, config.hidden)
            )
            x = builder.stock(
                "Add",
                f"{name}.added",
                x,
                builder.stock("Gather", name, places, self._interface.positions(), dims=dims_of(x)),
            )
        return x

    def _attention(self, index: int, layer: str, x: ir.Value) -> ir.Value:
        config, interface, name = self._config, self._interface, f"{layer}.{self._names.attention}"
        normed = self._norm(f"{layer}.{self._names.norms_before[0]}", x)
        latent = config.latent and LatentAttention(self._builder, self._tensors, config, interface, name)
        attended = latent.attend(index, normed) if latent else self._attend(index, name, normed)
        if index == len(config.layers) - 1:
            # From here on, only the positions whose logits are wanted matter.
            attended, x = interface.wanted(f"{name}.wanted", attended), interface.wanted(f"{layer}.wanted", x)
        if latent:
            return self._builder.stock("Add", f"{name}.added", x, latent.project(attended))
        return self._add_to_stream(
            layer, 0, f"{name}.{self._names.attention_out}", attended, config.out_bias, x
        )

    def _attend(self, index: int, name: str, x: ir.Value) -> ir.Value:
        builder, config, interface, own = (
            self._builder,
            self._config,
            self._interface,
            self._config.layers[index],
        )
        widths = [heads * config.head_size for heads in (config.heads, config.kv_heads, config.kv_heads)]
        qkv = self._project(
            name, "qkv_proj", self._names.qkv, ["q_proj", "k_proj", "v_proj"], widths, x, config.qkv_bias
        )
        if config.head_norms:
            gains = [self._gains(f"{name}.{kind}_norm", config.head_size) for kind in "qk"]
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

    def _mlp(self, index: int, layer: str, x: ir.Value) -> ir.Value:
        normed = self._norm(f"{layer}.{self._names.norms_before[1]}", x)
        if self._config.layers[index].has_experts:
            return self._mixture(layer, normed, x)
        return self._dense_mlp(layer, f"{layer}.mlp", self._config.intermediate, normed, x)

    def _dense_mlp(self, layer: str, name: str, width: int, x: ir.Value, stream: ir.Value) -> ir.Value:
        config, stored = self._config, self._names.mlp_in
        node, parts = (
            ("gate_up_proj", ["gate_proj", "up_proj"]) if config.gated else (stored[0], list(stored))
        )
        epilogue = {"activation": config.activation, "gated": config.gated}
        inner = self._project(name, node, stored, parts, [width] * len(parts), x, config.mlp_bias, **epilogue)
        return self._add_to_stream(layer, 1, f"{name}.{self._names.mlp_out}", inner, config.mlp_bias, stream)

    def _mixture(self, layer: str, x: ir.Value, stream: ir.Value) -> ir.Value:
        builder, tensors, config, experts = self._builder, self._tensors, self._config, self._config.experts
        assert experts is not None
        (mixture, router), name = tensors.router(layer), f"{layer}.mlp"
        logits = builder.linear(f"{name}.router", x, [tensors.matrix(router, experts.count, config.hidden)])
        bias = None
        if experts.has_choice_bias:
            bias = builder.constant(
                f"{name}.choice_bias", tensors.floats(f"{router}.e_score_correction_bias", experts.count)
            )
        mix, chosen = builder.ours(
            route_tokens, f"{name}.routing", logits=logits, bias=bias, **experts.routing
        )
        if experts.shared_width:
            stream = self._dense_mlp(layer, f"{mixture}.shared_experts", experts.shared_width, x, stream)
        gate, up, down = tensors.experts(mixture)
        if gate.layout != up.layout:
            raise InputError(
                f"'{gate.name}' and '{up.name}' have different formats, but one node multiplies by both"
            )
        both: dict[str, Any] = {"experts": chosen, "num_experts": experts.count}
        inner = builder.ours(
            expert_linear,
            f"{name}.experts.gate_up_proj",
            x=x,
            activation=config.activation,
            **both,
            **builder.products(gate, up),
        )[0]
        return builder.ours(
            expert_linear,
            f"{name}.experts.down_proj",
            x=inner,
            mix=mix,
            residual=stream,
            **both,
            **builder.products(down),
        )[0]

    def _project(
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
        tensors, k = self._tensors, dims_of(x)[-1]
        modules = dict(
            zip(
                (f"{parent}.{name}" for name in stored),
                widths if len(stored) > 1 else [sum(widths)],
                strict=True,
            )
        )
        matrices = [
            tensors.matrix(module, rows, k, self._names.transposed) for module, rows in modules.items()
        ]
        if len(matrices) < len(parts):
            matrices = matrices[0].split([f"{parent}.{part}" for part in parts], widths)
        biases = [tensors.floats(f"{module}.bias", rows) for module, rows in modules.items() if has_bias]
        return self._builder.linear(
            f"{parent}.{node}", x, matrices, np.concatenate(biases) if biases else None, **epilogue
        )

    def _add_to_stream(
        self, layer: str, half: int, module: str, x: ir.Value, has_bias: bool, stream: ir.Value
    ) -> ir.Value:
        parent, _, name = module.rpartition(".")
        arguments = (parent, name, [name], [name], [self._config.hidden], x, has_bias)
        if not (norm := self._names.norms_after[half]):
            return self._project(*arguments, residual=stream)
        return self._builder.stock(
            "Add", f"{parent}.added", stream, self._norm(f"{layer}.{norm}", self._project(*arguments))
        )

    def _gains(self, module: str, size: int) -> Array:
        return self._tensors.floats(f"{module}.weight", size) + self._config.norm_offset

    def _norm(self, name: str, x: ir.Value, factor: float = 1.0) -> ir.Value:
        builder, config = self._builder, self._config
        weight = builder.constant(f"{name}.weight", self._gains(name, config.hidden) * factor)
        epsilon = config.epsilon / config.residual_scale**2
        if not config.layer_norm:
            return builder.ours(rms_norm, name, 1, x=x, weight=weight, epsilon=epsilon)[0]
        bias = builder.constant(f"{name}.bias", self._tensors.floats(f"{name}.bias", config.hidden) * factor)
        return builder.stock("LayerNormalization", name, x, weight, bias, epsilon=epsilon)
