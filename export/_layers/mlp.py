"""The second half of a layer: a dense MLP, or a mixture of experts."""

from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops import expert_linear, rms_norm, route_tokens
from catlass_ep.export._checkpoint.matrices import Matrix
from catlass_ep.export._families.description import Experts, MlpSettings
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._layers.parts import Parts


def add_mlp(parts: Parts, index: int, stream: ir.Value) -> ir.Value:
    mlp = parts.config.layers[index].mlp
    x = parts.read_stream(index, 1, stream)
    if mlp.experts:
        mixture = _Mixture(parts, index, mlp.experts)
        return mixture.add_beside_dense(x, stream) if mlp.experts.beside_dense else mixture.add(x, stream)
    name = f"{parts.layer_name(index)}.{parts.config.names.mlp}"
    inner = _widen(parts, name, mlp, mlp.width, x)
    return parts.add_to_stream(
        index, 1, f"{name}.{parts.config.names.mlp_out}", inner, mlp.has_biases, stream
    )


def _widen(parts: Parts, name: str, mlp: MlpSettings, width: int, x: ir.Value) -> ir.Value:
    """A dense MLP up to its last projection."""
    stored = parts.config.names.mlp_in
    node = "gate_up_proj" if mlp.gated else stored[0]
    pieces = ("gate_proj", "up_proj") if mlp.gated else stored
    epilogue = {"activation": mlp.activation, "gated": mlp.gated}
    return parts.linears(name, node, stored, pieces, [width] * len(pieces), x, mlp.has_biases, **epilogue)


class _Mixture:
    def __init__(self, parts: Parts, index: int, experts: Experts) -> None:
        self._parts = parts
        self._index = index
        self._mlp = parts.config.layers[index].mlp
        self._experts = experts
        self._layer = parts.layer_name(index)
        self._name = f"{self._layer}.mlp"

    def add(self, x: ir.Value, stream: ir.Value) -> ir.Value:
        parts = self._parts
        experts = self._experts
        mixture, router = parts.tensors.router(self._layer)
        modules = {"layer": self._layer, "mixture": mixture, "router": router}
        routes = self._route(router, x, experts.choice_bias.format(**modules))
        if experts.shared_width:
            name = experts.shared.format(**modules)
            inner = _widen(parts, name, self._mlp, experts.shared_width, x)
            if gate := experts.shared_gate.format(**modules):
                share = parts.linear(gate, x, 1, activation="sigmoid", stays_float=True)
                inner = parts.builder.stock("Mul", f"{name}.weighed", inner, share)
            down = f"{name}.{parts.config.names.mlp_out}"
            stream = parts.add_to_stream(self._index, 1, down, inner, self._mlp.has_biases, stream)
        return self._multiply(mixture, parts.tensors.experts(mixture, experts), x, routes, stream)

    def add_beside_dense(self, x: ir.Value, stream: ir.Value) -> ir.Value:
        parts = self._parts
        layer = self._layer
        config = parts.config
        builder = parts.builder
        inner = _widen(parts, self._name, self._mlp, self._mlp.width, x)
        dense = parts.linear(f"{self._name}.{config.names.mlp_out}", inner, config.hidden)
        dense = parts.norm(f"{layer}.post_feedforward_layernorm_1", dense)

        name = f"{layer}.router"
        scale = parts.tensors.floats(f"{name}.scale", config.hidden)
        gains = builder.constant(f"{name}.scale", scale * config.hidden**-0.5)
        normed = builder.ours(rms_norm, f"{name}.norm", 1, x=stream, weight=gains, epsilon=config.epsilon)[0]
        routes = self._route(f"{name}.proj", normed, "")
        gate, up, down = parts.tensors.experts(layer, self._experts)
        expert_scales = parts.tensors.floats(f"{name}.per_expert_scale", self._experts.count)
        if down.layout.is_quantized:
            # Not every format's scales could take the factors exactly, so the routes take them.
            mix, chosen = routes
            table = builder.constant(f"{name}.per_expert_scale", expert_scales)
            factors = builder.stock("Gather", f"{name}.factors", table, chosen, dims=dims_of(mix))
            routes = [builder.stock("Mul", f"{name}.mix", mix, factors), chosen]
        else:
            down = down.scaled(expert_scales.repeat(config.hidden))
        x = parts.norm(f"{layer}.pre_feedforward_layernorm_2", stream)
        sparse = self._multiply(layer, [gate, up, down], x, routes)
        sparse = parts.norm(f"{layer}.post_feedforward_layernorm_2", sparse)

        both = builder.stock("Add", f"{self._name}.both", dense, sparse)
        normed = parts.norm(f"{layer}.{config.names.norms_after[1]}", both)
        return builder.stock("Add", f"{self._name}.added", stream, normed)

    def _route(self, router: str, x: ir.Value, choice_bias: str) -> list[ir.Value]:
        """A router is not quantized: it is small, and its last bits can decide a token's experts."""
        parts = self._parts
        experts = self._experts
        projection = parts.projection(router, x, experts.count, experts.has_biases)
        logits = parts.multiply(f"{self._name}.router", x, [projection], stays_float=True)
        bias = parts.constant(choice_bias, experts.count) if choice_bias else None
        return parts.builder.ours(
            route_tokens, f"{self._name}.routing", logits=logits, bias=bias, **experts.routing
        )

    def _multiply(
        self,
        mixture: str,
        matrices: list[Matrix],
        x: ir.Value,
        routes: list[ir.Value],
        residual: ir.Value | None = None,
    ) -> ir.Value:
        builder = self._parts.builder
        experts = self._experts
        gate, up, down = matrices
        mix, chosen = routes
        if gate.layout != up.layout:
            raise InputError(
                f"'{gate.name}' and '{up.name}' have different formats, but one node multiplies by both"
            )

        def node(name: str, weights: list[Matrix], **arguments: Any) -> ir.Value:
            if experts.has_biases:
                stored = f"{mixture}.experts.{name}_bias"
                rows = weights[0].rows // experts.count
                bias = self._parts.tensors.floats(stored, experts.count, len(weights) * rows)
                if experts.interleaved:
                    bias = np.hstack([bias[:, part :: len(weights)] for part in range(len(weights))])
                arguments["bias"] = builder.constant(stored, bias)
            arguments |= {"experts": chosen, "num_experts": experts.count, **builder.products(*weights)}
            return builder.ours(expert_linear, f"{self._name}.experts.{name}", **arguments)[0]

        inner = node("gate_up_proj", [gate, up], x=x, activation=self._mlp.activation, **experts.clamping)
        return node("down_proj", [down], x=inner, mix=mix, residual=residual)
