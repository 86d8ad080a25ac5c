"""The low-rank update of one weight."""

import functools
from dataclasses import dataclass, field

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep.export._checkpoint.base import StoredTensor
from catlass_ep.export._checkpoint.lora.names import ExpertPlace
from catlass_ep.export._checkpoint.lora.settings import LoraSettings


@dataclass(eq=False)
class Update:
    """Its methods raise a KeyError or a ValueError if its parts do not fit the weight."""

    settings: LoraSettings
    target: str  # the module or the parameter, as PEFT names it
    parts: dict[str, StoredTensor] = field(default_factory=dict)  # by their names after "lora_"

    @property
    def is_for_embedding(self) -> bool:
        return "embedding_A" in self.parts

    def merged(self, matrix: Array) -> Array:
        """For a matrix of [outputs, inputs]."""
        down, up = _factors(self)
        matrix = _added(matrix, self._product(up, down))
        if self.settings.uses_dora:
            lengths = self.parts["magnitude_vector"].read().astype(np.float32)
            matrix *= (lengths.ravel() / np.linalg.norm(matrix, axis=1))[:, None]
        return matrix

    def factors(self) -> tuple[Array, Array]:
        """``down`` [rank, inputs] and ``up`` [outputs, rank], such that the update is ``up @ down``."""
        down, up = _factors(self)
        return down, self._strength_of(up, down) * up

    def merged_bias(self, bias: Array) -> Array:
        strength = self.settings.strength(self.target, self.parts["A"].shape[0])
        return _added(bias, strength * self.parts["B.bias"].read().astype(np.float32))

    def merged_experts(self, matrices: Array) -> Array:
        """For all experts' matrices, as [experts, outputs, inputs]."""
        count = len(matrices)
        return np.stack([_added(matrices[i], self._of_expert(i, count)) for i in range(count)])

    def merged_expert(self, matrix: Array, place: ExpertPlace, count: int) -> Array:
        update = self._of_expert(place.expert, count)
        return _added(matrix, update if place.half is None else np.split(update, 2)[place.half])

    def _of_expert(self, expert: int, count: int) -> Array:
        """A has each expert's rows together, while in B the experts' columns take turns."""
        down, up = _factors(self)
        return self._product(up[:, expert::count], np.split(down, count)[expert])

    def _product(self, up: Array, down: Array) -> Array:
        return np.asarray(self._strength_of(up, down) * up @ down)

    def _strength_of(self, up: Array, down: Array) -> float:
        if (up.ndim, down.ndim) != (2, 2) or not len(down):
            raise ValueError(f"its factors are {list(up.shape)} and {list(down.shape)}, and must be matrices")
        return self.settings.strength(self.target, len(down))


# A layer's experts may be read one by one, and they share two updates.
@functools.lru_cache(maxsize=2)
def _factors(update: Update) -> list[Array]:
    prefix = "embedding_" if update.is_for_embedding else ""
    return [update.parts[prefix + name].read().astype(np.float32) for name in "AB"]


def _added(weight: Array, update: Array) -> Array:
    if update.shape != weight.shape:
        raise ValueError(f"it changes a tensor of {list(update.shape)}, and not of {list(weight.shape)}")
    return np.asarray(weight.astype(np.float32) + update)
