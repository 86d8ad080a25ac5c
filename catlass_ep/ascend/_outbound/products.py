"""The general matrix ops, in the forms that torch_npu has."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from catlass_ep.ascend._outbound.linear import ACTIVATIONS
from catlass_ep.ascend._outbound.matmuls import exact_product, in_fp16_range, in_tiles, joined
from catlass_ep.ascend._outbound.node import Kernel, Node, Refused, Run, expect_shape
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.custom_ops._operands.operands import Storage

_COMMON = "trans_a trans_b out_dtype"


def _operands(node: Node, run: Run) -> tuple[Tensor, Tensor]:
    a, b = (
        x.mT if node[f"trans_{name}"] else x for name, x in zip("ab", map(run.tensor, (0, 1)), strict=True)
    )
    expect_shape("b", b.shape, [*b.shape[:-2], a.shape[-1], b.shape[-1]])
    return a.contiguous(), b


def _require_types(node: Node, *inputs: int) -> None:
    """These inputs must be int8, and the result must not be."""
    for index in inputs:
        if node.types[index] != ir.DataType.INT8:
            raise Refused(f"its input {index} is not int8")
    if node["out_dtype"] == ir.DataType.INT8:
        raise Refused("its result is int8")


class _Groups:
    """The host knows these groups, so each has a plain product. A grouped one cannot give exact sums."""

    def __init__(self, npu: Npu, node: Node, group_list: np.ndarray | None, rows: int) -> None:
        self.counts, self._owners = None, None
        if group_list is not None:
            counts = group_list if node["group_list_type"] else np.diff(group_list, prepend=0)
            if (counts < 0).any() or counts.sum() > rows:
                raise ValueError(f"group_list gives counts of {counts.tolist()}, but there are {rows} rows")
            self.counts, self._owners = counts.tolist(), npu.put(np.repeat(np.arange(len(counts)), counts))

    def product(self, a: Tensor, b: Tensor, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        if self.counts is None:
            return multiply(a, b)
        parts = zip(self.used(a).split(self.counts), b, strict=True)
        return joined([multiply(*part).float() for part in parts], 0)

    def by_row(self, table: Tensor) -> Tensor:
        return table if self._owners is None or table.dim() == 1 else table[self._owners]

    def used(self, y: Tensor) -> Tensor:
        return y if self._owners is None else y[: len(self._owners)]

    def filled(self, y: Tensor, rows: int) -> Tensor:
        return y if self._owners is None else torch.cat([y, y.new_zeros(rows - len(y), y.shape[1])])


def _batched(a: Tensor, b: Tensor) -> Tensor:
    """On each batch axis, the smaller operand's matrices repeat."""
    a, b = (x[(None,) * (max(a.dim(), b.dim()) - x.dim())] for x in (a, b))
    for axis, sizes in enumerate(zip(a.shape[:-2], b.shape[:-2], strict=True)):
        if sizes[0] != sizes[1]:
            a, b = (
                x.repeat_interleave(max(sizes) // x.shape[axis] if min(sizes) else 0, axis)
                if x.shape[axis]
                else x
                for x in (a, b)
            )
    expect_shape("the batch of b", b.shape[:-2], a.shape[:-2])
    return a @ b


def _matmul(npu: Npu, node: Node) -> Kernel:
    node.refuse_all_but("a b bias c group_list", f"{_COMMON} alpha beta activation group_list_type")
    _require_types(node)
    if node["activation"] not in ACTIVATIONS:
        raise Refused(f"its activation is {node['activation']}")

    def kernel(run: Run) -> None:
        (a, b), bias, c = _operands(node, run), run.tensor(2), run.tensor(3)
        if node["out_dtype"] or node["alpha"] != 1 or bias is not None or c is not None:
            # An NPU gives the product in its operands' type, and ours is rounded only once.
            a, b = a.float(), b.float()
        groups = _Groups(npu, node, run.array(4), a.shape[-2])
        z = groups.product(a, b, _batched).float() * node["alpha"]
        if c is not None and node["beta"]:
            expect_shape("c", c.shape, z.shape if groups.counts is None else [len(a), z.shape[1]])
            z = z + node["beta"] * groups.used(c).float()
        z = z if bias is None else z + groups.by_row(bias)
        run.give(groups.filled(ACTIVATIONS[node["activation"]](z), len(a)))

    return kernel


def _quant_matmul(npu: Npu, node: Node) -> Kernel:
    node.refuse_all_but("a b a_scale b_scale bias group_list", f"{_COMMON} a_mode b_mode group_list_type")
    _require_types(node, 0, 1)
    if node["b_mode"] == "block" or (node.has(3) and node.types[3] == ir.DataType.UINT64):
        raise Refused("its b_scale is by block, or packed")

    def kernel(run: Run) -> None:
        (a, b), (a_scale, b_scale, bias) = _operands(node, run), map(run.tensor, (2, 3, 4))
        groups = _Groups(npu, node, run.array(5), len(a))
        y = groups.product(a, b, partial(exact_product, npu))
        y = y if b_scale is None else y * groups.by_row(b_scale).float()
        y = y if a_scale is None else y * groups.used(a_scale.float().expand(len(a)))[:, None]
        run.give(groups.filled(y if bias is None else y + groups.by_row(bias), len(a)))

    return kernel


def _dequant_matmul(npu: Npu, node: Node) -> Kernel:
    node.refuse_all_but("a b scale offset", _COMMON)
    _require_types(node, 1)

    def kernel(run: Run) -> None:
        (a, b), scale, offset = _operands(node, run), run.tensor(2), run.tensor(3)
        half, largest = in_fp16_range(a.float()) if a.numel() else (a, 1)
        step = a.new_full((b.shape[1],), 1 / 128, dtype=torch.float16)

        def product(rows: Tensor, tile: Tensor, n: slice) -> Tensor:
            own = None if offset is None else offset.half().expand_as(step)[n].contiguous()
            y: Tensor = npu("npu_weight_quant_batchmatmul", a=rows, b=tile, scale=step[n], offset=own)
            return y.float()

        y = in_tiles(half, b, product) * largest * 128
        run.give(y if scale is None else y * scale.float())

    return kernel


def _projected(npu: Npu, z: Tensor, w: Tensor, scale: Tensor | None, smooth: Tensor | None) -> Tensor:
    """A stage of AttentionPost, on [heads, tokens, K]."""
    expect_shape("a weight", w.shape, [len(z), z.shape[2], w.shape[2]])
    if scale is None:
        return z @ w
    # npu_dynamic_quant takes only 16 bits, which would move some of the codes.
    z = z.float() if smooth is None else z.float() * smooth
    steps = z.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    codes = (z / steps).round().to(torch.int8)
    return torch.stack([exact_product(npu, *head) for head in zip(codes, w, strict=True)]) * steps * scale


def _attention_post(npu: Npu, node: Node) -> Kernel:
    plain = None
    if node["w_o_format"] != "nd":
        stored = node.take(2)
        read = Storage(format=node["w_o_format"], rows=node["k"], columns=node["n"]).read(stored)
        plain = npu.constant(read.astype(stored.dtype))

    def kernel(run: Run) -> None:
        x, w_o = run.tensor(0), run.tensor(2) if plain is None else plain
        u = _projected(npu, x.flatten(0, 1).transpose(0, 1), run.tensor(1), run.tensor(3), run.tensor(4))
        u = u.transpose(0, 1).flatten(1).to(x.dtype)
        y = _projected(npu, u[None], w_o[None], run.tensor(5), run.tensor(6))[0]
        run.give(y.unflatten(0, x.shape[:2]), u.unflatten(0, x.shape[:2]))

    return kernel


BUILDERS = {
    "ai.catlass.AttentionPost": _attention_post,
    "ai.catlass.Matmul": _matmul,
    "ai.catlass.QuantMatmul": _quant_matmul,
    "ai.catlass.DequantMatmul": _dequant_matmul,
}
