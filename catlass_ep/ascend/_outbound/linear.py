"""Nodes that multiply by constant weights."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from catlass_ep.ascend._outbound.node import Kernel, Node, Refused, Run, expect_shape
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.ascend._outbound.weights import DeviceWeight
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
    by_token = node["compute"] == "int8_token"
    node.compute = "int8_token" if by_token else node.compute
    stored = [Weight(*(node.take(first + i) for i in range(3))) for first in firsts if node.has(first)]
    return [DeviceWeight(npu, weight, node["k"], node["block_size"], by_token, experts) for weight in stored]


def _products(weights: list[DeviceWeight], x: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.float().reshape(x.shape[:-1].numel(), x.shape[-1])
    z = torch.cat([weight.times(rows) for weight in weights], -1)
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
    weights, activate = _weights(npu, node, (1, 6, 9)), ACTIVATIONS[node["activation"]]

    def kernel(run: Run) -> None:
        z = _products(weights, run.tensor(0), run.tensor(4))
        gate, up = z.tensor_split(2, -1) if node["gated"] else (z, 1)
        run.give(_plus(activate(gate) * up, run.tensor(5)))

    return kernel


def _expert_linear(npu: Npu, node: Node) -> Kernel:
    if node.has(10) or (node["alpha"], node["beta"], node["limit"]) != (1, 0, 0):
        raise Refused("it has biases or a clamped SwiGLU")
    count, activate = node["num_experts"], ACTIVATIONS[node["activation"]]
    weights = _weights(npu, node, (2, 7), count)

    def kernel(run: Run) -> None:
        x, experts, mix = run.tensor(0), run.array(1), run.tensor(5)
        if experts.size and not 0 <= experts.min() <= experts.max() < count:
            raise ValueError(f"experts run from {experts.min()} to {experts.max()}, but there are {count}")
        expect_shape("x", x.shape[:-1], experts.shape[:-1] if mix is None else experts.shape)
        order = np.argsort(experts, axis=None, kind="stable")
        sources = order // experts.shape[-1] if mix is None else order
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])[npu.put(sources)]
        counts = npu.put(np.bincount(experts.ravel(), minlength=count))
        gate, *up = (weight.times(rows, counts) for weight in weights)
        z = (activate(gate) * (up[0] if up else 1))[npu.put(np.argsort(order))]
        z = z.reshape(*experts.shape, z.shape[1])
        if mix is not None:
            expect_shape("mix", mix.shape, experts.shape)
            z = _plus((z * mix[..., None]).sum(-2), run.tensor(6))
        run.give(z)

    return kernel


def _matmul_nbits(npu: Npu, node: Node) -> Kernel:
    if node["bits"] not in (4, 8):
        raise Refused(f"it has {node['bits']} bits")
    n, size = node["N"], node["block_size"]
    codes, *tables = (node.take(index) for index in (1, 2, 3))
    stored = Weight(
        codes.reshape(n, -1, size * node["bits"] // 8),
        *(x if x is None else x.reshape(n, -1) for x in tables),
    )
    weights = [DeviceWeight(npu, stored, node["K"], size)]
    return lambda run: run.give(_products(weights, run.tensor(0), run.tensor(5)))


def _stock_matmul(npu: Npu, node: Node) -> Kernel:
    if (matrix := node.take(1)).ndim != 2:
        raise Refused("its weight is not a matrix")
    weights = [DeviceWeight(npu, Weight(matrix.T), len(matrix), 0)]
    return lambda run: run.give(_products(weights, run.tensor(0), None))


BUILDERS = {
    "ai.catlass.QuantLinear": _quant_linear,
    "ai.catlass.ExpertLinear": _expert_linear,
    "com.microsoft.MatMulNBits": _matmul_nbits,
    "MatMul": _stock_matmul,
}
