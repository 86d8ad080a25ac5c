"""Measures what matters to the logits: which matrices, and which tokens at each.

With gradients, one pass forward and one back rate every matrix. Trying them in turn would take a pass for
each. Rows of a matrix get errors of the same shape, so only a few are rounded, and stand in for the rest.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from catlass_ep._base.progress import Meter
from catlass_ep._engine.divergence import divergence_of_change, label_gradient
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, Format
from catlass_ep.export._graph.weights import is_tied
from catlass_ep.export._quantize.calibrated.products import multiply
from catlass_ep.export._quantize.calibrated.rounding import Feedback, round_with_feedback
from catlass_ep.export._quantize.calibrated.shelf import Shelf
from catlass_ep.export._quantize.calibrated.stages import (
    Cut,
    Stage,
    Step,
    Values,
    flatten,
    second_moments,
    usual_emphasis,
)
from catlass_ep.export._quantize.schemes import round_to_nearest

_TRIAL_ROWS, _TRIAL_CANDIDATES = 64, 3


@dataclass
class Sensitivity:
    losses: dict[ir.Value, float] = field(default_factory=dict)  # of each rated matrix at 4 bits
    emphasis: dict[ir.Node, list[Array]] = field(default_factory=dict)  # of each token, batch by batch
    # The second moments of the embedding's gradient, in proportion to the squares of the logits' gradient.
    lookup_moments: Array | float = 0.0


def _lengths(rows: Array) -> Array:
    return np.asarray(np.sqrt(np.vecdot(rows, rows)))


class Rater:
    """Rates the weights in ``rated`` by a trial rounding to ``grid``."""

    def __init__(self, rated: Collection[ir.Value], grid: Format, shelf: Shelf, meter: Meter) -> None:
        self._rated, self._grid, self._shelf, self._meter = rated, grid, shelf, meter
        self._found = Sensitivity()
        self._errors: dict[ir.Node, Array] = {}  # of each step's trial rows, at a length of 1

    def measure(
        self, tables: dict[ir.Value, ir.Value], cuts: list[Cut], batches: list[Values]
    ) -> Sensitivity:
        """``batches`` hold the embeddings' outputs, which are rows of ``tables``."""
        inputs, found, random = batches, self._found, np.random.default_rng(0)
        for index, cut in enumerate(cuts):
            for number, values in enumerate(inputs):
                for value in cut.inputs:
                    self._shelf.put(f"{value.name} {index} {number}", values[value])
            inputs = self._go_forward(Stage(cut), inputs, cut is cuts[-1])
            self._meter.advance(0.4 / len(cuts))
        gradients: list[Values] = [{} for _ in batches]
        logit_squares = 0.0
        for index, cut in reversed(list(enumerate(cuts))):
            stage = Stage(cut)
            lengths = {step: _lengths(step.matrix) for step in self._rated_steps(stage)}
            for number, own in enumerate(gradients):
                values, backwards = stage.forward(
                    {v: self._shelf.take(f"{v.name} {index} {number}") for v in cut.inputs}
                )
                if cut is cuts[-1]:
                    own[stage.output] = label_gradient(values[stage.output], random)
                    logit_squares += float(np.vdot(own[stage.output], own[stage.output]))
                for step, g in stage.backward(backwards, own).items():
                    # The norm and not its square, which lets a few tokens drown the rest.
                    found.emphasis.setdefault(step.node, []).append(np.sqrt(np.vecdot(g, g)))
                    if step in lengths:
                        self._add_losses(step.weights, g, self._change(step, values, lengths[step]))
            self._meter.advance(0.6 / len(cuts))
        for rows, table in ((rows, table) for rows, table in tables.items() if table in self._rated):
            x, g = (np.concatenate([own[rows] for own in side]) for side in (batches, gradients))
            rounded = round_to_nearest(str(table.name), flatten(x), self._grid)
            self._add_losses(
                [table], g, rounded.decode(x.shape[-1], BLOCK_SIZE, np.float32).reshape(x.shape) - x
            )
            if is_tied(table):
                found.lookup_moments = flatten(g).T @ flatten(g) / (logit_squares or 1)
        return found

    def _rated_steps(self, stage: Stage) -> list[Step]:
        return [step for step in stage.steps if step.is_linear and step.weights[0] in self._rated]

    def _go_forward(self, stage: Stage, batches: list[Values], is_last: bool) -> list[Values]:
        """Returns the next stage's inputs, and rounds the trial rows of each matrix."""
        inputs: dict[Step, list[Array]] = {step: [] for step in self._rated_steps(stage)}
        outputs = []
        for batch in batches:
            values = stage.forward(batch, until_logits=is_last)[0]
            outputs.append(stage.cut.carried(values))
            for step, seen in inputs.items():
                seen.append(flatten(values[step.operands["x"]]))
        for step in list(inputs):
            x = np.concatenate(inputs.pop(step))
            feedback = Feedback.of(second_moments(x, usual_emphasis(x), step.name), len(x), self._grid)
            rows = step.matrix[np.linspace(0, len(step.matrix) - 1, _TRIAL_ROWS).astype(int)]
            rows /= np.maximum(_lengths(rows), 1e-30)[:, None]
            weight = round_with_feedback(step.name, rows, feedback, self._grid, _TRIAL_CANDIDATES)
            self._errors[step.node] = weight.decode(x.shape[1], BLOCK_SIZE, np.float32) - rows
        return outputs

    def _change(self, step: Step, values: Values, lengths: Array) -> Array:
        """What rounding would do to the step's products, given the lengths of its matrix's rows."""
        changes = multiply(values[step.operands["x"]], self._errors[step.node].T)
        if "experts" in step.operands:
            experts, count = values[step.operands["experts"]], step.constants["num_experts"]
            lengths = lengths.reshape(len(step.weights), count, -1).swapaxes(0, 1).reshape(count, -1)[experts]
            changes = changes.reshape(*experts.shape[:-1], -1, _TRIAL_ROWS)
        return np.asarray(
            np.tile(changes, -(-lengths.shape[-1] // _TRIAL_ROWS))[..., : lengths.shape[-1]] * lengths
        )

    def _add_losses(self, weights: list[ir.Value], gradient: Array, change: Array) -> None:
        """The columns of both are those of the weights' products, side by side."""
        shape = (len(change), -1, change.shape[-1])
        by_column = divergence_of_change(gradient.reshape(shape), change.reshape(shape))
        rows = np.cumsum([weight.shape.numpy()[0] for weight in weights if weight.shape])
        for weight, own in zip(weights, np.split(by_column, rows[:-1] * shape[-1] // rows[-1]), strict=True):
            self._found.losses[weight] = self._found.losses.get(weight, 0.0) + float(own.sum())
