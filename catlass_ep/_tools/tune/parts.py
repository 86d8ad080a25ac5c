"""The parts of a model that can each have a precision, and how long each takes in each."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import run_session
from catlass_ep._base.progress import track
from catlass_ep._provider.records import NodeRecord
from catlass_ep._provider.session import node_records
from catlass_ep._tools.feeds import Feeds
from catlass_ep._tools.profile import PhaseProfile, profile

STORED = "stored"
# From the most exact to the least.
PRECISIONS = (STORED, "bf16", "int8", "int4")
_LEAST_GAIN = 1.03
_MOST_TIMING_SECONDS = 4


@dataclass(eq=False)
class Part:
    """Nodes that share a kernel under weights=int8. With different precisions they would lose that fusion."""

    members: set[str]  # the labels of all its nodes
    rounded: list[str]  # of those that have a precision
    kind: tuple[str, int]  # equal for parts that do the same work: a signature, and a count of operations
    seconds: dict[str, float] = field(default_factory=dict)  # by precision, for those worth trying
    effects: dict[str, float] = field(default_factory=dict)  # the outputs' error if it alone has a precision

    @property
    def is_reached(self) -> bool:
        return bool(self.seconds)


def find_parts(records: Sequence[NodeRecord]) -> list[Part]:
    """From the records of a session with weights=int8, after its runs."""
    groups: dict[str, list[NodeRecord]] = defaultdict(list)
    for record in records:
        groups[record.fused_into or record.label].append(record)
    return [
        Part(
            members={record.label for record in group},
            rounded=[record.label for record in group if record.weights],
            kind=(max(record.signature for record in group), sum(record.operations for record in group)),
        )
        for group in groups.values()
        if any(record.is_rounded for record in group)
    ]


def time_in_turns(
    sessions: Mapping[str, ort.InferenceSession], inputs: Sequence[Feeds], rounds: int
) -> dict[str, PhaseProfile]:
    """Each session's best times on all the inputs. They take turns, so that a slow moment favours none."""
    found: dict[str, list[PhaseProfile]] = defaultdict(list)
    deadline = time.monotonic() + _MOST_TIMING_SECONDS
    for index in track(range(rounds), "Timing"):
        if index > 1 and time.monotonic() > deadline:
            break
        for name, session in sessions.items():
            found[name].append(_profile_once(session, inputs))
    return {name: _best_of(profiles) for name, profiles in found.items()}


def _profile_once(session: ort.InferenceSession, inputs: Sequence[Feeds]) -> PhaseProfile:
    def run() -> None:
        for feeds in inputs:
            run_session(session, feeds)

    return profile(session, {"run": run}, repeats=1)["run"]


def _best_of(profiles: Sequence[PhaseProfile]) -> PhaseProfile:
    seconds = min(each.seconds for each in profiles)
    node_seconds = np.min([each.node_seconds for each in profiles], axis=0).tolist()
    return PhaseProfile(seconds, node_seconds, profiles[0].operations, profiles[0].bytes_read)


def set_times(
    parts: Sequence[Part], sessions: Mapping[str, ort.InferenceSession], times: Mapping[str, PhaseProfile]
) -> None:
    """Gives each part the precisions in which it is faster than in every more exact one."""
    records = {precision: node_records(session) for precision, session in sessions.items()}
    measured = {name: _seconds_by_part(parts, records[name], times[name]) for name in PRECISIONS}
    reached = [part for part in parts if measured["int8"][part] > 0]
    for precision in PRECISIONS:
        seconds = _with_unseen_parts(reached, measured, times, precision)
        by_kind = defaultdict(list)
        for part in reached:
            by_kind[part.kind].append(seconds[part])
        # Attention, for one, has no bf16 and no int4.
        obeying = {record.label for record in records[precision] if record.weights == precision}
        for part in reached:
            typical = statistics.median(by_kind[part.kind])
            is_offered = not obeying.isdisjoint(part.rounded)
            if precision == STORED or (is_offered and typical * _LEAST_GAIN < min(part.seconds.values())):
                part.seconds[precision] = typical


def _seconds_by_part(
    parts: Sequence[Part], records: Sequence[NodeRecord], times: PhaseProfile
) -> dict[Part, float]:
    by_label: dict[str, float] = defaultdict(float)
    for record, seconds in zip(records, times.node_seconds, strict=True):
        by_label[record.label] += seconds
    return {part: sum(by_label[label] for label in part.members) for part in parts}


def _with_unseen_parts(
    parts: Sequence[Part],
    measured: Mapping[str, Mapping[Part, float]],
    times: Mapping[str, PhaseProfile],
    precision: str,
) -> dict[Part, float]:
    """The CPU provider may run a part in this precision, which we cannot time.

    Such parts share the time that the run has spent outside all parts, beyond what it does under int8.
    """
    outside = {name: times[name].seconds - sum(measured[name].values()) for name in (precision, "int8")}
    shared = max(outside[precision] - outside["int8"], 0)
    shares = {part: measured["int8"][part] for part in parts if not measured[precision][part]}
    total = sum(shares.values())
    return dict(measured[precision]) | {part: shared * share / total for part, share in shares.items()}
