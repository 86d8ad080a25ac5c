"""A LoRA adapter in the form that the graph's linear nodes take (csrc/nodes/lora.h)."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from catlass_ep import _native
from catlass_ep._base.arrays import Array

AdaptedRows = _native.AdaptedRows

_ONNX_TYPES = {"float32": 1, "uint8": 2, "bfloat16": 16}


class PartUpdate(NamedTuple):
    """Of one of a node's weights: ``up @ down[first_rank:][:rank]``."""

    first_rank: int = 0
    up: Array | None = None  # [outputs, rank]; None leaves the weight as it is


class NodeUpdate(NamedTuple):
    node: str
    k: int
    down: Array  # floats [ranks, k], or 8-bit codes as QuantLinear takes them
    down_scales: Array | None
    parts: Sequence[PartUpdate]

    def arrays(self) -> list[Array]:
        arrays = [self.down, self.down_scales, *(part.up for part in self.parts)]
        return [array for array in arrays if array is not None]


class Lora(_native.Lora):
    """It never changes, so any number of requests may share it."""

    def __init__(self, updates: Iterable[NodeUpdate], isa: str, changes_vision: bool = False) -> None:
        super().__init__(isa)
        self.changes_vision = changes_vision  # the updates lack that part
        digest = xxhash.xxh3_128()
        for update in updates:
            ups = [(part.first_rank, _tensor(part.up)) for part in update.parts]
            self.add(update.node, update.k, _tensor(update.down), _tensor(update.down_scales), ups)
            layout = [(part.first_rank, part.up is None) for part in update.parts]
            digest.update(repr([update.node, layout]).encode())
            for array in update.arrays():
                digest.update(array.tobytes())
        self.digest = digest.hexdigest()


def _tensor(array: Array | None) -> tuple[int, Array] | None:
    return None if array is None else (_ONNX_TYPES[array.dtype.name], np.ascontiguousarray(array))
