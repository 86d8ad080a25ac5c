"""A layer of experts, which is two ExpertLinear nodes and a RouteTokens, as one QMoE or MoE node."""

from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops import expert_linear
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Site
from catlass_ep.custom_ops._linear.weight_inputs import format_at
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._graph.weights import array_of
from catlass_ep.export._portable.linear import INT8_LEVEL, derived

_NEVER_CHOSEN = -1e30
_INTERLEAVED = 1  # the value of swiglu_fusion for which the gate's rows take turns with the up projection's


def why_not(site: Site) -> str:
    """What onnxruntime lacks for an ExpertLinear, if anything."""
    activation = site.attributes["activation"]
    if "mix" not in site.inputs and activation != "silu":
        return f"has no op for experts whose gate goes through {activation}"
    if "zero_points" in site.inputs:
        return "would need the experts' zero points in another layout; export the model's float checkpoint"
    k = site.attributes["k"]
    block_size = site.attributes["block_size"]
    return f"needs rows of whole blocks, but {k} is no multiple of {block_size}" if k % block_size else ""


def is_inner(node: ir.Node) -> bool:
    """Whether this is the first of a layer's two nodes, which the second takes in."""
    return node.op_type == expert_linear.name and "mix" not in expert_linear.site(node).inputs


def emit_mixture(g: Builder, down: Site) -> list[ir.Value]:
    inner = down.inputs["x"].producer()
    assert inner is not None
    up = expert_linear.site(inner)
    count = up.attributes["num_experts"]
    mix = down.inputs["mix"]
    settings: dict[str, Any] = {
        "k": dims_of(mix)[-1],
        "normalize_routing_weights": 1,
        "activation_type": "swiglu",
        "swiglu_fusion": _INTERLEAVED,
        "activation_alpha": float(up.attributes["alpha"]),
        "activation_beta": float(up.attributes["beta"]),
    }
    if limit := up.attributes["limit"]:
        settings["swiglu_limit"] = float(limit)
    op_type = "com.microsoft.MoE"
    if fmt := format_at(up, ""):
        op_type = "com.microsoft.QMoE"
        settings |= {"expert_weight_bits": fmt.bits, "block_size": up.attributes["block_size"]}
        if up.attributes["compute"] != "fp32":
            settings["accuracy_level"] = INT8_LEVEL
    logits = _emit_logits_for(g, mix, down.inputs["experts"], count)
    y = g(op_type, up.inputs["x"], logits, *_emit_tables(g, up), *_emit_tables(g, down), **settings)
    y = g("Mul", y, g("ReduceSum", mix, [-1]))
    return [g("Add", y, down.inputs["residual"]) if "residual" in down.inputs else y]


def _emit_logits_for(g: Builder, mix: ir.Value, experts: ir.Value, count: int) -> ir.Value:
    """The stock op knows only a softmax over the best. With these logits that gives `mix` over its sum."""
    shape = g("Concat", g("Shape", mix, end=-1), [count], axis=0)
    logits = g("ScatterElements", g("Expand", _NEVER_CHOSEN, shape), experts, g("Log", mix), axis=-1)
    return g("Reshape", logits, [-1, count])


def _emit_tables(g: Builder, site: Site) -> list[ir.Value | None]:
    """One projection's weight, its scales if it has any, and its bias."""
    count = site.attributes["num_experts"]
    suffixes = ["", "_2"] if "weight_2" in site.inputs else [""]
    rows = len(suffixes) * site.dims("weight")[0] // count

    def by_expert(table: str) -> ir.Value:
        parts = [site.inputs[table + suffix] for suffix in suffixes]
        width = int(np.prod(site.dims(table)[1:]))
        return derived(parts, "by_expert", [count, rows, width], _interleaved)

    weight = by_expert("weight")
    tables = [weight, g.cast(by_expert("scales"))] if "scales" in site.inputs else [g.cast(weight)]
    if "bias" not in site.inputs:
        return [*tables, None]
    halves = array_of(site.inputs["bias"]).reshape(count, len(suffixes), -1)
    return [*tables, g("Constant", value=ir.tensor(halves.mT.reshape(count, rows)))]


def _interleaved(*parts: Array) -> Array:
    return np.stack(parts, axis=1)
