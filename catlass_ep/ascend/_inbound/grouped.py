"""Products with a weight for each group of rows."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from catlass_ep import torch as ops
from catlass_ep.ascend._inbound.arguments import (
    FLOATS,
    absent,
    dtype_of,
    int4_values,
    of_rank,
    one_of,
    require,
    require_values,
    vector_of,
    widened,
)
from catlass_ep.ascend._inbound.matmul import integer_product

Tensors = list[Tensor] | None

_ACTIVATIONS = {0: "none", 1: "relu", 2: "gelu", 5: "silu"}
_SPLITS_K = 2


def grouped_matmul(
    a: list[Tensor],
    b: list[Tensor],
    group_list: Tensor | list[int] | None,
    group_list_type: int | None,
    group_type: int | None,
    split_item: int | None,
    act_type: int | None,
    out_dtype: Any,
    a_scale: Tensors,
    **by_weight: Tensors,
) -> list[Tensor]:
    is_joined = one_of("split_item", split_item or 0, (0, 1, 2, 3)) >= 2
    activation = _ACTIVATIONS[one_of("act_type", act_type or 0, _ACTIVATIONS)]
    one_of("group_type", group_type, (None, -1, 0, _SPLITS_K))
    tables = {name: tensors for name, tensors in {"b": b, **by_weight}.items() if tensors}
    for name, tensors in tables.items():
        require(len(tensors) == len(b), name, f"with {len(tensors)} tensors", "give one for each weight")
    if a_scale:
        require(len(a_scale) == len(a), "a_scale", f"with {len(a_scale)} tensors", "give one for each x")
    has_counts = one_of("group_list_type", group_list_type or 0, (0, 1)) == 1
    groups = vector_of(group_list) if isinstance(group_list, list) and group_list else group_list
    if len(a) == len(b) and b[0].dim() == 2 and group_type != _SPLITS_K:
        if isinstance(groups, Tensor):
            rows = vector_of([x.numel() // x.shape[-1] for x in a])
            mismatch = ("group_list", "with other groups than the tensors of x", "leave it out")
            require(groups.shape == rows.shape, *mismatch)
            require_values(groups == (rows if has_counts else rows.cumsum(0)), *mismatch)
        results = [
            _product(
                x.flatten(0, -2),
                a_scale[i] if a_scale else None,
                activation,
                out_dtype,
                {},
                **{name: tensors[i] for name, tensors in tables.items()},
            ).unflatten(0, x.shape[:-1])
            for i, x in enumerate(a)
        ]
        return [torch.cat(results)] if is_joined else results

    require(len(a) == 1, "a", f"with {len(a)} tensors", "give one, or one for each weight")
    require(isinstance(groups, Tensor), "group_list", "as None for one x and several weights", "give it")
    require(len({x.shape for x in b}) == 1, "b", "in several shapes for one x", "give one shape")
    settings: dict[str, Any] = {"group_list": groups, "group_list_type": int(has_counts)}
    x = of_rank("a", a[0], 2)
    if group_type == _SPLITS_K:
        x, settings = x.t(), settings | {"group_axis": "k", "trans_a": 1}
    stacked = {name: tensors[0] if len(b) == 1 else torch.stack(tensors) for name, tensors in tables.items()}
    y = _product(x, a_scale[0] if a_scale else None, activation, out_dtype, settings, **stacked)
    if is_joined:
        return [y]
    require(isinstance(group_list, list), "split_item", "below 2 with a tensor as group_list", "give 2 or 3")
    assert isinstance(group_list, list)
    require(group_type != _SPLITS_K, "split_item", "below 2 with groups along K", "give 2 or 3")
    # torch_npu sizes the parts as if the list held ends, whatever its type.
    require(not has_counts, "group_list_type", "as 1 with split_item below 2", "give each group's end")
    return [y[first:end].clone() for first, end in pairwise([0, *group_list])]


def _product(
    a: Tensor,
    a_scale: Tensor | None,
    activation: str,
    out_dtype: Any,
    settings: dict[str, Any],
    b: Tensor,
    bias: Tensor | None = None,
    b_scale: Tensor | None = None,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    if one_of("a", a.dtype, (*FLOATS, torch.int8)) == torch.int8:
        absent("for an int8 x", scale=scale, offset=offset)
        one_of("b", b.dtype, [torch.int8])
        dtype = dtype_of("out_dtype", out_dtype, a.dtype, (*FLOATS, torch.int8, torch.int32))
        if activation == "none":
            return integer_product(a, b, a_scale, b_scale, bias, dtype, **settings)
        require(dtype in FLOATS, "act_type", f"for {dtype}", "ask for floats")
        y = integer_product(a, b, a_scale, b_scale, bias, torch.float32, **settings)
        options = {"approximate": "tanh"} if activation == "gelu" else {}
        activated: Tensor = getattr(functional, activation)(y, **options)
        return activated.to(dtype)
    absent("for a float x", a_scale=a_scale, b_scale=b_scale)
    dtype = dtype_of("out_dtype", out_dtype, a.dtype, FLOATS)
    if one_of("b", b.dtype, (a.dtype, torch.int8, torch.int32)) == a.dtype:
        absent("for a float weight", scale=scale, offset=offset)
    else:
        require(scale is not None, "scale", "as None for an integer weight", "give it")
        assert scale is not None
        b = widened(b if b.dtype == torch.int8 else int4_values(b), scale, offset).to(a.dtype)
    product: Tensor = ops.matmul(a, b, bias, activation=activation, out_dtype=dtype, **settings)
    return product


def _expert_product(
    a: Tensor, b: Tensor, a_scale: Tensor | None, b_scale: Tensor | None, **groups: Any
) -> Tensor:
    one_of("a", a.dtype, [torch.int8])
    one_of("b", b.dtype, [torch.int8])
    form = "nz" if of_rank("b", b, 3, 5).dim() == 5 else "nd"
    return integer_product(a, b, a_scale, b_scale, None, torch.float32, b_format=form, **groups)


def _quantized_swiglu(y: Tensor) -> tuple[Tensor, Tensor]:
    codes, scale = ops.dynamic_quant(ops.swi_glu(y, out_dtype=torch.float32))
    return codes, scale.squeeze(-1)


def grouped_swiglu(**arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    codes, scale = _quantized_swiglu(_expert_product(**arguments))
    return codes, scale, scale.new_zeros(())


def grouped_swiglu_v2(
    b: list[Tensor], b_scale: list[Tensor], group_list_type: int | None, **arguments: Any
) -> tuple[Tensor, Tensor]:
    require(len(b_scale) == len(b), "b_scale", f"with {len(b_scale)} tensors", "give one for each weight")
    weight, scales = (tensors[0] if len(b) == 1 else torch.stack(tensors) for tensors in (b, b_scale))
    kind = one_of("group_list_type", group_list_type or 0, (0, 1))
    return _quantized_swiglu(_expert_product(b=weight, b_scale=scales, group_list_type=kind, **arguments))


def grouped_finalize(
    logit: Tensor | None,
    row_index: Tensor | None,
    shared: Tensor | None,
    shared_weight: float | None,
    shared_offset: int | None,
    batch: int | None,
    out_dtype: Any,
    group_list: Tensor,
    group_list_type: int | None,
    **arguments: Any,
) -> Tensor:
    dtype_of("out_dtype", out_dtype, torch.float32, [torch.float32])
    require(row_index is not None, "row_index", "as None", "give each row's token")
    assert row_index is not None
    kind = one_of("group_list_type", 1 if group_list_type is None else group_list_type, (0, 1))
    groups = {"group_list": group_list, "group_list_type": kind}
    rows = _expert_product(**arguments, **groups)
    y: Tensor = ops.finalize_routing(
        rows,
        rows.new_ones(rows.shape[0]) if logit is None else logit,
        row_index.long(),
        shared,
        batch=batch or rows.shape[0],
        shared_weight=1.0 if shared_weight is None else shared_weight,
        shared_offset=shared_offset or 0,
        **groups,
    )
    return y
