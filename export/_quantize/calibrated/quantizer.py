"""Quantizes a decoder stage by stage, each on the inputs that the stages before it, quantized, give."""

import numpy as np
import onnx_ir as ir

from catlass_ep._base.progress import Meter
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, Format, narrow_scales
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._graph.weights import array_of, is_tied
from catlass_ep.export._quantize.calibrated import smoothing
from catlass_ep.export._quantize.calibrated.budget import Budget
from catlass_ep.export._quantize.calibrated.methods import Method
from catlass_ep.export._quantize.calibrated.rounding import Feedback, damped, round_with_feedback
from catlass_ep.export._quantize.calibrated.sensitivity import Rater, Sensitivity
from catlass_ep.export._quantize.calibrated.shelf import Shelf
from catlass_ep.export._quantize.calibrated.stages import (
    Stage,
    Step,
    Values,
    flatten,
    second_moments,
    split_stages,
    usual_emphasis,
)
from catlass_ep.export._quantize.schemes import Scheme, round_to_nearest

# Experts hold most of a model, and of the time.
_MOST_EXPERT_CANDIDATES = 12
# How much of the error that arrives from earlier stages a matrix tries to undo. All of it would overfit.
_CORRECTION = 0.5
_SEQUENCES_AT_ONCE = 2
# Of those, the quick method rates the matrices on this many.
_RATED_BATCHES = 2


def _joined(batches: list[Values], value: ir.Value) -> Array:
    return np.concatenate([flatten(values[value]) for values in batches])


class CalibratedQuantizer:
    """``calibrate`` decides all, and leaves the graph alone. ``smooth`` and ``weight`` then apply it."""

    def __init__(self, graph: ir.Graph, scheme: Scheme, method: Method, budget: Budget, shelf: Shelf) -> None:
        self._scheme, self._method, self._budget, self._shelf = scheme, method, budget, shelf
        self._tables, self._cuts = split_stages(graph)
        self._factors: dict[ir.Value, Array] = {}  # by the activation that they divide
        self._row_divisors: dict[ir.Value | None, Array] = {}
        self._sensitivity = Sensitivity()
        self._grids: dict[ir.Value, Format] = {}
        self._rounded: set[ir.Value] = set()

    def calibrate(self, tokens: Array, meter: Meter) -> None:
        is_thorough, ends = (
            self._method.is_thorough,
            range(_SEQUENCES_AT_ONCE, len(tokens), _SEQUENCES_AT_ONCE),
        )
        embedded = (
            np.split(array_of(table)[tokens].astype(np.float32), ends) for table in self._tables.values()
        )
        rounded = [dict(zip(self._tables, rows, strict=True)) for rows in zip(*embedded, strict=True)]
        rated = {weight for weight, grids in self._budget.choices.items() if len(grids) > 1}
        if rated or is_thorough:
            meter.begin("Measuring sensitivity", 0.5 if is_thorough else 0.4)
            rater = Rater(rated, self._scheme.grid, self._shelf, meter)
            self._sensitivity = rater.measure(
                self._tables, self._cuts, rounded if is_thorough else rounded[:_RATED_BATCHES]
            )
        self._grids = self._budget.spend(self._sensitivity.losses)
        meter.begin("Quantizing", 0.9)
        exact = rounded if is_thorough else []
        for cut in self._cuts:
            exact, rounded = self._quantize_stage(Stage(cut), exact, rounded, cut is self._cuts[-1])
            meter.advance(1 / len(self._cuts))

    def smooth(self, model: ir.Model) -> None:
        for x, factors in self._factors.items():
            smoothing.fold(x, factors)

    def weight(self, original: ir.Value) -> Weight:
        """What replaces a weight of the smoothed graph."""
        name = str(original.name)
        if original not in self._rounded:
            return round_to_nearest(name, array_of(original), self._grids[original])
        weight = self._shelf.take_weight(name)
        assert weight.scales is not None
        if original not in self._row_divisors:
            return weight
        divisors = self._row_divisors[original][:, None]
        is_narrow = weight.scales.dtype == np.float16
        return Weight(
            weight.values,
            narrow_scales(name, weight.scales, divisors) if is_narrow else weight.scales / divisors,
        )

    def _is_calibrated(self, step: Step) -> bool:
        """A tied table that always has 8 bits would gain nothing."""
        grids = self._budget.choices.get(step.weights[0], []) if step.is_linear else []
        return len(grids) > 1 or (bool(grids) and not is_tied(step.weights[0]))

    def _quantize_stage(
        self, stage: Stage, exact_inputs: list[Values], inputs: list[Values], is_last: bool
    ) -> tuple[list[Values], list[Values]]:
        """Returns the outputs of the float model, if it has inputs, and those of the quantized one."""
        exact, rounded = ([dict(values) for values in batches] for batches in (exact_inputs, inputs))
        for step in stage.steps:
            replaced = {}
            if self._is_calibrated(step):
                is_dense = "experts" not in step.operands
                replaced["weight"] = (
                    self._quantize_dense(step, exact, rounded)
                    if is_dense
                    else self._quantize_experts(step, rounded)
                )
                self._rounded.update(step.weights)
            if is_last and step.is_linear:
                return [], []
            for values in exact:
                values.update(step.run(values)[0])
            for index, values in enumerate(rounded):
                if exact and step.node.op_type == "RouteTokens":
                    # Both streams take the same experts, or their difference would be noise to learn from.
                    values.update({value: exact[index][value] for value in step.node.outputs})
                else:
                    values.update(step.run(values, **replaced)[0])
        return list(map(stage.cut.carried, exact)), list(map(stage.cut.carried, rounded))

    def _emphasis(self, step: Step, x: Array) -> Array:
        """For each row of x, or for each expert that it goes to."""
        if self._method.is_thorough and step.node in self._sensitivity.emphasis:
            return np.concatenate(self._sensitivity.emphasis[step.node]).reshape(len(x), -1)
        return usual_emphasis(x)[:, None]

    def _quantize_dense(self, step: Step, exact: list[Values], rounded: list[Values]) -> Array:
        """Shelves the step's weights, and returns the matrix that they amount to before smoothing."""
        x, matrix = _joined(rounded, step.operands["x"]), step.matrix
        emphasis = self._emphasis(step, x)[:, 0]
        moments = second_moments(x, emphasis, step.name)
        if is_tied(step.weights[0]):
            # A row's error counts twice: when its token is predicted, and when it is read.
            moments += emphasis.sum() * self._sensitivity.lookup_moments
        elif exact:
            matrix = matrix + _CORRECTION * _correction(
                step, exact, rounded, emphasis, damped(moments, len(x))
            )
        # Of several nodes that read the same activation, the first chooses.
        if (source := step.operands["x"]) not in self._factors:
            self._factors[source] = smoothing.choose_factors(step, moments, self._scheme)
        if ((factors := self._factors[source]) != 1).any():
            self._row_divisors[smoothing.divided_rows(source)] = factors
        moments /= factors
        moments /= factors[:, None]
        feedback, matrix = Feedback.of(moments, len(x), self._scheme.grid), matrix * factors
        for original, rows in step.parts():
            name = str(original.name)
            weight = round_with_feedback(
                name, matrix[rows], feedback, self._grids[original], self._method.candidates
            )
            self._shelf.put_weight(name, weight)
            np.divide(weight.decode(len(factors), BLOCK_SIZE, np.float32), factors, out=matrix[rows])
        return matrix

    def _quantize_experts(self, step: Step, rounded: list[Values]) -> Array:
        """Rounds each expert for the tokens that it gets."""
        x, count = _joined(rounded, step.operands["x"]), step.constants["num_experts"]
        chosen, k = _joined(rounded, step.operands["experts"]).reshape(len(x), -1), x.shape[1]
        emphasis = np.broadcast_to(self._emphasis(step, x), chosen.shape)
        matrices = step.matrix.reshape(len(step.weights), count, -1, k).copy()
        candidates = min(self._method.candidates, _MOST_EXPERT_CANDIDATES)
        pieces: list[list[Weight]] = [[] for _ in step.weights]
        for expert in range(count):
            rows, slots = np.nonzero(chosen == expert)
            moments = second_moments(x[rows], emphasis[rows, slots], step.name)
            feedback = Feedback.of(moments, len(rows), self._scheme.grid)
            for original, own, done in zip(step.weights, matrices[:, expert], pieces, strict=True):
                done.append(
                    round_with_feedback(str(original.name), own, feedback, self._grids[original], candidates)
                )
                own[...] = done[-1].decode(k, BLOCK_SIZE, np.float32)
        for original, done in zip(step.weights, pieces, strict=True):
            self._shelf.put_weight(str(original.name), Weight.stacked(done))
        return flatten(matrices)


def _correction(
    step: Step, exact: list[Values], rounded: list[Values], emphasis: Array, moments: Array
) -> Array:
    """The change to the step's matrix that best turns its present inputs into the float model's outputs."""
    source, residual = step.operands["x"], step.operands.get("residual")
    x = _joined(rounded, source)
    drift = _joined(exact, source) - x
    x *= emphasis[:, None]
    if residual is None:
        missing = step.matrix @ (drift.T @ x)
    else:
        missing = (drift @ step.matrix.T + _joined(exact, residual) - _joined(rounded, residual)).T @ x
    return np.asarray(missing @ np.linalg.inv(moments).astype(np.float32))
