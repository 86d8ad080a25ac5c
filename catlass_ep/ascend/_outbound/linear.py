"""Nodes that multiply by constant weights."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from catlass_ep.ascend._limits import MOST_GROUPS
from catlass_ep.ascend._outbound.matmuls import joined
from catlass_ep.ascend._outbound.node import Kernel, Node, Refused, Run, expect_shape, plain_kernel
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.ascend._outbound.weights import DeviceWeight, device_weight
from catlass_ep.custom_ops._formats.weight import Weight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "gelu_erf": functional.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def _weights(npu: Npu, node: Node, firsts: tuple[int, ...], experts: int = 0) -> list[DeviceWeight]:
    """``firsts`` has each weight's first input. Its scales and zero points follow."""
    stored = [Weight(*(node.take(first + i) for i in range(3))) for first in firsts if node.has(first)]
    return [device_weight(npu, weight, node["k"], node["block_size"], experts) for weight in stored]


def _products(node: Node, weights: list[DeviceWeight], x: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.float().reshape(x.shape[:-1].numel(), x.shape[-1])
    z = joined([weight.times(rows, None, node.is_int8_by_token) for weight in weights])
    if bias is not None:
        expect_shape("bias", bias.shape, z.shape[1:])
        z = z + bias
    return z.reshape(*x.shape[:-1], z.shape[1])


def _plus(y: Tensor, residual: Tensor | None) -> Tensor:
    if residual is None:
        return y
    expect_shape("residual", residual.shape, y.shape)
    return y + residual


def _quant_linear(npu: Npu, node: Node) -> Kernel:
    weights = _weights(npu, node, (1, 6, 9))
    activate = ACTIVATIONS[node["activation"]]

    def kernel(run: Run) -> None:
        z = _products(node, weights, run.tensor(0), run.tensor(4))
        if node["gated"]:
            gate, up = z.tensor_split(2, -1)
            y = activate(gate) * up
        else:
            y = activate(z)
        run.give(_plus(y, run.tensor(5)))

    return kernel


def _quant_embedding(npu: Npu, node: Node) -> Kernel:
    (weight,) = _weights(npu, node, (1,))

    def kernel(run: Run) -> None:
        run.expect_indices(0, "ids", weight.columns)
        ids = run.tensor(0)
        run.give(weight.rows(ids.flatten().long()).reshape(*ids.shape, node["k"]))

    return kernel


def _expert_linear(npu: Npu, node: Node) -> Kernel:
    count = node["num_experts"]
    if count > MOST_GROUPS:
        raise Refused(f"it has {count} experts, and an NPU takes {MOST_GROUPS}")
    weights = _weights(npu, node, (2, 7), count)
    bound = node["limit"] or math.inf

    def activated(gate: Tensor, up: Tensor | None = None) -> Tensor:
        if up is None or (node["alpha"], node["beta"], node["limit"]) == (1, 0, 0):
            return ACTIVATIONS[node["activation"]](gate) * (1 if up is None else up)
        gate = gate.clamp(max=bound)
        return gate * torch.sigmoid(node["alpha"] * gate) * up.clamp(-bound, bound).add(node["beta"])

    def kernel(run: Run) -> None:
        run.expect_indices(1, "experts", count)
        x, experts, mix, bias = map(run.tensor, (0, 1, 5, 10))
        expect_shape("x", x.shape[:-1], experts.shape[:-1] if mix is None else experts.shape)
        # An NPU's vector units sort only floats.
        chosen, order = experts.flatten().float().sort(stable=True)
        ends = (chosen[:, None] <= npu.range(count)).sum(0)
        # Without `mix`, x has a row for each token. With it, x has one for each token and chosen expert.
        source_rows = order // experts.shape[-1] if mix is None else order
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])[source_rows]
        z = joined([weight.times(rows, ends, node.is_int8_by_token) for weight in weights])
        z = activated(*(z if bias is None else z + bias[chosen.long()]).tensor_split(len(weights), 1))
        z = z[order.float().argsort()].reshape(*experts.shape, z.shape[1])
        if mix is not None:
            expect_shape("mix", mix.shape, experts.shape)
            z = _plus((z * mix[..., None]).sum(-2), run.tensor(6))
        run.give(z)

    return kernel


def _route_tokens(npu: Npu, node: Node, run: Run) -> None:
    def best(ratings: Tensor) -> Tensor:
        return ratings.argsort(dim=-1, descending=True, stable=True)

    logits, bias = map(run.tensor, (0, 1))
    ratings = scores = logits.sigmoid() if node["scoring"] == "sigmoid" else logits.softmax(-1)
    if bias is not None:
        expect_shape("bias", bias.shape, logits.shape[-1:])
        ratings = scores + bias
    by_group = ratings.unflatten(-1, (node["groups"], logits.shape[-1] // node["groups"]))
    if node["groups"] > 1:
        ranks = best(by_group.topk(node["group_top_k"])[0].sum(-1)).float().argsort()
        by_group = by_group.masked_fill(ranks[..., None] >= node["top_groups"], -math.inf)
    experts = best(by_group.flatten(-2))[..., : node["top_k"]]
    mix = scores.gather(-1, experts)
    mix = node["scale"] * mix / (mix.sum(-1, keepdim=True) + 1e-20 if node["normalize"] else 1)
    run.give(mix.masked_fill(ratings.isnan().any(-1, keepdim=True), math.nan), experts)


def _gated_activation(npu: Npu, node: Node, run: Run) -> None:
    gate, up = map(run.tensor, (0, 1))
    expect_shape("up", up.shape, gate.shape)
    run.give(ACTIVATIONS[node["activation"]](gate) * up)


def _matmul_nbits(npu: Npu, node: Node) -> Kernel:
    if node["bits"] not in (4, 8):
        raise Refused(f"it has {node['bits']} bits")
    n = node["N"]
    size = node["block_size"]
    codes, *tables = (node.take(index) for index in (1, 2, 3))
    stored = Weight(
        codes.reshape(n, -1, size * node["bits"] // 8),
        *(x if x is None else x.reshape(n, -1) for x in tables),
    )
    weights = [device_weight(npu, stored, node["K"], size)]
    return lambda run: run.give(_products(node, weights, run.tensor(0), run.tensor(5)))


def _stock_matmul(npu: Npu, node: Node) -> Kernel:
    matrix = node.take(1)
    if matrix.ndim != 2:
        raise Refused("its weight is not a matrix")
    weights = [device_weight(npu, Weight(matrix.T), len(matrix), 0)]
    return lambda run: run.give(_products(node, weights, run.tensor(0), None))


BUILDERS = {
    "ai.catlass.QuantLinear": _quant_linear,
    "ai.catlass.ExpertLinear": _expert_linear,
    "ai.catlass.QuantEmbedding": _quant_embedding,
    "ai.catlass.RouteTokens": plain_kernel(_route_tokens),
    "ai.catlass.GatedActivation": plain_kernel(_gated_activation),
    "com.microsoft.MatMulNBits": _matmul_nbits,
    "MatMul": _stock_matmul,
}
