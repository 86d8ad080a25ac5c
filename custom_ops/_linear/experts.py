"""RouteTokens and ExpertLinear, a decoder's mixture of experts."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._activations import (
    ACTIVATION_DOC,
    activate,
    clamped_swiglu,
    emit_activation,
    emit_clamped_swiglu,
)
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Arguments, Array, Differentiated, Dims, Op, Port, Site, runs_in
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.custom_ops._linear.dense import PRODUCTS, differentiate_linear, quant_linear
from catlass_ep.custom_ops._linear.weight_inputs import (
    BLOCK_DOC,
    COMPUTE_DOC,
    K_DOC,
    SCALES,
    WEIGHT,
    ZERO_POINTS,
    again,
    emit_rows,
)

_FLOAT = ("float32",)


def _best(ratings: Array, count: int) -> Array:
    return np.argsort(-ratings, axis=-1, kind="stable")[..., :count]


def _scores(logits: Array, scoring: str) -> Array:
    if scoring == "sigmoid":
        return activate("sigmoid", logits)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


@Op
def route_tokens(
    logits: Annotated[Array, Port(_FLOAT, "[..., E]", "The router's output.")],
    bias: Annotated[Array | None, Port(_FLOAT, "[E]", "Added to the scores for the choice alone.")] = None,
    *,
    top_k: Annotated[int, "S, the experts that a token gets."],
    scoring: Annotated[str, "`softmax` or `sigmoid`."] = "softmax",
    normalize: Annotated[int, "1 divides the chosen scores by their sum."] = 1,
    scale: Annotated[float, "Multiplies `mix`."] = 1.0,
    groups: Annotated[int, "The experts form this many equal groups."] = 1,
    top_groups: Annotated[int, "Experts are chosen from this many best groups."] = 1,
    group_top_k: Annotated[int, "A group is rated by the sum of this many of its best."] = 1,
) -> Annotated[
    tuple[Array, Array],
    Port(_FLOAT, "[..., S]", "The weight of each chosen expert.", "mix"),
    Port(("int64",), "[..., S]", "The chosen experts, best first.", "experts"),
]:
    """Chooses each token's experts.

        experts = the top_k of scoring(logits) + bias, within the best groups
        mix = scale * scoring(logits)[experts], normalized first if asked

    The lower number wins a tie. A token with a NaN among its scores gets a `mix` of NaN.
    """
    scores = _scores(logits.astype(np.float64), scoring)
    ratings = scores + (0 if bias is None else bias)
    by_group = ratings.reshape(*ratings.shape[:-1], groups, ratings.shape[-1] // groups)
    order = _best(np.sort(by_group, axis=-1)[..., -group_top_k:].sum(axis=-1), groups)
    kept = np.argsort(order, axis=-1) < top_groups
    experts = _best(np.where(kept[..., None], by_group, -np.inf).reshape(ratings.shape), top_k)
    mix = np.take_along_axis(scores, experts, axis=-1)
    mix = scale * mix / (mix.sum(axis=-1, keepdims=True) + 1e-20 if normalize else 1)
    return np.where(np.isnan(ratings).any(axis=-1, keepdims=True), np.nan, mix), experts


@route_tokens.shape_rule
def _route_tokens_shapes(site: Site) -> list[Dims]:
    return [[*site.dims("logits")[:-1], site.attributes["top_k"]]] * 2


@route_tokens.body
def _route_tokens_body(g: Builder, site: Site) -> list[ir.Value]:
    logits = site.inputs["logits"]
    attributes = site.attributes
    if attributes["scoring"] == "sigmoid":
        scores = emit_activation(g, "sigmoid", logits)
    else:
        scores = g("Softmax", logits)
    ratings = g("Add", scores, site.inputs["bias"]) if "bias" in site.inputs else scores
    groups = attributes["groups"]
    if groups > attributes["top_groups"]:
        outer = g("Shape", logits, end=-1)
        by_group = g.reshape(ratings, outer, [groups], g("Div", g.size(logits, -1), groups))
        top_ratings = g.several(2, "TopK", by_group, [attributes["group_top_k"]])[0]
        totals = g("ReduceSum", top_ratings, [-1], keepdims=0)
        best = g.several(2, "TopK", totals, [attributes["top_groups"]])[1]
        none = g("Expand", -np.inf, g("Shape", totals))
        penalties = g("ScatterElements", none, best, g("Expand", 0.0, g("Shape", best)), axis=-1)
        ratings = g.reshape(g("Add", by_group, g("Unsqueeze", penalties, [-1])), g("Shape", logits))
    experts = g.several(2, "TopK", ratings, [attributes["top_k"]])[1]
    mix = g("GatherElements", scores, experts, axis=-1)
    if attributes["normalize"]:
        mix = g("Div", mix, g("Add", g("ReduceSum", mix, [-1]), 1e-20))
    zero_or_nan = g("Mul", g("ReduceSum", scores, [-1]), 0.0)
    return [g("Mul", mix, g("Add", zero_or_nan, attributes["scale"])), experts]


@route_tokens.derivative
def _route_tokens_derivative(args: Arguments) -> Differentiated:
    attributes = {attribute.name: getattr(args, attribute.name) for attribute in route_tokens.attributes}
    mix, experts = route_tokens(args.logits, args.bias, **attributes)
    mix = mix.astype(np.float32)

    def backward(d_mix: Array, _: Array) -> dict[str, Array]:
        # Both scorings have simple derivatives in terms of the scores' logarithms.
        d_chosen = d_mix * mix
        if args.normalize:
            d_chosen -= mix / args.scale * d_chosen.sum(axis=-1, keepdims=True)
        d_logs = np.zeros_like(args.logits)
        np.put_along_axis(d_logs, experts, d_chosen, axis=-1)
        total = d_logs if args.scoring == "sigmoid" else d_logs.sum(axis=-1, keepdims=True)
        return {"logits": d_logs - _scores(args.logits, args.scoring) * total}

    return [mix, experts], backward


@Op
def expert_linear(
    x: Annotated[Array, Port(_FLOAT, "[..., K], or [..., S, K] with `mix`", "The activations.")],
    experts: Annotated[Array, Port(("int64",), "[..., S]", "Each token's experts, in [0, num_experts).")],
    weight: Annotated[Array, WEIGHT],
    scales: Annotated[Array | None, SCALES] = None,
    zero_points: Annotated[Array | None, ZERO_POINTS] = None,
    mix: Annotated[Array | None, Port(_FLOAT, "[..., S]", "Merges a token's S results into one.")] = None,
    residual: Annotated[Array | None, Port(_FLOAT, "that of `y`", "Added last. It needs `mix`.")] = None,
    weight_2: Annotated[Array | None, again(WEIGHT, "The up projection, of equal N.")] = None,
    scales_2: Annotated[Array | None, again(SCALES)] = None,
    zero_points_2: Annotated[Array | None, again(ZERO_POINTS)] = None,
    bias: Annotated[
        Array | None,
        Port(_FLOAT, "[num_experts, an expert's rows of both weights]", "Added to the products."),
    ] = None,
    *,
    num_experts: Annotated[int, "Each owns N / num_experts rows of a weight, in turn. At most 65,536."],
    k: Annotated[int, K_DOC],
    block_size: Annotated[int, BLOCK_DOC] = 32,
    compute: Annotated[str, COMPUTE_DOC] = "int8",
    activation: Annotated[str, ACTIVATION_DOC] = "none",
    alpha: Annotated[float, "See the clamped SwiGLU above."] = 1.0,
    beta: Annotated[float, "Likewise."] = 0.0,
    limit: Annotated[float, "Likewise; 0 for none."] = 0.0,
) -> Annotated[Array, Port(_FLOAT, "[..., S, N / num_experts], without S if mixed", "The result.", "y")]:
    """A grouped QuantLinear, in which each token chooses its weights.

        z[s] = activation(x @ W[experts[s]].T) * (x @ W_2[experts[s]].T)
        y = z, or with mix: the sum over s of mix[s] * z[s], + residual

    With `mix`, each choice s has its own row of `x`. So two nodes make a layer of experts: one with the gate
    and the up projection, and one with the down projection and `mix`. Only the chosen experts are read.

    With two weights and `silu`, the last three attributes give the clamped SwiGLU of gpt-oss:

        gate = min(first product, limit);  up = clip(second product, -limit, limit)
        z[s] = gate * sigmoid(alpha * gate) * (up + beta)
    """
    parts = [Weight(weight, scales, zero_points)]
    parts += [] if weight_2 is None else [Weight(weight_2, scales_2, zero_points_2)]
    width = len(weight) // num_experts
    rows = np.broadcast_to(x[..., None, :], (*experts.shape, k)) if mix is None else x
    z = np.zeros((*experts.shape, width))
    for expert in np.unique(experts):
        if not 0 <= expert < num_experts:
            raise ValueError(f"experts holds {expert}, but there are {num_experts}")
        weights = [part.rows(slice(expert * width, (expert + 1) * width)) for part in parts]
        products = [
            quant_linear(rows[experts == expert], *w.tables(), k=k, block_size=block_size, compute=compute)
            for w in weights
        ]
        gate, *up = np.add(products, 0 if bias is None else bias[expert].reshape(len(parts), 1, width))
        z[experts == expert] = (
            clamped_swiglu(gate, up[0], alpha, beta, limit)
            if (alpha, beta, limit) != (1, 0, 0)
            else activate(activation, gate) * (up[0] if up else 1)
        )
    if mix is None:
        return z
    return np.asarray((z * mix[..., None]).sum(axis=-2) + (0 if residual is None else residual))


@expert_linear.shape_rule
def _expert_linear_shapes(site: Site) -> list[Dims]:
    slots = site.dims("experts")[: -1 if "mix" in site.inputs else None]
    return [[*slots, runs_in(site.dims("weight")[0], site.attributes["num_experts"])]]


@expert_linear.body
def _expert_linear_body(g: Builder, site: Site) -> list[ir.Value]:
    """Decodes the experts in use, and multiplies their rows as one batch, padded to the largest group."""
    x = site.inputs["x"]
    experts = site.inputs["experts"]
    k = site.attributes["k"]
    width = site.dims("weight")[0] // site.attributes["num_experts"]
    if "mix" not in site.inputs:
        x = g("Expand", g("Unsqueeze", x, [-2]), g("Concat", g("Shape", experts), [k], axis=0))
    used, _, owners, counts = g.several(4, "Unique", g("Flatten", experts, axis=0))
    members = g.cast(g("Equal", g("Unsqueeze", owners, [1]), g.range(g.size(used, 0))), ir.DataType.INT64)
    within = g("ReduceSum", g("Mul", members, g("CumSum", members, 0, exclusive=1)), [1])
    places = g("Concat", g("Unsqueeze", owners, [1]), within, axis=1)
    longest = g("ReduceMax", g("Pad", counts, [1, 0]))
    empty = g("ConstantOfShape", g("Concat", g.size(used, 0), longest, [k], axis=0))
    grouped = g("ScatterND", empty, places, g("Flatten", x, axis=-1))
    ids = g("Reshape", g("Add", g("Unsqueeze", g("Mul", used, width), [1]), np.arange(width)), [-1])

    def product(suffix: str) -> ir.Value:
        weights = g.reshape(emit_rows(g, site, suffix, ids), g.size(used, 0), [width, k])
        z = g("MatMul", grouped, g("Transpose", weights, perm=[0, 2, 1]))
        if bias := site.inputs.get("bias"):
            first = width if suffix else 0
            biases = g.slice(g("Gather", bias, used), 1, [first], [first + width])
            z = g("Add", z, g("Unsqueeze", biases, [1]))
        return g("GatherND", z, places)

    clamping = [float(site.attributes[name]) for name in ("alpha", "beta", "limit")]
    if clamping != [1, 0, 0]:
        z = emit_clamped_swiglu(g, product(""), product("_2"), *clamping)
    else:
        z = emit_activation(g, site.attributes["activation"], product(""))
        z = g("Mul", z, product("_2")) if "weight_2" in site.inputs else z
    z = g.reshape(z, g("Shape", experts), [width])
    if "mix" not in site.inputs:
        return [z]
    y = g("ReduceSum", g("Mul", z, g("Unsqueeze", site.inputs["mix"], [-1])), [-2], keepdims=0)
    return [g("Add", y, site.inputs["residual"]) if "residual" in site.inputs else y]


@expert_linear.derivative
def _expert_linear_derivative(args: Arguments) -> Differentiated:
    """Each expert is a QuantLinear on the rows that chose it."""
    gated = "weight_2" in args.given
    slots = args.experts.shape
    matrices = args.weight.reshape(2 if gated else 1, args.num_experts, -1, args.k)
    rows = np.broadcast_to(args.x[..., None, :], (*slots, args.k)) if args.mix is None else args.x
    z = np.empty((*slots, matrices.shape[2]), np.float32)
    backwards = {}
    for expert in np.unique(args.experts):
        linear = Arguments(gated=gated, activation=args.activation, residual=None)
        linear.x = rows[args.experts == expert]
        linear.weight = matrices[:, expert].reshape(-1, args.k)
        linear.bias = None if args.bias is None else args.bias[expert]
        outputs, backwards[expert] = differentiate_linear(linear, args.alpha, args.beta, args.limit)
        z[args.experts == expert] = outputs[0]

    def backward(dy: Array) -> dict[str, Array]:
        dz = dy if args.mix is None else dy[..., None, :] * args.mix[..., None]
        dx = np.empty(rows.shape, np.float32)
        d_products = np.empty((*slots, len(args.weight) // args.num_experts), np.float32)
        for expert, expert_backward in backwards.items():
            gradients = expert_backward(dz[args.experts == expert])
            dx[args.experts == expert] = gradients["x"]
            d_products[args.experts == expert] = gradients[PRODUCTS]
        if args.mix is None:
            return {"x": dx.sum(axis=-2), PRODUCTS: d_products}
        return {"x": dx, "mix": np.vecdot(z, dy[..., None, :]), "residual": dy, PRODUCTS: d_products}

    y = z if args.mix is None else (args.mix[..., None, :] @ z)[..., 0, :]
    return [y if args.residual is None else y + args.residual], backward
