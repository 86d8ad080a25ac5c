"""Finds the states, such as KV caches, that a decoder carries from one run of its graph to the next."""

import math
import re
from typing import Annotated, NamedTuple

import onnxruntime as ort
from pydantic import BeforeValidator, Json

from catlass_ep._base.validation import checked, must_be, whole_number
from catlass_ep._model.folder import ModelFolder, is_our_export
from catlass_ep._model.graph_names import LONG_AFTER, PER_TOKEN, STATES


class DeclaredState(NamedTuple):
    kind: str
    past: str  # the graph's input for the state
    present: str  # the graph's output for the updated state
    # The sliding window: a token attends to this many of the latest tokens, itself included. 0 means all.
    window: Annotated[int, whole_number(0)] = 0
    # Whether the input and the output may be one buffer.
    in_place: Annotated[bool, BeforeValidator(lambda flag: flag is True)] = False


_Declaration = Annotated[
    Json[list[DeclaredState]], must_be("a JSON list of [kind, input, output, window, in place]")
]


class Carried(NamedTuple):
    states: list[DeclaredState]
    # With the rotary scaling ``longrope``, longer sequences than this use other frequencies.
    long_after: float


def read_carried(folder: ModelFolder, session: ort.InferenceSession) -> Carried:
    metadata = session.get_modelmeta().custom_metadata_map
    if STATES in metadata:
        states = checked(_Declaration, metadata[STATES], STATES, str(folder.model))
    else:
        states = _states_by_name(folder, session)
    if is_our_export(folder.model):
        stored = metadata.get(LONG_AFTER, "")
        states = [state._replace(in_place=True) if state.kind == PER_TOKEN else state for state in states]
        return Carried(states, int(stored) if stored.isdecimal() else math.inf)
    # Imported late, because that module loads onnx, which our own exports do not need.
    from catlass_ep._model.foreign_graph import read_facts

    facts = read_facts(folder.model)
    in_place = all(state.past in facts.windows for state in states if state.kind == PER_TOKEN)
    for index, state in enumerate(states):
        if state.kind == PER_TOKEN:
            states[index] = state._replace(window=facts.windows.get(state.past, 0), in_place=in_place)
    return Carried(states, facts.rotary_switch or math.inf)


def _states_by_name(folder: ModelFolder, session: ort.InferenceSession) -> list[DeclaredState]:
    """For a graph that declares no states: finds them by input names such as past_key_values.0.key."""
    states = []
    for value in session.get_inputs():
        for kind, past, present in folder.state_names:
            pattern = r"(\d+)".join(map(re.escape, past.split("%d", 1)))
            if found := re.fullmatch(pattern, value.name):
                layer = "".join(found.groups())
                states.append(DeclaredState(kind, value.name, present.replace("%d", layer)))
    return states
