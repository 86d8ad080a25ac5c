"""Quantizes a decoder stage by stage, calibrating each on the outputs of the quantized stages before it."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from catlass_ep._base.progress import Meter
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, Format, narrow_scales
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._graph.weights import array_of, is_tied
from catlass_ep.export._quantize.calibrated import gptq, smoothing
from catlass_ep.export._quantize.calibrated.budget import Budget
from catlass_ep.export._quantize.calibrated.disk_spill import DiskSpill
from catlass_ep.export._quantize.calibrated.methods import Method
from catlass_ep.export._quantize.calibrated.nodes import LoadedNode, Values
from catlass_ep.export._quantize.calibrated.sensitivity import Sensitivity
from catlass_ep.export._quantize.calibrated.stages import Stage, embed, split_stages, token_rows
from catlass_ep.export._quantize.schemes import Scheme, round_to_nearest

_MOST_EXPERT_CANDIDATES = 12  # experts hold most of a model's weights, and take most of the time
_CORRECTION = 0.5  # the share of earlier stages' error that a matrix undoes; all of it would overfit
_QUICK_RATED_BATCHES = 2


class CalibratedQuantizer:
    """``calibrate`` makes every choice, and leaves the graph alone. ``smooth`` and ``weight`` apply them."""

    def __init__(self, scheme: Scheme, method: Method, budget: Budget, scratch: Path) -> None:
        self._scheme = scheme
        self._method = method
        self._budget = budget
        self._spill = DiskSpill(scratch)
        self._sensitivity = Sensitivity(budget.flexible, scheme.grid, self._spill)
        self._formats: dict[ir.Value, Format] = {}
        self._factors: dict[ir.Value, Array] = {}  # of smoothing, by the activation that they divide
        self._row_divisors: dict[ir.Value | None, Array] = {}  # the same, by the weight that absorbs them

    def calibrate(self, graph: ir.Graph, tokens: Array, meter: Meter) -> None:
        is_thorough = self._method.is_thorough
        tables, stages = split_stages(graph, tokens.shape[1])
        batches = embed(tables, tokens)
        if self._budget.flexible or is_thorough:
            meter.begin("Measuring sensitivity", 0.5 if is_thorough else 0.4)
            rated_batches = len(batches) if is_thorough else _QUICK_RATED_BATCHES
            self._sensitivity.measure(tables, stages, batches[:rated_batches], meter)
        self._formats = self._budget.spend(self._sensitivity.losses)
        meter.begin("Quantizing", 0.9)
        float_batches = [dict(values) for values in batches] if is_thorough else []
        for stage in stages:
            self._quantize_stage(stage, batches, float_batches)
            batches = list(map(stage.keep_live, batches))
            float_batches = list(map(stage.keep_live, float_batches))
            meter.advance(1 / len(stages))

    def smooth(self, model: ir.Model) -> None:
        for x, factors in self._factors.items():
            smoothing.fold(x, factors)

    def weight(self, original: ir.Value) -> Weight:
        """The codes and scales that replace a weight of the smoothed graph."""
        name = str(original.name)
        if original not in self._spill:
            return round_to_nearest(name, array_of(original), self._formats[original])
        weight: Weight = self._spill.pop(original)
        if weight.scales is None or original not in self._row_divisors:
            return weight
        divisors = self._row_divisors[original][:, None]
        if weight.scales.dtype == np.float16:
            return Weight(weight.values, narrow_scales(name, weight.scales, divisors))
        return Weight(weight.values, weight.scales / divisors)

    def _needs_gptq(self, weight: ir.Value) -> bool:
        """All quantized weights do, but for a tied table that is fixed at 8 bits, which would gain little."""
        return weight in self._budget.flexible or (weight in self._formats and not is_tied(weight))

    def _quantize_stage(self, stage: Stage, batches: list[Values], float_batches: list[Values]) -> None:
        """Adds the stage's activations to the quantized model's batches, and to any of the float model."""
        for node in stage.load():
            quantized = {}
            if node.weights and self._needs_gptq(node.weights[0]):
                if node.num_experts:
                    quantized["weight"] = self._quantize_experts(node, batches)
                else:
                    quantized["weight"] = self._quantize_dense(node, batches, float_batches)
            if node.weights and stage.is_last:
                break  # nothing reads the logits
            for values in float_batches:
                node.run(values)
            for index, values in enumerate(batches):
                if float_batches and node.node.op_type == "RouteTokens":
                    # Both models take the same experts, or the correction would learn from noise.
                    values.update({value: float_batches[index][value] for value in node.node.outputs})
                else:
                    node.run(values, **quantized)

    def _importance(self, node: LoadedNode, x: Array) -> Array:
        """How much each row of x counts in the Hessian: one column, or one for each of the row's experts."""
        if self._method.is_thorough and node.node in self._sensitivity.importance:
            return np.concatenate(self._sensitivity.importance[node.node]).reshape(len(x), -1)
        return gptq.default_importance(x)[:, None]

    def _quantize_dense(self, node: LoadedNode, batches: list[Values], float_batches: list[Values]) -> Array:
        """Spills the quantized weights, and returns the matrix that they stand for, without smoothing."""
        source = node.inputs["x"]
        x = token_rows(batches, source)
        importance = self._importance(node, x)[:, 0]
        hessian = gptq.hessian_of(x, importance, node.name)
        matrix = node.matrix
        if is_tied(node.weights[0]):
            # A row's error counts twice: when its token is predicted, and when it is looked up.
            hessian += importance.sum() * self._sensitivity.lookup_hessian
        elif float_batches:
            correlation = _error_correlation(node, batches, float_batches, x * importance[:, None])
            inverse = np.linalg.inv(gptq.damped(hessian, len(x))).astype(np.float32)
            matrix = matrix + _CORRECTION * (correlation @ inverse)
        # Of several nodes that read the same activation, the first chooses its smoothing.
        if source not in self._factors:
            self._factors[source] = smoothing.choose_factors(source, node.matrix, hessian, self._scheme.grid)
        factors = self._factors[source]
        if (factors != 1).any():
            self._row_divisors[smoothing.up_projection(source)] = factors
        hessian /= factors
        hessian /= factors[:, None]
        matrix = matrix * factors
        feedback = gptq.ErrorFeedback(hessian, len(x), self._scheme.grid)
        ends = np.cumsum([dims_of(original)[0] for original in node.weights])
        for original, rows in zip(node.weights, np.split(matrix, ends[:-1]), strict=True):
            self._spill.put(original, self._round(original, rows, feedback, self._method.candidates))
        matrix /= factors
        return matrix

    def _quantize_experts(self, node: LoadedNode, batches: list[Values]) -> Array:
        """As ``_quantize_dense``, but each expert has the Hessian of its own tokens, and no smoothing."""
        x = token_rows(batches, node.inputs["x"])
        chosen = token_rows(batches, node.inputs["experts"]).reshape(len(x), -1)
        importance = np.broadcast_to(self._importance(node, x), chosen.shape)
        matrices = node.matrix.reshape(len(node.weights), node.num_experts, -1, x.shape[1]).copy()
        candidates = min(self._method.candidates, _MOST_EXPERT_CANDIDATES)
        pieces: dict[ir.Value, list[Weight]] = {original: [] for original in node.weights}
        for expert in range(node.num_experts):
            rows, slots = np.nonzero(chosen == expert)
            hessian = gptq.hessian_of(x[rows], importance[rows, slots], node.name)
            feedback = gptq.ErrorFeedback(hessian, len(rows), self._scheme.grid)
            for original, matrix in zip(node.weights, matrices[:, expert], strict=True):
                pieces[original].append(self._round(original, matrix, feedback, candidates))
        for original in node.weights:
            self._spill.put(original, Weight.stacked(pieces[original]))
        return matrices.reshape(node.matrix.shape)

    def _round(self, original: ir.Value, rows: Array, feedback: gptq.ErrorFeedback, trials: int) -> Weight:
        """Quantizes rows of ``original`` by GPTQ, and overwrites them with their rounded values."""
        weight = gptq.round_matrix(str(original.name), rows, feedback, self._formats[original], trials)
        rows[...] = weight.decode(rows.shape[1], BLOCK_SIZE, np.float32)
        return weight


def _error_correlation(node: LoadedNode, batches: list[Values], floats: list[Values], x: Array) -> Array:
    """Returns error.T @ x, where error is the node's output in the float model less that in the quantized.

    Multiplied by the inverse Hessian, this is the least-squares change of the matrix that undoes the error.
    """
    drift = token_rows(floats, node.inputs["x"]) - token_rows(batches, node.inputs["x"])
    if "residual" not in node.inputs:
        return np.asarray(node.matrix @ (drift.T @ x))
    residual = node.inputs["residual"]
    error = drift @ node.matrix.T + token_rows(floats, residual) - token_rows(batches, residual)
    return np.asarray(error.T @ x)
