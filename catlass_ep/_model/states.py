"""What a decoder carries from one run of its graph to the next."""

import json
from typing import NamedTuple

import onnxruntime as ort

from catlass_ep._base.errors import InputError, check_count
from catlass_ep._model.folder import ModelFolder
from catlass_ep._model.graph_names import PER_TOKEN, STATES


class DeclaredState(NamedTuple):
    kind: str
    past: str  # the graph's input
    present: str  # and its output
    window: int = 0  # if not 0, a token reads only so many of the latest slots, its own included


def declared_states(folder: ModelFolder, session: ort.InferenceSession) -> list[DeclaredState]:
    """A graph that declares nothing has keys and values in every layer."""
    if (text := session.get_modelmeta().custom_metadata_map.get(STATES)) is None:
        return [DeclaredState(PER_TOKEN, *names) for names in folder.cache_names]
    try:
        return [
            DeclaredState(str(kind), str(past), str(present), *map(_window, rest))
            for kind, past, present, *rest in json.loads(text)
        ]
    except (ValueError, TypeError, RecursionError):
        raise InputError(
            f"{folder.model}: {STATES} must be a JSON list of [kind, input, output, window]"
        ) from None


def _window(value: object) -> int:
    return check_count("a window", value, 0)
