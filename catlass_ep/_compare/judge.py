"""Decides whether one node is at fault."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from catlass_ep._arrays import is_float, run_session
from catlass_ep._compare.distance import (
    exact_in_int8,
    tolerance_of_compute,
    tolerance_of_op,
    tolerance_of_types,
    worst_error,
)
from catlass_ep._compare.pieces import Piece, layer_of
from catlass_ep._compare.results import UNBOUNDED, NodeComparison, spell_error
from catlass_ep._compare.sides import Side
from catlass_ep._errors import InputError, plain_ort_errors
from catlass_ep._session import node_records

Values = dict[str, Any]


class Runner:
    """One piece on one side, opened when it is first needed."""

    def __init__(self, side: Side, piece: Piece, model: onnx.ModelProto) -> None:
        self.side, self.piece, self.model = side, piece, model

    @cached_property
    def session(self) -> ort.InferenceSession:
        return self.side.open(self.model)

    def __call__(self, values: Values) -> Values:
        with plain_ort_errors(self.side.title):
            return run_session(self.session, {name: values[name] for name in self.piece.inputs})

    def on(self, side: Side) -> "Runner":
        return Runner(side, self.piece, self.model)

    def computes(self) -> set[str]:
        """A user's kernel is allowed what the built-in one would do."""
        if self.side.options is None:
            return set()
        records = [record for record in node_records(self.session) if record.kernel]
        found = {record.compute for record in records} | {"fp16" for r in records if r.kernel == "ascend"}
        return self.on(self.side.without_rules()).computes() if "user" in found else found


@dataclass(frozen=True)
class Trial:
    """Both sides' results on the same inputs."""

    inputs: Values
    found: Values
    expected: Values

    @cached_property
    def error(self) -> float:
        return worst_error(self.found, self.expected)


def judge(ours: Runner, other: Runner, trials: Sequence[Trial], accumulated: float) -> NodeComparison:
    record = ours.piece.record
    assert record is not None
    name = record.name or record.output
    if not any(node.runs for node in node_records(ours.session)):
        raise InputError(f"cannot compare {record.op_type} '{name}': alone, it does not run on this provider")
    inputs, outputs = (trials[0].inputs[name] for name in ours.piece.inputs), trials[0].expected.values()
    computes = ours.computes() | other.computes()
    tight = max(tolerance_of_types(inputs, outputs), tolerance_of_op(record.op_type, computes))
    activations = next(iter(ours.piece.inputs), "")
    x = trials[0].inputs.get(activations)
    rounding = max(map(tolerance_of_compute, computes), default=0.0)
    rounds = rounding > 0 and isinstance(x, np.ndarray) and is_float(x) and x.size > 0
    tolerance = max(tight, rounding) if rounds else tight

    # int8's tolerance could hide a fault, so such a node must also be right where it has nothing to round.
    changed = (t.inputs | {activations: exact_in_int8(t.inputs[activations])} for t in trials if rounds)
    exact = [Trial(values, ours(values), other(values)) for values in changed]
    own, worst_exact = max(trials, key=_error), max(exact, key=_error, default=None)
    passed, verdict = True, ""
    if worst_exact and worst_exact.error > tight:
        passed, verdict = _ask_referee(ours, other, worst_exact, tight)
    if passed and own.error > tolerance:
        passed, verdict = _ask_referee(ours, other, own, tolerance)
        if not passed and rounds and own.error < UNBOUNDED and record.compute != "user":
            verdict += "; the kernel is right on inputs that int8 holds, so try compute=fp32"
    return NodeComparison(
        name=name,
        op_type=record.op_type,
        layer=layer_of(name),
        kernel=record.kernel,
        compute=record.compute,
        own_error=own.error,
        tolerance=tolerance,
        accumulated_error=accumulated,
        exact_input_error=worst_exact.error if worst_exact else None,
        passed=passed,
        verdict=verdict,
    )


def _error(trial: Trial) -> float:
    return trial.error


def _ask_referee(ours: Runner, other: Runner, trial: Trial, tolerance: float) -> tuple[bool, str]:
    truth = ours.on(ours.side.referee())(trial.inputs)
    our_error, their_error = worst_error(trial.found, truth), worst_error(trial.expected, truth)
    # Against another choice of our own kernels, either side's fault is ours.
    passed = our_error <= tolerance and (other.side.options is None or their_error <= tolerance)
    return passed, (
        f"against float64, ours is off by {_spell(our_error)} and {other.side.title} by "
        f"{_spell(their_error)}, where {tolerance:.0e} is allowed"
    )


def _spell(error: float) -> str:
    return "a NaN, an infinity or its shape" if error >= UNBOUNDED else spell_error(error)
