"""The second half of a layer: a dense MLP, or a mixture of experts."""

from typing import Any

import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops import expert_linear, route_tokens
from catlass_ep.export._layers.parts import Parts


def add_mlp(parts: Parts, index: int, stream: ir.Value) -> ir.Value:
    config, layer = parts.config, parts.layer_name(index)
    x = parts.norm(f"{layer}.{config.names.norms_before[1]}", stream)
    if config.layers[index].has_experts:
        return _mixture(parts, index, x, stream)
    return _dense(parts, index, f"{layer}.{config.names.mlp}", config.intermediate, x, stream)


def _dense(parts: Parts, index: int, name: str, width: int, x: ir.Value, stream: ir.Value) -> ir.Value:
    config, stored = parts.config, parts.config.names.mlp_in
    node, pieces = ("gate_up_proj", ["gate_proj", "up_proj"]) if config.gated else (stored[0], list(stored))
    epilogue = {"activation": config.activation, "gated": config.gated}
    inner = parts.linears(name, node, stored, pieces, [width] * len(pieces), x, config.mlp_bias, **epilogue)
    return parts.add_to_stream(
        index, 1, f"{name}.{parts.config.names.mlp_out}", inner, config.mlp_bias, stream
    )


def _mixture(parts: Parts, index: int, x: ir.Value, stream: ir.Value) -> ir.Value:
    builder, tensors, config, experts = parts.builder, parts.tensors, parts.config, parts.config.experts
    assert experts is not None
    layer = parts.layer_name(index)
    (mixture, router), name = tensors.router(layer), f"{layer}.{config.names.mlp}"
    logits = builder.linear(f"{name}.router", x, [tensors.matrix(router, experts.count, config.hidden)])
    bias = None
    if experts.has_choice_bias:
        bias = builder.constant(
            f"{name}.choice_bias", tensors.floats(f"{router}.e_score_correction_bias", experts.count)
        )
    mix, chosen = builder.ours(route_tokens, f"{name}.routing", logits=logits, bias=bias, **experts.routing)
    if experts.shared_width:
        stream = _dense(parts, index, f"{mixture}.shared_experts", experts.shared_width, x, stream)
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
