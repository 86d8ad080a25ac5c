"""Quantizes a decoder stage by stage, each on the inputs that the stages before it, quantized, give."""

import numpy as np
import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import Meter
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, narrow_scales
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._graph.weights import array_of, weights_of
from catlass_ep.export._quantize.calibrated import smoothing
from catlass_ep.export._quantize.calibrated.budget import choose_wide
from catlass_ep.export._quantize.calibrated.rounding import Feedback, damped, round_with_feedback
from catlass_ep.export._quantize.calibrated.sensitivity import Sensitivity, measure
from catlass_ep.export._quantize.calibrated.shelf import Shelf
from catlass_ep.export._quantize.calibrated.stages import Stage, Step, flatten, second_moments, split_stages
from catlass_ep.export._quantize.schemes import Scheme

# Scales tried for each block, by bits.
_CANDIDATES = {2: 32, 4: 32, 8: 8}
# Experts hold most of a model, and of the time.
_EXPERT_CANDIDATES = 12
# How much of the error that arrives from earlier stages a matrix tries to undo. All of it would overfit.
_CORRECTION = 0.5
_SEQUENCES_AT_ONCE = 2

Values = dict[ir.Value, Array]


def _check_finite(step: Step, moments: Array) -> None:
    if not np.isfinite(moments).all():
        raise InputError(f"the inputs of '{step.name}' are not finite on the calibration text")


class CalibratedQuantizer:
    """``calibrate`` decides all, and leaves the graph alone. ``smooth`` and ``weight`` then apply it."""

    def __init__(self, graph: ir.Graph, scheme: Scheme, shelf: Shelf) -> None:
        self._scheme = scheme
        self._shelf = shelf
        self._table, self._stages = split_stages(graph)
        self._factors: dict[ir.Node, Array] = {}
        self._row_divisors: dict[ir.Value | None, Array] = {}
        self._sensitivity = Sensitivity()
        self._wide: set[ir.Value] = set()
        self._rounded: set[ir.Value] = set()

    def calibrate(self, tokens: Array, spare_bytes: int, meter: Meter) -> None:
        embedded = array_of(self._table)[tokens].astype(np.float32)
        exact = np.split(embedded, range(_SEQUENCES_AT_ONCE, len(tokens), _SEQUENCES_AT_ONCE))
        meter.begin("Measuring sensitivity", 0.55)
        self._sensitivity = measure(self._stages, exact, self._scheme.grid == Integers(4), self._shelf, meter)
        self._wide = choose_wide(self._sensitivity.losses, spare_bytes)
        meter.begin("Quantizing", 1)
        rounded = exact
        for nodes in self._stages:
            exact, rounded = self._quantize_stage(Stage(nodes), exact, rounded, nodes is self._stages[-1])
            meter.advance(1 / len(self._stages))

    def smooth(self, model: ir.Model) -> None:
        for node, factors in self._factors.items():
            smoothing.fold(node, weights_of(node), factors)

    def weight(self, original: ir.Value) -> Weight | None:
        """What replaces a weight of the smoothed graph. None for a table, to be rounded to nearest."""
        if original not in self._rounded:
            return None
        weight = self._shelf.take_weight(str(original.name))
        assert weight.scales is not None
        if original not in self._row_divisors:
            return weight
        divisors = self._row_divisors[original][:, None]
        return Weight(weight.values, narrow_scales(str(original.name), weight.scales, divisors))

    def _quantize_stage(
        self, stage: Stage, exact_inputs: list[Array], inputs: list[Array], is_last: bool
    ) -> tuple[list[Array], list[Array]]:
        exact, rounded = ([{stage.input: x} for x in batches] for batches in (exact_inputs, inputs))
        for step in stage.steps:
            replaced = {}
            if step.is_rated:
                replaced["weight"] = self._quantize_step(step, exact, rounded)
            elif step.is_calibrated:
                replaced["weight"] = self._quantize_experts(step, rounded)
            if is_last and step.is_linear:
                return [], []
            for exact_values, values in zip(exact, rounded, strict=True):
                exact_values.update(results := step.run(exact_values)[0])
                # Both streams take the same experts, or their difference would be noise to learn from.
                values.update(
                    results if step.node.op_type == "RouteTokens" else step.run(values, **replaced)[0]
                )
        return [values[stage.output] for values in exact], [values[stage.output] for values in rounded]

    def _quantize_step(self, step: Step, exact: list[Values], rounded: list[Values]) -> Array:
        """Shelves the step's weights, and returns the matrix that they amount to before smoothing."""
        moments, matrix = self._fit(step, exact, rounded)
        factors = self._factors[step.node] = smoothing.choose_factors(step, moments, self._scheme)
        if (factors != 1).any():
            self._row_divisors[smoothing.divided_rows(step.node)] = factors
        feedback = Feedback.of(moments / factors / factors[:, None])
        matrix *= factors
        for original, rows in step.parts():
            grid, name = Integers(8) if original in self._wide else self._scheme.grid, str(original.name)
            weight = round_with_feedback(name, matrix[rows], feedback, grid, _CANDIDATES[grid.bits])
            self._shelf.put_weight(name, weight)
            self._rounded.add(original)
            matrix[rows] = weight.decode(len(factors), BLOCK_SIZE, np.float32) / factors
        return matrix

    def _quantize_experts(self, step: Step, rounded: list[Values]) -> Array:
        """Rounds each expert for the tokens that it gets."""
        grid, count, k = self._scheme.grid, step.constants["num_experts"], step.matrix.shape[1]
        chosen = np.concatenate([flatten(values[step.operands["experts"]]) for values in rounded])
        emphasis = np.concatenate([flatten(batch) for batch in self._sensitivity.emphasis[step.node]])
        x = np.concatenate([values[step.operands["x"]].reshape(-1, k) for values in rounded])
        matrices = step.matrix.reshape(len(step.weights), count, -1, k).copy()
        pieces = []
        for expert in range(count):
            slots = np.flatnonzero(chosen == expert)
            moments = second_moments(x[slots * len(x) // chosen.size], emphasis.flat[slots])
            _check_finite(step, moments)
            # From few tokens, most correlations are chance.
            trust = len(slots) / (len(slots) + k / 4)
            feedback = Feedback.of(trust * moments + (1 - trust) * np.diag(np.diag(moments)))
            own = matrices[:, expert]
            pieces.append(round_with_feedback(step.name, flatten(own), feedback, grid, _EXPERT_CANDIDATES))
            own[...] = pieces[-1].decode(k, BLOCK_SIZE, np.float32).reshape(own.shape)
        width = matrices.shape[2]
        for index, original in enumerate(step.weights):
            rows = slice(index * width, (index + 1) * width)
            self._shelf.put_weight(str(original.name), Weight.stacked([piece.rows(rows) for piece in pieces]))
            self._rounded.add(original)
        return flatten(matrices)

    def _fit(self, step: Step, exact: list[Values], rounded: list[Values]) -> tuple[Array, Array]:
        """The moments of the step's inputs, and the matrix that best turns those into the exact outputs."""
        x, residual = step.operands["x"], step.operands.get("residual")
        k = step.matrix.shape[1]
        moments, drift = np.zeros((k, k), np.float32), np.zeros((k, k), np.float32)
        missing = np.zeros_like(step.matrix)
        # Where no gradient arrived, all tokens count alike.
        alike = [np.ones(values[x].shape[:-1], np.float32) for values in rounded]
        for wanted, found, emphasis in zip(
            exact, rounded, self._sensitivity.emphasis.get(step.node, alike), strict=True
        ):
            moments += second_moments(found[x], emphasis)
            weighted = flatten(found[x] * emphasis[..., None])
            if residual is None:
                drift += flatten(wanted[x] - found[x]).T @ weighted
            else:
                lost = flatten(wanted[x] - found[x]) @ step.matrix.T + flatten(
                    wanted[residual] - found[residual]
                )
                missing += lost.T @ weighted
        _check_finite(step, moments)
        if residual is None:
            missing = step.matrix @ drift
        return moments, step.matrix + _CORRECTION * missing @ np.linalg.inv(damped(moments)).astype(
            np.float32
        )
