"""Measures how much the logits depend on the rounding of each matrix, and on each token at that matrix.

With gradients, one forward and one backward pass serve all matrices; trying them in turn would take a pass
for each. All rows of a matrix get similar errors, so only a few trial rows are rounded.
"""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from catlass_ep._base.progress import Meter
from catlass_ep._engine.divergence import divergence_of_change, label_gradient
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, Format
from catlass_ep.custom_ops._linear.dense import matmul_rows
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._graph.weights import is_tied
from catlass_ep.export._quantize.calibrated import gptq
from catlass_ep.export._quantize.calibrated.disk_spill import DiskSpill
from catlass_ep.export._quantize.calibrated.nodes import LoadedNode, Values
from catlass_ep.export._quantize.calibrated.stages import Stage, token_rows
from catlass_ep.export._quantize.schemes import round_to_nearest

_TRIAL_ROWS = 64
_TRIAL_CANDIDATES = 3


def _norms(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.vecdot(rows, rows)))


class Sensitivity:
    """``measure`` rounds the weights in ``rated`` to ``fmt`` as a trial, and fills in the public fields."""

    def __init__(self, rated: Collection[ir.Value], fmt: Format, spill: DiskSpill) -> None:
        self.losses: dict[ir.Value, float] = defaultdict(float)  # the KL divergence that each weight causes
        self.importance: dict[ir.Node, list[Array]] = defaultdict(list)  # of each token, batch by batch
        # What a tied table's use as an embedding adds to the output layer's Hessian, per unit of importance.
        self.lookup_hessian: Array | float = 0.0
        self._rated = rated
        self._format = fmt
        self._spill = spill
        self._trial_errors: dict[ir.Node, Array] = {}  # of the trial rows, which are scaled to a norm of 1
        self._logit_squares = 0.0  # the sum of the squares of the logits' gradient

    def measure(
        self, tables: dict[ir.Value, ir.Value], stages: list[Stage], embedded: list[Values], meter: Meter
    ) -> None:
        """``embedded`` has the embeddings' outputs for each batch, and ``tables`` the weight behind each."""
        batches = embedded
        for stage in stages:
            batches = self._forward(stage, [dict(values) for values in batches])
            meter.advance(0.4 / len(stages))
        gradients: list[Values] = [{} for _ in embedded]
        for stage in reversed(stages):
            self._backward(stage, gradients)
            meter.advance(0.6 / len(stages))
        for output, table in tables.items():
            if table in self._rated:
                dx = np.concatenate([batch[output] for batch in gradients])
                self._rate_table(table, token_rows(embedded, output), dx)

    def _rate_table(self, table: ir.Value, x: Array, dx: Array) -> None:
        """Rounds x, the rows that the text looked up. Their gradient dx is [sequences, tokens, width]."""
        rounded = round_to_nearest(str(table.name), x, self._format)
        self._add_losses([table], dx, rounded.decode(x.shape[1], BLOCK_SIZE, np.float32) - x)
        if is_tied(table):
            dx = dx.reshape(x.shape)
            self.lookup_hessian = dx.T @ dx / (self._logit_squares or 1)

    def _forward(self, stage: Stage, batches: list[Values]) -> list[Values]:
        """Saves the stage's inputs, rounds each matrix's trial rows, and returns the next stage's inputs."""
        for number, values in enumerate(batches):
            self._spill.put((stage, number), [values[value] for value in stage.inputs])
        for node in stage.load():
            if node.weights and node.weights[0] in self._rated:
                x = token_rows(batches, node.inputs["x"])
                hessian = gptq.hessian_of(x, gptq.default_importance(x), node.name)
                feedback = gptq.ErrorFeedback(hessian, len(x), self._format)
                rows = node.matrix[np.linspace(0, len(node.matrix) - 1, _TRIAL_ROWS).astype(int)]
                rows /= np.maximum(_norms(rows), 1e-30)[:, None]
                weight = gptq.round_matrix(node.name, rows, feedback, self._format, _TRIAL_CANDIDATES)
                self._trial_errors[node.node] = weight.decode(x.shape[1], BLOCK_SIZE, np.float32) - rows
            if node.weights and stage.is_last:
                break  # the logits are large, and not needed yet
            for values in batches:
                node.run(values)
        return list(map(stage.keep_live, batches))

    def _backward(self, stage: Stage, gradients: list[Values]) -> None:
        """As in gradient checkpointing, each batch first runs again from the stage's saved inputs."""
        nodes = stage.load()
        row_norms = {node: _norms(node.matrix) for node in nodes if node.node in self._trial_errors}
        random = np.random.default_rng(0)
        for number, batch_gradients in enumerate(gradients):
            values = dict(zip(stage.inputs, self._spill.pop((stage, number)), strict=True))
            tape = [(node, node.run(values)) for node in nodes]
            if stage.is_last:
                logits = stage.nodes[-1].outputs[0]
                batch_gradients[logits] = label_gradient(values[logits], random)
                self._logit_squares += float(np.vdot(batch_gradients[logits], batch_gradients[logits]))
            for node, backpropagate in reversed(tape):
                d_products = backpropagate(batch_gradients)
                if d_products is not None:
                    # A token counts by its gradient's norm. With its square, a few would drown the rest.
                    self.importance[node.node].append(_norms(d_products))
                    if node in row_norms:
                        change = self._change(node, values, row_norms[node])
                        self._add_losses(node.weights, d_products, change)

    def _change(self, node: LoadedNode, values: Values, row_norms: Array) -> Array:
        """What rounding would do to the node's products, if each row had the error of a trial row."""
        changes = matmul_rows(values[node.inputs["x"]], self._trial_errors[node.node].T)
        if node.num_experts:
            experts = values[node.inputs["experts"]]
            by_expert = row_norms.reshape(len(node.weights), node.num_experts, -1).swapaxes(0, 1)
            row_norms = by_expert.reshape(node.num_experts, -1)[experts]
            changes = changes.reshape(*experts.shape[:-1], -1, _TRIAL_ROWS)
        rows = row_norms.shape[-1]
        return np.asarray(np.tile(changes, -(-rows // _TRIAL_ROWS))[..., :rows] * row_norms)

    def _add_losses(self, weights: list[ir.Value], gradient: Array, change: Array) -> None:
        """The columns of ``gradient`` and ``change`` are the products of the weights, side by side."""
        shape = (len(gradient), -1, change.shape[-1])
        by_column = divergence_of_change(gradient.reshape(shape), change.reshape(shape))
        ends = np.cumsum([dims_of(weight)[0] for weight in weights])
        # A weight of experts has more rows than a product has columns, so the split is by proportion.
        by_weight = np.split(by_column, ends[:-1] * len(by_column) // ends[-1])
        for weight, losses in zip(weights, by_weight, strict=True):
            self.losses[weight] += float(losses.sum())
