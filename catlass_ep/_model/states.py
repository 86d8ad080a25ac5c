"""What a decoder carries from one run of its graph to the next."""

import json
from typing import NamedTuple

import onnxruntime as ort

from catlass_ep._base.errors import InputError
from catlass_ep._model.folder import ModelFolder
from catlass_ep._model.graph_names import PER_TOKEN, STATES


class DeclaredState(NamedTuple):
    kind: str
    past: str  # the graph's input
    present: str  # and its output


def declared_states(folder: ModelFolder, session: ort.InferenceSession) -> list[DeclaredState]:
    """A graph that declares nothing has keys and values in every layer."""
    if (text := session.get_modelmeta().custom_metadata_map.get(STATES)) is None:
        return [DeclaredState(PER_TOKEN, *names) for names in folder.cache_names]
    try:
        return [DeclaredState(*map(str, entry)) for entry in json.loads(text)]
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{folder.model}: {STATES} must be a JSON list of [kind, input, output]") from None
