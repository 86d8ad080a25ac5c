"""Decides whether one node is at fault."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from catlass_ep._base.arrays import is_float, run_session
from catlass_ep._base.errors import plain_ort_errors
from catlass_ep._provider.records import NodeRecord
from catlass_ep._provider.session import node_records
from catlass_ep._tools.compare.distance import (
    exact_in_int8,
    exact_when_rotated,
    is_finite,
    nudged,
    tolerance_of_compute,
    tolerance_of_op,
    tolerance_of_types,
    worst_error,
)
from catlass_ep._tools.compare.pieces import EmptySequence, Piece, layer_of
from catlass_ep._tools.compare.results import UNBOUNDED, NodeComparison, spell_error
from catlass_ep._tools.compare.sides import Side

Values = dict[str, Any]
_WEIGHT_PRODUCTS = ("QuantLinear", "ExpertLinear", "MatMulNBits")
# An fp32 kernel rounds several times, so it may be off by a few times what one rounding of its inputs costs.
_ROUNDINGS = 4


class PieceRunner:
    """One piece on one side, opened when it is first needed."""

    def __init__(self, side: Side, piece: Piece, model: onnx.ModelProto) -> None:
        self.side = side
        self.piece = piece
        self.model = model

    @cached_property
    def session(self) -> ort.InferenceSession:
        return self.side.open(self.model)

    def __call__(self, values: Values) -> Values:
        with plain_ort_errors(self.side.title):
            results = run_session(self.session, {name: values[name] for name in self.piece.inputs})
        for output in self.session.get_outputs():
            if output.type.startswith("seq(tensor") and not results[output.name]:
                results[output.name] = EmptySequence(output.type)
        return results

    def on(self, side: Side) -> "PieceRunner":
        return PieceRunner(side, self.piece, self.model)

    @cached_property
    def referee(self) -> "PieceRunner":
        return self.on(self.side.referee())

    @cached_property
    def rounding_referee(self) -> "PieceRunner":
        """A referee that rounds its inputs as this side does."""
        compute = (self.side.options or {}).get("compute", "auto")
        return self.on(self.side.referee(compute, fp16_attention="fp16" in self.computes))

    @cached_property
    def _records(self) -> list[NodeRecord]:
        return [] if self.side.options is None else node_records(self.session)

    @cached_property
    def _main_record(self) -> NodeRecord | None:
        assert self.piece.record is not None
        return next((record for record in self._records if record.output == self.piece.record.output), None)

    @property
    def refusal(self) -> str:
        """Why the piece, alone, does not get the kernel that it has in the whole model. Empty if it does."""
        assert self.piece.record is not None
        kernel = self.piece.record.kernel
        alone = self._main_record
        if alone and alone.kernel == kernel:
            return ""
        why = alone and (alone.reason or alone.note)
        return f"alone, it does not get its kernel '{kernel}'" + (f": {why}" if why else "")

    @property
    def obeyed_rules(self) -> set[str]:
        """The keys of the rules whose kernel runs this piece."""
        main = self._main_record
        return {record.rule for record in self._records if main and record.asked == main.kernel}

    @cached_property
    def computes(self) -> set[str]:
        """How the piece's nodes say that they round. A user's kernel may round as the built-in one does."""
        found = {part for record in self._records if record.kernel for part in record.compute.split("+")}
        return self.on(self.side.without_rules()).computes if "user" in found else found


@dataclass(frozen=True)
class Trial:
    """Both sides' results on the same inputs."""

    title: str
    inputs: Values
    found: Values
    expected: Values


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
    if rounds:
        # int8's tolerance could hide a fault, so also try inputs that int8 holds exactly.
        make_exact = exact_when_rotated if "int8_rotated" in computes else exact_in_int8
        values = trial.inputs | {piece.inputs[0]: make_exact(inputs[0])}
        exact = Trial(trial.title, values, ours(values), other(values))
        exact_error = worst_error(exact.found, exact.expected, by_columns=True)
        verdicts.check(exact, exact_error, tight, by_columns=True)
        verdicts.check_rounded(trial, error, tolerance, tight, "int8")
    elif "int8_attention" in computes:
        # No inputs make the softmax's weights exact. The int8 cache has set the tolerance already.
        verdicts.check_rounded(trial, error, tolerance, tight, "int8")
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

    def _rounding_explains(self, trial: Trial, tolerance: float, to: str) -> bool:
        assert self._ours.piece.record is not None
        op_type = self._ours.piece.record.op_type
        if to == "fp16" and "Attention" not in op_type:
            return op_type in _WEIGHT_PRODUCTS and self._is_right_without_outliers(trial, tolerance)
        return all(
            worst_error(results, runner.rounding_referee(trial.inputs), by_columns=to == "fp16") <= tolerance
            for runner, results in [(self._ours, trial.found), (self._other, trial.expected)]
            if runner.side.options is not None
        )

    def _is_right_without_outliers(self, trial: Trial, tolerance: float) -> bool:
        """Rounding may ruin a column whose large terms cancel, but no row, and no product with mere signs."""
        name = self._ours.piece.inputs[0]
        signs = trial.inputs | {name: np.sign(trial.inputs[name])}
        by_columns = worst_error(self._ours(signs), self._other(signs), by_columns=True)
        return max(worst_error(trial.found, trial.expected), by_columns) <= tolerance


def _spell(error: float) -> str:
    return "a NaN, an infinity or its shape" if error >= UNBOUNDED else spell_error(error)
