"""The four functions of ``torch_catlass``. ``out_dtype`` is a name such as "float16", or a torch type."""

from collections.abc import Sequence
from typing import Any

import torch

from catlass_ep._base.errors import InputError
from catlass_ep.torch._ops import FUNCTIONS

Tensor = torch.Tensor


def _as_stored(name: str, matrix: Tensor) -> tuple[Tensor, bool]:
    if matrix.ndim != 2:
        raise InputError(f"{name} has shape {list(matrix.shape)}, but must be a matrix")
    if matrix.is_contiguous():
        return matrix, False
    if matrix.T.is_contiguous():
        return matrix.T, True
    raise InputError(f"{name} has the strides {matrix.stride()}, but must be contiguous or a transposed view")


def _product(mat1: Tensor, mat2: Tensor, out_dtype: Any, variant: str) -> Tensor:
    (a, trans_a), (b, trans_b) = _as_stored("mat1", mat1), _as_stored("mat2", mat2)
    if mat1.shape[1] != mat2.shape[0]:
        raise InputError(f"mat1 has K={mat1.shape[1]}, but mat2 has K={mat2.shape[0]}")
    y: Tensor = FUNCTIONS["matmul"](
        a, b, trans_a=trans_a, trans_b=trans_b, out_dtype=out_dtype, variant=variant
    )
    return y


def basic_matmul(mat1: Tensor, mat2: Tensor, out_dtype: Any) -> Tensor:
    """``mat1 @ mat2`` by Matmul's variant ``basic``. A transposed view is read in place."""
    return _product(mat1, mat2, out_dtype, "basic")


def optimized_matmul(mat1: Tensor, mat2: Tensor, out_dtype: Any) -> Tensor:
    """``mat1 @ mat2`` by Matmul's variant ``optimized``. A transposed view is read in place."""
    return _product(mat1, mat2, out_dtype, "optimized")


def grouped_matmul(
    mat1: Tensor,
    mat2: Tensor,
    group_list: Tensor,
    out_dtype: Any,
    trans_a: bool = False,
    trans_b: bool = False,
    split_k: bool = False,
) -> Tensor:
    """Matmul by groups. ``group_list`` holds prefix sums that end at the size of the split axis.

    Without ``split_k``, mat1 is [M, K], and mat2 is [G, K, N] or with ``trans_b`` [G, N, K]. With it,
    ``trans_a`` must be set; mat1 is [K, M], mat2 is [K, N], and the result is [G, M, N].
    """
    if bool(trans_a) != bool(split_k) or (split_k and trans_b):
        raise InputError("split_k needs trans_a and no trans_b; without split_k, trans_a must be false")
    # While a module is traced, the list has no values.
    if not torch.compiler.is_compiling() and (total := int(group_list[-1:].sum())) != len(mat1):
        raise InputError(f"group_list ends at {total}, but the split axis has {len(mat1)} entries")
    axis = "k" if split_k else "m"
    y: Tensor = FUNCTIONS["matmul"](
        mat1,
        mat2,
        group_list=group_list,
        group_axis=axis,
        trans_a=trans_a,
        trans_b=trans_b,
        out_dtype=out_dtype,
    )
    return y


def conv_bias(
    fmap: Tensor,
    filter: Tensor,
    bias: Tensor,
    strides: Sequence[int],
    pads: Sequence[int],
    dilations: Sequence[int],
    out_dtype: Any,
) -> Tensor:
    """Conv in three dimensions, on [N, C, D, H, W]. Each of the pads applies to both ends of its axis."""
    if fmap.ndim != 5 or len(pads) != 3:
        raise InputError(f"fmap has {fmap.ndim} axes and pads {len(pads)} entries, but they need 5 and 3")
    dtype = getattr(torch, str(out_dtype).removeprefix("torch."), None)
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise InputError(f"out_dtype is {out_dtype!r}; choose from float32, float16, bfloat16")
    # Conv writes its input's type, so another one comes from fp32, with a single rounding.
    operands = [tensor if dtype == fmap.dtype else tensor.float() for tensor in (fmap, filter, bias)]
    y: Tensor = FUNCTIONS["conv"](*operands, strides=strides, pads=[*pads, *pads], dilations=dilations)
    return y.to(dtype)
