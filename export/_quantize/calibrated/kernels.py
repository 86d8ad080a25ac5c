"""Calibration's products on our own kernels. Each call takes one thread, since several run at once."""

from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes

from catlass_ep._base.arrays import Array
from catlass_ep._provider import direct
from catlass_ep.custom_ops import matmul
from catlass_ep.custom_ops._definition import Op


def run_op(op: Op, *inputs: Array, **named: Any) -> Array:
    return direct.call(op, *direct.bind(op, inputs, named), {"threads": 1})[0]


@dataclass(frozen=True)
class Bf16Matrix:
    """Serves in ``x @ matrix`` and ``x @ matrix.T``. Many CPUs multiply by it twice as fast as in fp32."""

    values: Array
    is_transposed: bool = False
    # This makes NumPy leave the product to us.
    __array_ufunc__ = None

    @property
    def T(self) -> "Bf16Matrix":
        return replace(self, is_transposed=not self.is_transposed)

    def __rmatmul__(self, x: Array) -> Array:
        narrow = x.astype(ml_dtypes.bfloat16)
        return run_op(matmul, narrow, self.values, trans_b=int(self.is_transposed), out_dtype="float32")
