"""What a decoder carries from one run of its graph to the next."""

import json
import math
import re
from typing import NamedTuple

import onnxruntime as ort

from catlass_ep._base.errors import InputError, check_count
from catlass_ep._model.folder import ModelFolder, is_our_export
from catlass_ep._model.graph_names import LONG_AFTER, PER_TOKEN, STATES


class DeclaredState(NamedTuple):
    kind: str
    past: str  # the graph's input
    present: str  # and its output
    window: int = 0  # if not 0, a token reads only so many of the latest slots, its own included
    in_place: bool = False  # whether the two may share their memory


class Carried(NamedTuple):
    states: list[DeclaredState]
    # Past this length, a model with the rotary scaling ``longrope`` takes other frequencies.
    long_after: float


def read_carried(folder: ModelFolder, session: ort.InferenceSession) -> Carried:
    metadata = session.get_modelmeta().custom_metadata_map
    states = _declared(folder, metadata[STATES]) if STATES in metadata else _named(folder, session)
    if is_our_export(folder.model):
        stored = metadata.get(LONG_AFTER, "")
        states = [state._replace(in_place=True) if state.kind == PER_TOKEN else state for state in states]
        return Carried(states, int(stored) if stored.isdecimal() else math.inf)
    # Imported here, since it loads onnx.
    from catlass_ep._model.foreign_graph import read_facts

    facts = read_facts(folder.model)
    in_place = all(state.past in facts.windows for state in states if state.kind == PER_TOKEN)
    states = [
        state._replace(window=facts.windows.get(state.past, 0), in_place=in_place)
        if state.kind == PER_TOKEN
        else state
        for state in states
    ]
    return Carried(states, facts.rotary_switch or math.inf)


def _declared(folder: ModelFolder, text: str) -> list[DeclaredState]:
    try:
        entries = [DeclaredState(*entry) for entry in json.loads(text)]
        return [
            DeclaredState(str(kind), str(past), str(present), check_count("", window, 0), in_place is True)
            for kind, past, present, window, in_place in entries
        ]
    except (ValueError, TypeError, RecursionError):
        raise InputError(
            f"{folder.model}: {STATES} must be a JSON list of [kind, input, output, window, in place]"
        ) from None


def _named(folder: ModelFolder, session: ort.InferenceSession) -> list[DeclaredState]:
    """The inputs whose names are those of a state."""
    return [
        DeclaredState(kind, value.name, present.replace("%d", "".join(found.groups()[:1])))
        for value in session.get_inputs()
        for kind, past, present in folder.state_names
        if (found := re.fullmatch(r"(\d+)".join(map(re.escape, past.split("%d", 1))), value.name))
    ]
