"""``tune --max-error``: the fastest precision for each node that keeps the outputs within an error."""

import numbers
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from catlass_ep._base.arrays import run_session
from catlass_ep._base.errors import InputError, check_count, plain_ort_errors
from catlass_ep._base.files import check_writable, scratch_folder, write_text
from catlass_ep._provider.options import Options, checked_options
from catlass_ep._provider.records import NodeRecord
from catlass_ep._provider.session import create_session, label_of, node_records
from catlass_ep._tools.compare.distance import overall_error
from catlass_ep._tools.compare.flat_model import FlatModel
from catlass_ep._tools.compare.pieces import Cutter
from catlass_ep._tools.compare.runner import Values
from catlass_ep._tools.compare.sides import Side
from catlass_ep._tools.decoders import find_model
from catlass_ep._tools.subgraphs import DistinctModel
from catlass_ep._tools.tune.effects import EffectWalk
from catlass_ep._tools.tune.evidence import is_busy
from catlass_ep._tools.tune.file import precisions_text
from catlass_ep._tools.tune.inputs import fewer_rows, fewer_runs, read_inputs
from catlass_ep._tools.tune.parts import PRECISIONS, STORED, Part, find_parts, set_times, time_in_turns
from catlass_ep._tools.tune.plans import Plan, fastest_plan, search
from catlass_ep._tools.tune.run import check_tunable
from catlass_ep._tools.workload import turn_taking_options

# Times and effects are measured on as many inputs as the float model runs in this time.
_SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Measurement:
    """Of the whole model, against the one with its stored weights."""

    speed_up: float
    errors: dict[str, float]  # by output, on the worst of the inputs

    @property
    def error(self) -> float:
        return max(self.errors.values())


@dataclass(frozen=True)
class TunedPrecisions(Measurement):
    """What ``tune`` has chosen and written."""

    file: str
    precisions: dict[str, str]  # by node
    unreached: list[str]  # nodes that keep their stored weights since no timed input runs them
    uniform: dict[str, Measurement]  # for each value of the option `weights`, in place of the file
    was_busy: bool  # other programs used the CPU, so a faster choice may exist


def tune(
    model: Any,
    feeds: Any,
    options: Options | None = None,
    *,
    max_error: float,
    out: str | os.PathLike[str] = "catlass.tuning",
    repeats: int = 11,
) -> TunedPrecisions:
    """Gives each node the fastest precision that keeps the outputs within ``max_error``, and writes ``out``.

    The error is norm(tuned - float) / norm(float), for each output and each of the ``feeds``. Those are
    arrays by name, an .npz file, a folder of such files, or a list of these. ``model`` is what
    ``create_session`` takes. Use the result with the option ``tuning_file``.
    """
    if not isinstance(max_error, numbers.Real) or not 0 < max_error < 1:
        raise InputError(f"the maximum error is {max_error!r}, but must be above 0 and below 1; 0.01 is 1%")
    checked = checked_options(options)
    check_tunable(checked)
    if ruled := [key for key in checked if key.startswith("weights")]:
        raise InputError(f"tune chooses the precisions itself, so it cannot take the option {ruled[0]}")
    check_count("repeats", repeats)
    check_writable(Path(out))
    if isinstance(model, str | os.PathLike):
        model = find_model(Path(model), has_own_inputs=True)[0]
    with scratch_folder() as scratch:
        return _Tuner(model, feeds, checked, float(max_error), scratch).run(repeats, Path(out))


class _Tuner:
    def __init__(
        self, model: Any, feeds: Any, options: dict[str, str], max_error: float, scratch: Path
    ) -> None:
        self._given_model = model
        self._model = DistinctModel(model)
        self._options = options
        self._max_error = max_error
        self._scratch = scratch
        self._stored = self._open(STORED)
        self._inputs = read_inputs(self._stored, feeds)
        self._expected = {title: self._outputs(self._stored, title) for title in self._inputs}
        start = time.perf_counter()
        self._refuse_if_random(self._errors(self._stored))
        share = _SAMPLE_SECONDS / (time.perf_counter() - start)
        self._sample = fewer_runs(list(self._inputs.values()), share)
        self._parts: list[Part] = []
        self._isa = ""
        self._measured: dict[tuple[str, ...], float] = {}  # the error of each plan that was tried

    def run(self, rounds: int, out: Path) -> TunedPrecisions:
        sessions = {name: self._stored if name == STORED else self._open(name) for name in PRECISIONS}
        if not any(record.is_rounded for record in node_records(sessions["int8"])):
            raise InputError(
                f"{label_of(self._given_model)} has no float weights that could be rounded; "
                "see catlass-ep explain -o weights=int8"
            )
        times = time_in_turns(sessions, self._sample, rounds)
        was_busy = is_busy(self._stored.get_session_options().intra_op_num_threads)
        records = node_records(sessions["int8"])
        self._isa = next(record.isa for record in records if record.isa)
        self._parts = find_parts(records)
        set_times(self._parts, sessions, times)

        reached = [part for part in self._parts if part.is_reached]
        plan = fastest_plan(reached)
        if self._error_of(plan) > self._max_error:
            self._measure_effects(records, _SAMPLE_SECONDS / times[STORED].seconds)
            plan = search(reached, self._max_error, self._error_of)

        measured = self._measure(sessions | {"tuned": self._open_tuned(plan)}, rounds)
        tuned = measured.pop("tuned")
        result = TunedPrecisions(
            speed_up=tuned.speed_up,
            errors=tuned.errors,
            file=str(out),
            precisions=self._precisions(plan),
            unreached=[node for part in self._parts if not part.is_reached for node in self._nodes_of(part)],
            uniform=measured,
            was_busy=was_busy,
        )
        self._refuse_if_random(result.errors)
        write_text(out, precisions_text(self._isa, result.precisions))
        return result

    def _measure(self, sessions: dict[str, ort.InferenceSession], rounds: int) -> dict[str, Measurement]:
        """Each session against the stored one. All are timed in the same turns, so their speeds compare."""
        times = time_in_turns(sessions, self._sample, rounds)
        return {
            name: Measurement(times[STORED].seconds / times[name].seconds, self._errors(session))
            for name, session in sessions.items()
            if name != STORED
        }

    def _refuse_if_random(self, errors: dict[str, float]) -> None:
        """For the errors of a run that has been within the limit before."""
        for name, error in errors.items():
            if error > self._max_error:
                raise InputError(
                    f"the output '{name}' of {label_of(self._given_model)} changes from run to run, "
                    "so its error cannot be measured"
                )

    def _open(self, precision: str) -> ort.InferenceSession:
        return self._model.open(
            self._options | {"weights": precision, "_may_decline": "1"}, turn_taking_options
        )

    def _open_tuned(self, plan: Plan) -> ort.InferenceSession:
        """Just as the user will: the model itself, with the tuning file."""
        path = self._scratch / "trial.tuning"
        write_text(path, precisions_text(self._isa, self._precisions(plan)))
        return create_session(
            self._given_model, self._options | {"tuning_file": str(path)}, turn_taking_options()
        )

    def _nodes_of(self, part: Part) -> list[str]:
        return [self._model.original_names.get(label, label) for label in part.rounded]

    def _precisions(self, plan: Plan) -> dict[str, str]:
        return {node: plan.get(part, STORED) for part in self._parts for node in self._nodes_of(part)}

    def _outputs(self, session: ort.InferenceSession, title: str) -> Values:
        with plain_ort_errors(f"{label_of(self._given_model)}, on {title}"):
            return run_session(session, self._inputs[title])

    def _errors(self, session: ort.InferenceSession) -> dict[str, float]:
        errors: dict[str, float] = {}
        for title, expected in self._expected.items():
            for name, found in self._outputs(session, title).items():
                errors[name] = max(errors.get(name, 0.0), overall_error(found, expected[name]))
        return errors

    def _error_of(self, plan: Plan) -> float:
        key = tuple(plan.values())
        if key not in self._measured:
            self._measured[key] = max(self._errors(self._open_tuned(plan)).values())
        return self._measured[key]

    def _measure_effects(self, records: list[NodeRecord], share: float) -> None:
        """On that ``share`` of each batch in the sample."""
        inputs = [fewer_rows(self._stored, feeds, share) for feeds in self._sample]
        flat = FlatModel(self._model, self._scratch)
        graph = Cutter(flat, records).cut(inputs[0])
        stored = Side(STORED, self._options, self._scratch)
        for precision in PRECISIONS[1:]:
            if parts := [part for part in self._parts if precision in part.seconds]:
                rounded = Side(precision, self._options | {"weights": precision}, self._scratch)
                for part, effect in EffectWalk(flat, rounded, stored, parts).run(graph, inputs).items():
                    part.effects[precision] = effect
