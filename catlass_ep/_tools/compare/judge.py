"""Decides whether one node is at fault."""

import numpy as np

from catlass_ep._base.arrays import is_float
from catlass_ep._tools.compare.distance import (
    exact_in_int8,
    exact_when_rotated,
    is_finite,
    nudged,
    signs_of,
    tolerance_of_compute,
    tolerance_of_op,
    tolerance_of_precision,
    tolerance_of_rounding,
    tolerance_of_types,
    worst_error,
)
from catlass_ep._tools.compare.pieces import layer_of
from catlass_ep._tools.compare.results import UNBOUNDED, NodeComparison, spell_error
from catlass_ep._tools.compare.runner import PieceRunner, Trial

_WEIGHT_PRODUCTS = ("QuantLinear", "ExpertLinear", "MatMulNBits")
# An fp32 kernel rounds several times, so it may be off by a few times what one rounding of its inputs costs.
_ROUNDINGS = 4


def judge(ours: PieceRunner, other: PieceRunner, trial: Trial, accumulated: float) -> NodeComparison:
    piece = ours.piece
    record = piece.record
    assert record is not None
    inputs = [trial.inputs[name] for name in piece.inputs]
    computes = ours.computes | other.computes
    tight = max(
        tolerance_of_types(inputs, trial.expected.values()), tolerance_of_op(record.op_type, computes)
    )
    x = next(iter(inputs), None)
    rounding = max(map(tolerance_of_compute, computes), default=0.0)
    rounds = rounding > 0 and isinstance(x, np.ndarray) and is_float(x) and x.size > 0
    tolerance = max(tight, rounding) if rounds else tight

    verdicts = _Verdicts(ours, other)
    verdicts.check_finite(trial)
    error = worst_error(trial.found, trial.expected, by_columns=not rounds)
    exact_error = None
    rounding_error = None
    if ours.precisions or other.precisions:
        # The sides differ by design, so the node's own error is the one against a referee that rounds too.
        rounding_error = worst_error(trial.found, trial.expected)
        tolerance = max(tight, *map(tolerance_of_rounding, computes))
        error = verdicts.check_promise(trial, tolerance)
        verdicts.check_cost(trial, rounding_error)
    elif rounds:
        # int8's tolerance could hide a fault, so also try inputs that int8 holds exactly.
        make_exact = exact_when_rotated if "int8_rotated" in computes else exact_in_int8
        values = trial.inputs | {piece.inputs[0]: make_exact(inputs[0])}
        exact = Trial(trial.title, values, ours(values), other(values))
        exact_error = worst_error(exact.found, exact.expected, by_columns=True)
        verdicts.check(exact, exact_error, tight, by_columns=True)
        verdicts.check_rounded(trial, error, tolerance, tight, "int8")
    elif "int8_attention" in computes:
        # No inputs make the softmax's weights exact, so a last bit may flip one of their codes.
        from_referee = max(tight, tolerance_of_rounding("int8_attention"))
        verdicts.check_rounded(trial, error, tolerance, from_referee, "int8")
    elif record.compute == "fp16":
        verdicts.check_rounded(trial, error, tolerance, tight, "fp16")
    else:
        verdicts.check(trial, error, tolerance, by_columns=True)
    return NodeComparison(
        name=piece.name,
        op_type=record.op_type,
        layer=layer_of(piece.name),
        kernel=record.kernel,
        compute=record.compute,
        own_error=error,
        tolerance=tolerance,
        accumulated_error=accumulated,
        exact_input_error=exact_error,
        passed=verdicts.passed,
        verdict=verdicts.text,
        place=piece.place,
        node_count=piece.node_count,
        weights=record.weights,
        rounding_error=rounding_error,
    )


class _Verdicts:
    """Where the sides disagree, the float64 kernel `reference` decides. Checks stop at the first fault."""

    def __init__(self, ours: PieceRunner, other: PieceRunner) -> None:
        self._ours = ours
        self._other = other
        self.passed = True
        self.text = ""

    def check_finite(self, trial: Trial) -> None:
        """Finds an output that is finite on neither side. With only one such side, the error is unbounded."""
        for name in trial.found:
            if not (is_finite(trial.found[name]) or is_finite(trial.expected[name])):
                has_finite_inputs = all(map(is_finite, trial.inputs.values()))
                cause = "it overflows" if has_finite_inputs else "its inputs hold one too"
                self.passed = False
                self.text = f"on {trial.title}, '{name}' holds a NaN or an infinity on both sides; {cause}"
                return

    def check(self, trial: Trial, error: float, tolerance: float, by_columns: bool) -> None:
        if not self.passed or error <= tolerance:
            return
        truth = self._ours.referee(trial.inputs)
        other = self._other.side
        ours = worst_error(trial.found, truth, by_columns)
        theirs = worst_error(trial.expected, truth, by_columns)
        self.text = (
            f"on {trial.title}, against float64, ours is off by {_spell(ours)} and {other.title} by "
            f"{_spell(theirs)}, where {tolerance:.0e} is allowed"
        )
        # Against another choice of our own kernels, either side's fault is ours.
        error = ours if other.options is None else max(ours, theirs)
        self.passed = error <= tolerance
        if min(ours, theirs) > tolerance:
            moved = self._ours.referee({name: nudged(trial.inputs[name]) for name in self._ours.piece.inputs})
            sensitivity = worst_error(moved, truth, by_columns)
            if error <= _ROUNDINGS * sensitivity < 1:
                self.passed = True
                self.text += f"; but the last bit of its inputs alone moves it by {spell_error(sensitivity)}"

    def check_rounded(self, trial: Trial, error: float, tolerance: float, tight: float, to: str) -> None:
        """Outliers can make rounding to int8 or fp16 cost any amount. A right kernel loses just that."""
        if not self.passed or error <= tolerance:
            return
        if error < UNBOUNDED and self._rounding_explains(trial, tight, to):
            cost = spell_error(error)
            hint = "; the option compute=fp32 avoids that" if to == "int8" else ""
            self.text = f"on {trial.title}, rounding its inputs to {to} costs {cost}, as it must{hint}"
        else:
            self.check(trial, error, tolerance, by_columns=to == "fp16")

    def check_promise(self, trial: Trial, tolerance: float) -> float:
        """Holds each side on this provider to a referee that rounds as it does. Returns the worst error."""
        error = self._error_against_rounding(trial, by_columns=True)
        if self.passed and error > tolerance:
            self.passed = False
            self.text = (
                f"on {trial.title}, against a float64 reference that rounds weights and activations in the "
                f"same way, it is off by {_spell(error)}, where {tolerance:.0e} is allowed"
            )
        return error

    def check_cost(self, trial: Trial, cost: float) -> None:
        """That referee shares the kernel's rounded weights, so only the other side can show a fault in them.

        Outliers among the activations can make rounding cost any amount, but their signs have no outliers.
        """
        precisions = self._ours.precisions | self._other.precisions
        allowed = max(map(tolerance_of_precision, precisions))
        if not self.passed or cost <= allowed:
            return
        signs = trial.inputs | {name: signs_of(trial.inputs[name]) for name in self._ours.piece.inputs}
        cost_on_signs = worst_error(self._ours(signs), self._other(signs))
        self.passed = cost < UNBOUNDED and cost_on_signs <= allowed
        self.text = f"on {trial.title}, rounding to {' and '.join(sorted(precisions))} costs {_spell(cost)}"
        if self.passed:
            self.text += ", as it must; a rule weights.node.<name>=stored avoids that"
        else:
            self.text += f", and {_spell(cost_on_signs)} on the inputs' signs, where {allowed:.0e} is allowed"

    def _error_against_rounding(self, trial: Trial, by_columns: bool) -> float:
        return max(
            worst_error(results, runner.rounding_referee(trial.inputs), by_columns)
            for runner, results in [(self._ours, trial.found), (self._other, trial.expected)]
            if runner.side.options is not None
        )

    def _rounding_explains(self, trial: Trial, tolerance: float, to: str) -> bool:
        assert self._ours.piece.record is not None
        op_type = self._ours.piece.record.op_type
        if to == "fp16" and "Attention" not in op_type:
            return op_type in _WEIGHT_PRODUCTS and self._is_right_without_outliers(trial, tolerance)
        return self._error_against_rounding(trial, by_columns=to == "fp16") <= tolerance

    def _is_right_without_outliers(self, trial: Trial, tolerance: float) -> bool:
        """Rounding may ruin a column whose large terms cancel, but no row, and no product with mere signs."""
        name = self._ours.piece.inputs[0]
        signs = trial.inputs | {name: signs_of(trial.inputs[name])}
        by_columns = worst_error(self._ours(signs), self._other(signs), by_columns=True)
        return max(worst_error(trial.found, trial.expected), by_columns) <= tolerance


def _spell(error: float) -> str:
    return "a NaN, an infinity or its shape" if error >= UNBOUNDED else spell_error(error)
