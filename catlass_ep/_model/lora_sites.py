"""What an export records for adapters: how each linear node's weights come from the checkpoint's.

An export fuses, splits, reorders and rescales matrices. An adapter's update must undergo the same.
"""

import base64

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from catlass_ep._base.arrays import Array, bfloat16


class WeightSite(BaseModel):
    """One of a node's weights."""

    source: str  # the checkpoint's weight, under the name that adapters have for it
    shape: tuple[NonNegativeInt, NonNegativeInt]  # of the source
    rows: list[tuple[NonNegativeInt, NonNegativeInt]]  # the ranges of the source's rows that the weight has
    row_factors: str = ""  # see pack_factors

    def fit_rows(self, matrix: Array) -> Array:
        """Does to the rows of a matrix what was done to the source's."""
        chosen = np.concatenate([matrix[start:end] for start, end in self.rows])
        return np.asarray(chosen * _unpack_factors(self.row_factors)[:, None])


class NodeSite(BaseModel):
    node: str
    is_quantized: bool
    weights: list[WeightSite]
    column_order: str = ""  # see pack_order
    column_factors: str = ""

    def fit_columns(self, matrix: Array) -> Array:
        if self.column_order:
            matrix = matrix[:, np.frombuffer(base64.b64decode(self.column_order), "<i4")]
        return np.asarray(matrix * _unpack_factors(self.column_factors))


class LoraSites(BaseModel):
    base: str = ""  # the checkpoint's hub id, if it came from there
    nodes: list[NodeSite]


def pack_order(order: tuple[int, ...]) -> str:
    return base64.b64encode(np.array(order, "<i4").tobytes()).decode()


def pack_factors(factors: Array | float) -> str:
    """One for each row or column, or one for all. Empty if all are 1."""
    # Powers of two are exact in bf16. Other factors belong to quantized weights, which lose more than that.
    array = np.asarray(factors, bfloat16())
    return "" if (array == 1).all() else base64.b64encode(array.tobytes()).decode()


def _unpack_factors(text: str) -> Array:
    factors = np.frombuffer(base64.b64decode(text), bfloat16()).astype(np.float32)
    return factors if text else np.ones(1, np.float32)
