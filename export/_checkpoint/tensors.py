"""Finds a decoder's parameters in a checkpoint, under the names and forms that they come in."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._checkpoint.base import FLOATS, Checkpoint
from catlass_ep.export._checkpoint.matrices import Matrix, Origin, Repacker, stack_experts
from catlass_ep.export._checkpoint.repack import ACTIVATION_TENSORS
from catlass_ep.export._families.description import DecoderConfig, Experts

# transformers keeps experts in one form and saves them in others.
_MIXTURES = ("mlp", "block_sparse_moe", "feed_forward")
_ROUTERS = ("gate", "router", "router.layer")
_JOINT_EXPERTS = [
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
]
_SINGLE_EXPERTS = [("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")]


def float_matrix(checkpoint: Checkpoint, module: str, rows: int, k: int, transposed: bool = False) -> Matrix:
    name = f"{module}.weight"
    read = checkpoint.reader(name, FLOATS, (k, rows) if transposed else (rows, k))
    return Matrix(
        module, rows, k, lambda: Weight(read().T if transposed else read()), _type_of(checkpoint, name)
    )


def _type_of(checkpoint: Checkpoint, name: str) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(checkpoint.describe(name).dtype))


class Tensors:
    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig, repacker: Repacker | None) -> None:
        self._checkpoint = checkpoint
        self._config = config
        self._repacker = repacker
        self.floats = checkpoint.floats
        self._modules = {name.rpartition(".")[0] for name in checkpoint.tensors}
        names = config.names
        self.root = self._first([root + names.final_norm for root in names.roots]).removesuffix(
            names.final_norm
        )
        self.embedding = self.root + names.embedding
        self.head = self._first(["lm_head", "language_model.lm_head"])
        if config.tied:
            self._tie()

    def _tie(self) -> None:
        """As in transformers: either matrix may stand for both, and two that differ are not tied."""
        names = self._checkpoint.tensors

        def values(module: str) -> Array:
            return self.matrix(module, self._config.vocabulary, self._config.hidden).load().values

        if self.embedding not in self._modules and self.head in self._modules:
            self.embedding = self.head
        elif self.head not in self._modules or (
            all(f"{module}.weight" in names for module in (self.head, self.embedding))
            and np.array_equal(values(self.head), values(self.embedding))
        ):
            self.head = self.embedding

    def has(self, module: str) -> bool:
        return module in self._modules

    def _first(self, modules: Sequence[str]) -> str:
        """The first that the checkpoint has, or else the first, for an error to name."""
        return next((module for module in modules if module in self._modules), modules[0])

    def matrix(self, module: str, rows: int, k: int, transposed: bool = False) -> Matrix:
        repacked = self._repacker and self._repacker.matrix(module, rows, k)
        matrix = repacked or float_matrix(self._checkpoint, module, rows, k, transposed)
        origin = Origin(module, (rows, k), self._checkpoint.row_order(module, rows), matrix.layout.order)
        return replace(matrix, origin=origin)

    def router(self, layer: str) -> tuple[str, str]:
        """The module of a layer's mixture, and that of its router."""
        mixtures = {
            f"{layer}.{mixture}.{router}": f"{layer}.{mixture}"
            for mixture in _MIXTURES
            for router in _ROUTERS
        }
        router = self._first(list(mixtures))
        return mixtures[router], router

    def experts(self, mixture: str, experts: Experts) -> list[Matrix]:
        """The gate, up and down projections, each with all experts' rows in turn."""
        count = experts.count
        width = experts.width
        hidden = self._config.hidden
        names = [f"{mixture}.experts.{kind}" for kind in _SINGLE_EXPERTS[0]]
        for first, second in _JOINT_EXPERTS:
            if any(f"{mixture}.{first}{end}" in self._checkpoint.tensors for end in ("", "_blocks")):
                both = self._joint(f"{mixture}.{first}", experts, 2 * width, hidden)
                rows = np.arange(both.rows).reshape(count, 2, width)
                rows = rows.reshape(count, width, 2).mT if experts.interleaved else rows
                down = self._joint(f"{mixture}.{second}", experts, hidden, width)
                halves = [both.take(names[half], rows[:, half].ravel()) for half in (0, 1)]
                return [*halves, stack_experts(names[2], [down])]
        kinds = _SINGLE_EXPERTS[f"{mixture}.experts.0.w1" in self._modules]
        return [
            stack_experts(
                name, [self.matrix(f"{mixture}.experts.{index}.{kind}", *shape) for index in range(count)]
            )
            for name, kind, shape in zip(names, kinds, [(width, hidden)] * 2 + [(hidden, width)], strict=True)
        ]

    def _joint(self, name: str, experts: Experts, rows: int, k: int) -> Matrix:
        count = experts.count
        if self._repacker and (repacked := self._repacker.experts(name, count, rows, k)):
            return repacked
        transposed = experts.interleaved
        read = self._checkpoint.reader(name, FLOATS, (count, k, rows) if transposed else (count, rows, k))

        def load() -> Weight:
            return Weight((read().mT if transposed else read()).reshape(-1, k))

        return Matrix(name, count * rows, k, load, _type_of(self._checkpoint, name))

    def check_all_used(self) -> None:
        checkpoint = self._checkpoint
        ignored = re.compile(
            self._config.names.ignored + (f"|{ACTIVATION_TENSORS}" if self._repacker else "")
        )
        unused = {name for name in checkpoint.unread() if not ignored.search(name)}
        # Some quantizers give every matrix a bias of zeros, or symmetric ones a zero point.
        for name in [name for name in unused if self._repacker and name.endswith((".bias", "_zero_point"))]:
            if not checkpoint.tensors[name].read().astype(np.float32).any():
                unused.remove(name)
        checkpoint.refuse_unused(unused)
