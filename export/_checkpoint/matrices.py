"""A checkpoint's matrices, which are read only when their numbers are needed, and then not kept."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from catlass_ep._base.arrays import joined
from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE
from catlass_ep.custom_ops._formats.weight import Weight


@dataclass(frozen=True)
class Layout:
    """What the weights of one node must have in common."""

    is_quantized: bool = False
    block_size: int = BLOCK_SIZE
    order: tuple[int, ...] = ()  # if set, the input that each stored column multiplies


@dataclass(frozen=True, eq=False)
class Origin:
    """How a matrix comes from a linear module of the checkpoint. An adapter must be changed in the same way.

    The matrix is ``weight[rows][:, order]``, with each row and each column multiplied by its factor.
    """

    module: str
    shape: tuple[int, int]  # of the module's weight
    rows: Array
    order: tuple[int, ...]  # as in Layout
    row_factors: Array | float = 1.0
    column_factors: Array | float = 1.0


@dataclass(frozen=True)
class Matrix:
    name: str
    rows: int
    k: int
    load: Callable[[], Weight]
    dtype: ir.DataType = ir.DataType.UINT8  # matters only for floats
    layout: Layout = Layout()
    origin: Origin | None = None

    def take(self, name: str, rows: Array) -> "Matrix":
        origin = self.origin and replace(self.origin, rows=self.origin.rows[rows])
        return replace(self, name=name, rows=len(rows), load=lambda: self.load().rows(rows), origin=origin)

    def scaled(self, factors: Array) -> "Matrix":
        """A matrix of floats, with each row multiplied by its factor."""

        def load() -> Weight:
            return Weight(self.load().values.astype(np.float32) * factors[:, None])

        return replace(self, load=load, dtype=ir.DataType.FLOAT, origin=None)

    def floats(self) -> Array:
        decoded = self.load().decode(self.k, self.layout.block_size, np.float32)
        return decoded[:, np.argsort(self.layout.order)] if self.layout.order else decoded


class Repacker(ABC):
    """Gives a quantized checkpoint's matrices in our formats. No weight changes its value."""

    method: str  # how it was quantized, for messages
    holds_floats: bool  # whether some of its codes are small floats
    not_kept: Sequence[str] = ()  # its formats that none of ours can hold

    @abstractmethod
    def matrix(self, module: str, rows: int, k: int) -> Matrix | None:
        """None for a matrix that must be read as floats."""

    def experts(self, name: str, count: int, rows: int, k: int) -> Matrix | None:
        """The same for one tensor that holds all experts."""
        return None


def stack_experts(name: str, matrices: Sequence[Matrix]) -> Matrix:
    first = matrices[0]

    def refuse(other: Matrix, reason: str) -> InputError:
        return InputError(f"'{other.name}' {reason}, which a layer of experts cannot take")

    for other in matrices:
        if other.layout.order:
            raise refuse(other, "was quantized in activation order (desc_act)")
        if (other.layout, other.dtype) != (first.layout, first.dtype):
            raise refuse(other, f"has another format than '{first.name}'")

    def load() -> Weight:
        weights = [matrix.load() for matrix in matrices]
        forms = [[(table.shape, table.dtype) for table in weight.tables()] for weight in weights]
        for other, form in zip(matrices, forms, strict=True):
            if form != forms[0]:
                raise refuse(other, f"has another format than '{first.name}'")
        return Weight(*map(joined, zip(*(weight.tables() for weight in weights), strict=True)))

    return replace(first, name=name, rows=first.rows * len(matrices), load=load, origin=None)
