"""Quantizes a decoder stage by stage, calibrating each on the outputs of the quantized stages before it."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from catlass_ep._base.progress import Meter
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import Format, narrow_scales
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._graph.weights import array_of, is_tied, weights_of
from catlass_ep.export._quantize.calibrated import smoothing
from catlass_ep.export._quantize.calibrated.budget import Budget
from catlass_ep.export._quantize.calibrated.cores import all_cores, in_parallel, slices
from catlass_ep.export._quantize.calibrated.disk_spill import DiskSpill
from catlass_ep.export._quantize.calibrated.feedback import ErrorFeedback
from catlass_ep.export._quantize.calibrated.gptq import round_matrix
from catlass_ep.export._quantize.calibrated.journal import Journal
from catlass_ep.export._quantize.calibrated.methods import Method
from catlass_ep.export._quantize.calibrated.moments import Moments
from catlass_ep.export._quantize.calibrated.nodes import LoadedNode, Values
from catlass_ep.export._quantize.calibrated.sensitivity import Sensitivity, measure_sensitivity
from catlass_ep.export._quantize.calibrated.stages import Stage, embed, split_stages, token_pieces, token_rows
from catlass_ep.export._quantize.schemes import Scheme, round_to_nearest

_MOST_EXPERT_CANDIDATES = 12  # experts hold most of a model's weights, and take most of the time
_CORRECTION = 0.5  # the share of earlier stages' error that a matrix undoes; all of it would overfit
_QUICK_RATED_BATCHES = 2
_COLUMNS_AT_ONCE = 256


class _Rounded(NamedTuple):
    weights: list[Weight]  # one for each of a node's own
    factors: Array  # of smoothing, by which the node's input is divided


class CalibratedQuantizer:
    """``calibrate`` makes every choice, and leaves the graph alone. ``smooth`` and ``weight`` apply them."""

    def __init__(self, scheme: Scheme, method: Method, budget: Budget, journal: Journal) -> None:
        self._scheme = scheme
        self._method = method
        self._budget = budget
        self._journal = journal
        self._sensitivity = Sensitivity()
        self._formats: dict[ir.Value, Format] = {}
        self._rounded_at: dict[ir.Value, ir.Node] = {}  # by weight; the journal has the node's _Rounded
        self._factors: dict[ir.Value, Array] = {}  # of smoothing, by the activation that they divide
        self._row_divisors: dict[ir.Value | None, Array] = {}  # the same, by the weight that absorbs them

    @all_cores()
    def calibrate(self, graph: ir.Graph, tokens: Array, scratch: Path, meter: Meter, share: float) -> None:
        """``share`` is of the work that remains on the meter."""
        is_thorough = self._method.is_thorough
        tables, stages = split_stages(graph, tokens.shape[1])
        batches = embed(tables, tokens)
        if self._budget.flexible or is_thorough:
            measuring = share * (0.5 if is_thorough else 0.25)
            meter.begin("Measuring sensitivity", measuring)
            share = (share - measuring) / (1 - measuring)
            rated = batches if is_thorough else batches[:_QUICK_RATED_BATCHES]
            trial = (self._budget.flexible, self._scheme.grid)
            measure = partial(measure_sensitivity, tables, stages, rated, *trial, DiskSpill(scratch), meter)
            self._sensitivity = self._journal.remember("sensitivity", measure)
        self._formats = self._budget.spend(self._sensitivity.losses)
        meter.begin("Quantizing", share)
        float_batches = [dict(values) for values in batches] if is_thorough else []
        for stage in meter.through(stages):
            self._quantize_stage(stage, batches, float_batches)
            batches = list(map(stage.keep_live, batches))
            float_batches = list(map(stage.keep_live, float_batches))

    def factors_of(self, x: ir.Value | None) -> Array | float:
        """What smoothing divides an activation by."""
        return self._factors.get(x, 1.0) if x else 1.0

    def smooth(self, model: ir.Model) -> None:
        for x, factors in self._factors.items():
            smoothing.fold(x, factors)

    def weight(self, original: ir.Value) -> Weight:
        """The codes and scales that replace a weight of the smoothed graph."""
        name = str(original.name)
        if original not in self._rounded_at:
            return round_to_nearest(name, array_of(original), self._formats[original])
        node = self._rounded_at[original]
        rounded: _Rounded = self._journal.read(str(node.name))
        weight = rounded.weights[weights_of(node).index(original)]
        if weight.scales is None or original not in self._row_divisors:
            return weight
        divisors = self._row_divisors[original][:, None]
        if weight.scales.dtype == np.float16:
            return Weight(weight.values, narrow_scales(name, weight.scales, divisors))
        return Weight(weight.values, weight.scales / divisors)

    def _needs_gptq(self, node: LoadedNode) -> bool:
        """All quantized weights do, but for a tied table that is fixed at 8 bits, which would gain little."""
        return any(
            w in self._budget.flexible or (w in self._formats and not is_tied(w)) for w in node.weights
        )

    def _quantize_stage(self, stage: Stage, batches: list[Values], float_batches: list[Values]) -> None:
        """Adds the stage's activations to the quantized model's batches, and to any of the float model."""
        for node in stage.load():
            rounded = self._quantize(node, batches, float_batches) if self._needs_gptq(node) else None
            if node.weights and stage.is_last:
                break  # nothing reads the logits
            in_parallel(node.run_forward, float_batches)
            if rounded:
                node.run_quantized(batches, *rounded)
            elif float_batches and node.node.op_type == "RouteTokens":
                # Both models take the same experts, or the correction would learn from noise.
                for values, floats in zip(batches, float_batches, strict=True):
                    values.update({value: floats[value] for value in node.node.outputs})
            else:
                in_parallel(node.run_forward, batches)

    def _quantize(self, node: LoadedNode, batches: list[Values], float_batches: list[Values]) -> _Rounded:
        dense = partial(self._round_dense, node, batches, float_batches)
        work = partial(self._round_experts, node, batches) if node.num_experts else dense
        rounded = self._journal.remember(node.name, work)
        self._rounded_at |= dict.fromkeys(node.weights, node.node)
        source = node.inputs["x"]
        self._factors.setdefault(source, rounded.factors)
        if (rounded.factors != 1).any():
            self._row_divisors[smoothing.up_projection(source)] = rounded.factors
        return rounded

    def _importance(self, node: LoadedNode) -> list[Array] | None:
        """How much each token counts, batch by batch. None if only its size says so."""
        return self._sensitivity.importance.get(node.name) if self._method.is_thorough else None

    def _round_dense(self, node: LoadedNode, batches: list[Values], float_batches: list[Values]) -> _Rounded:
        source = node.inputs["x"]
        moments = Moments(node.name, token_pieces(batches, source), self._importance(node))
        matrix = node.matrix
        if is_tied(node.weights[0]):
            moments = _with_lookups(node.name, moments, self._sensitivity.lookup_inputs)
        elif float_batches:
            matrix = matrix + _CORRECTION * _correction(node, batches, float_batches, moments)
        # Of several nodes that read the same activation, the first chooses its smoothing.
        factors = self._factors.get(source)
        if factors is None:
            factors = smoothing.choose_factors(source, node.matrix, moments.diagonal, self._scheme.grid)
        feedback = ErrorFeedback(moments, self._scheme.grid, factors)
        ends = np.cumsum([dims_of(original)[0] for original in node.weights])
        parts = zip(node.weights, np.split(matrix, ends[:-1]), strict=True)
        return _Rounded([self._round(*part, feedback, self._method.candidates) for part in parts], factors)

    def _round_experts(self, node: LoadedNode, batches: list[Values]) -> _Rounded:
        """Each expert has the moments of its own tokens, and no smoothing."""
        x = token_rows(batches, node.inputs["x"])
        chosen = token_rows(batches, node.inputs["experts"]).reshape(len(x), -1)
        known = np.concatenate(self._importance(node) or Moments(node.name, [x]).importance)
        importance = np.broadcast_to(known.reshape(len(x), -1), chosen.shape)
        matrices = node.matrix.reshape(len(node.weights), node.num_experts, -1, x.shape[1])
        candidates = min(self._method.candidates, _MOST_EXPERT_CANDIDATES)

        def round_expert(expert: int) -> list[Weight]:
            rows, slots = np.nonzero(chosen == expert)
            moments = Moments(node.name, [x[rows]], [importance[rows, slots]])
            feedback = ErrorFeedback(moments, self._scheme.grid)
            parts = zip(node.weights, matrices[:, expert], strict=True)
            return [self._round(*part, feedback, candidates) for part in parts]

        by_weight = zip(*in_parallel(round_expert, range(node.num_experts)), strict=True)
        return _Rounded(list(map(Weight.stacked, by_weight)), np.ones(x.shape[1], np.float32))

    def _round(self, original: ir.Value, rows: Array, feedback: ErrorFeedback, candidates: int) -> Weight:
        return round_matrix(str(original.name), rows, feedback, self._formats[original], candidates)


def _with_lookups(name: str, moments: Moments, lookups: Array | None) -> Moments:
    """In a tied table, a row's error counts twice: when its token is predicted, and when it is looked up."""
    if lookups is None:
        return moments
    importance = np.full(len(lookups), sum(map(np.sum, moments.importance)), np.float32)
    return Moments(name, [*moments.pieces, lookups], [*moments.importance, importance])


def _correction(node: LoadedNode, batches: list[Values], floats: list[Values], moments: Moments) -> Array:
    """The change of the matrix that brings its output in the quantized model nearest to that in the float."""
    x = token_rows(batches, node.inputs["x"])
    drift = token_rows(floats, node.inputs["x"]) - x
    weighted = x * np.concatenate(moments.importance)[:, None]

    def correlation_with(rows: Array) -> Array:
        strips = slices(0, rows.shape[1], _COLUMNS_AT_ONCE)
        return np.concatenate(in_parallel(lambda strip: rows[:, strip].T @ weighted, strips))

    correlation = node.matrix @ correlation_with(drift)
    if residual := node.inputs.get("residual"):
        correlation += correlation_with(token_rows(floats, residual) - token_rows(batches, residual))
    hessian = correlation_with(x).astype(np.float64) + np.diag(moments.damping())
    return np.linalg.solve(hessian, correlation.T).T.astype(np.float32)
