"""Measures how much the logits depend on the rounding of each matrix, and on each token at that matrix.

With gradients, one forward and one backward pass serve all matrices; trying them in turn would take a pass
for each. All rows of a matrix get similar errors, so only a few trial rows are rounded.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx_ir as ir

from catlass_ep._base.progress import Meter
from catlass_ep._engine.divergence import divergence_of_change, label_gradient
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, Format
from catlass_ep.custom_ops._linear.dense import matmul_rows
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._graph.weights import is_tied
from catlass_ep.export._quantize.calibrated.cores import in_parallel
from catlass_ep.export._quantize.calibrated.disk_spill import DiskSpill
from catlass_ep.export._quantize.calibrated.feedback import ErrorFeedback
from catlass_ep.export._quantize.calibrated.gptq import round_matrix
from catlass_ep.export._quantize.calibrated.moments import Moments
from catlass_ep.export._quantize.calibrated.nodes import LoadedNode, Values
from catlass_ep.export._quantize.calibrated.stages import Stage, token_pieces, token_rows
from catlass_ep.export._quantize.schemes import round_to_nearest

_TRIAL_ROWS = 64
_TRIAL_CANDIDATES = 3


@dataclass
class Sensitivity:
    """Weights and nodes go by their names."""

    losses: dict[str, float] = field(default_factory=dict)  # the KL divergence that each weight causes
    importance: dict[str, list[Array]] = field(default_factory=dict)  # of each token, batch by batch
    logit_squares: float = 0.0  # the sum of the squares of the logits' gradient
    # A tied table's use as an embedding counts as these further inputs of the output layer. Each has the
    # importance of all real ones together.
    lookup_inputs: Array | None = None

    def add(self, other: "Sensitivity") -> None:
        for weight, loss in other.losses.items():
            self.losses[weight] = self.losses.get(weight, 0) + loss
        for node, importance in other.importance.items():
            self.importance.setdefault(node, []).extend(importance)
        self.logit_squares += other.logit_squares


def measure_sensitivity(
    tables: dict[ir.Value, ir.Value],
    stages: list[Stage],
    embedded: list[Values],
    rated: Collection[ir.Value],
    fmt: Format,
    spill: DiskSpill,
    meter: Meter,
) -> Sensitivity:
    """Rounds the weights in ``rated`` to ``fmt`` as a trial.

    ``embedded`` has the embeddings' outputs for each batch, and ``tables`` the weight behind each.
    """
    trial = _Trial(rated, fmt, spill)
    batches = embedded
    for stage in stages:
        batches = trial.forward(stage, [dict(values) for values in batches])
        meter.advance(0.5 / len(stages))
    gradients: list[Values] = [{} for _ in embedded]
    found = Sensitivity()
    for stage in reversed(stages):
        for of_batch in trial.backward(stage, gradients):
            found.add(of_batch)
        meter.advance(0.5 / len(stages))
    for output, table in tables.items():
        if table in rated:
            x = token_rows(embedded, output)
            dx = np.concatenate([batch[output] for batch in gradients])
            change = round_to_nearest(str(table.name), x, fmt).decode(x.shape[1], BLOCK_SIZE, np.float32) - x
            found.add(_losses([table], dx, change))
            if is_tied(table):
                found.lookup_inputs = dx.reshape(x.shape) / np.sqrt(np.float32(found.logit_squares or 1))
    return found


class _Trial:
    def __init__(self, rated: Collection[ir.Value], fmt: Format, spill: DiskSpill) -> None:
        self._rated = rated
        self._format = fmt
        self._spill = spill

    def forward(self, stage: Stage, batches: list[Values]) -> list[Values]:
        """Saves the stage's inputs, rounds each matrix's trial rows, and returns the next stage's inputs."""
        for number, values in enumerate(batches):
            self._spill.put((stage, number), [values[value] for value in stage.inputs])
        for node in stage.load(in_bf16=True):
            if node.weights and node.weights[0] in self._rated:
                self._spill.put(node.node, self._trial_errors(node, batches))
            if node.weights and stage.is_last:
                break  # the logits are large, and not needed yet
            in_parallel(node.run_forward, batches)
        return list(map(stage.keep_live, batches))

    def _trial_errors(self, node: LoadedNode, batches: list[Values]) -> tuple[Array, Array]:
        """Of the trial rows, which are scaled to a norm of 1. Also returns the norms of all rows."""
        feedback = ErrorFeedback(Moments(node.name, token_pieces(batches, node.inputs["x"])), self._format)
        row_norms = _norms(node.matrix)
        chosen = np.linspace(0, len(row_norms) - 1, _TRIAL_ROWS).astype(int)
        rows = node.matrix[chosen] / np.maximum(row_norms[chosen], 1e-30)[:, None]
        weight = round_matrix(node.name, rows, feedback, self._format, _TRIAL_CANDIDATES)
        return weight.decode(rows.shape[1], BLOCK_SIZE, np.float32) - rows, row_norms

    def backward(self, stage: Stage, gradients: list[Values]) -> list[Sensitivity]:
        """Takes each batch's gradients through the stage, and returns what each has shown."""
        nodes = stage.load(in_bf16=True)
        trials = {node: self._spill.pop(node.node) for node in nodes if node.node in self._spill}
        return in_parallel(partial(self._backward, stage, nodes, trials), enumerate(gradients))

    def _backward(
        self,
        stage: Stage,
        nodes: list[LoadedNode],
        trials: dict[LoadedNode, tuple[Array, Array]],
        batch: tuple[int, Values],
    ) -> Sensitivity:
        """As in gradient checkpointing, the batch first runs again from the stage's saved inputs."""
        number, gradients = batch
        values = dict(zip(stage.inputs, self._spill.pop((stage, number)), strict=True))
        tape = [(node, node.run(values)) for node in nodes]
        found = Sensitivity()
        if stage.is_last:
            logits = stage.nodes[-1].outputs[0]
            gradients[logits] = label_gradient(values[logits], np.random.default_rng(number))
            found.logit_squares = float(np.vdot(gradients[logits], gradients[logits]))
        for node, backpropagate in reversed(tape):
            d_products = backpropagate(gradients)
            if d_products is not None:
                # A token counts by its gradient's norm. With its square, a few would drown the rest.
                found.importance[node.name] = [_norms(d_products).ravel()]
                if node in trials:
                    found.add(_losses(node.weights, d_products, _change(node, values, *trials[node])))
        return found


def _norms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.vecdot(rows, rows)))


def _change(node: LoadedNode, values: Values, trial_errors: Array, row_norms: Array) -> Array:
    """What rounding would do to the node's products, if each row had the error of a trial row."""
    changes = matmul_rows(values[node.inputs["x"]], trial_errors.T)
    if node.num_experts:
        experts = values[node.inputs["experts"]]
        by_expert = row_norms.reshape(len(node.weights), node.num_experts, -1).swapaxes(0, 1)
        row_norms = by_expert.reshape(node.num_experts, -1)[experts]
        changes = changes.reshape(*experts.shape[:-1], -1, _TRIAL_ROWS)
    rows = row_norms.shape[-1]
    return np.asarray(np.tile(changes, -(-rows // _TRIAL_ROWS))[..., :rows] * row_norms)


def _losses(weights: list[ir.Value], gradient: Array, change: Array) -> Sensitivity:
    """The columns of ``gradient`` and ``change`` are the products of the weights, side by side."""
    shape = (len(gradient), -1, change.shape[-1])
    by_column = divergence_of_change(gradient.reshape(shape), change.reshape(shape))
    ends = np.cumsum([dims_of(weight)[0] for weight in weights])
    # A weight of experts has more rows than a product has columns, so the split is by proportion.
    by_weight = np.split(by_column, ends[:-1] * len(by_column) // ends[-1])
    return Sensitivity({str(w.name): float(part.sum()) for w, part in zip(weights, by_weight, strict=True)})
