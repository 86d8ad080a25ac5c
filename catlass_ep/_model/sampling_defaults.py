"""The sampling settings that a model's makers recommend."""

from collections.abc import Mapping
from typing import Any

from pydantic import Json

from catlass_ep._base.files import Fields, read_json_if_present
from catlass_ep._base.validation import checked
from catlass_ep._model.folder import GENAI_CONFIG, ModelFolder
from catlass_ep._model.graph_names import SAMPLING

_ONLY_WHEN_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_LOWEST_BIAS = -100


def recommended(config: Mapping[str, Any]) -> dict[str, Any]:
    """Reads a generation config of transformers or onnxruntime-genai, in which 0 turns a filter off."""
    is_sampled = config.get("do_sample") is True
    keys = ["repetition_penalty", *(_ONLY_WHEN_SAMPLING if is_sampled else ())]
    found = {key: config[key] for key in keys if isinstance(config.get(key), int | float) and config[key] > 0}
    if suppressed := Fields("the generation config", dict(config)).token_ids("suppress_tokens"):
        found["suppress_tokens"] = suppressed
    return {"temperature": 1.0 if is_sampled and config.get("temperature") != 0 else 0.0} | found


def read_sampling(folder: ModelFolder, metadata: Mapping[str, str]) -> dict[str, Any]:
    """The recommended settings as keywords for ``SamplingParams``, which checks their limits."""
    settings = _stored_settings(folder, metadata)
    suppressed = checked(list[int], settings.pop("suppress_tokens", []), "suppress_tokens", str(folder.model))
    if bias := {token: _LOWEST_BIAS for token in suppressed if token < folder.vocabulary}:
        settings["logit_bias"] = bias
    return settings


def _stored_settings(folder: ModelFolder, metadata: Mapping[str, str]) -> dict[str, Any]:
    if SAMPLING in metadata:
        return dict(checked(Json[dict[str, Any]], metadata[SAMPLING], SAMPLING, str(folder.model)))
    path = folder.path / (GENAI_CONFIG if folder.config_name == GENAI_CONFIG else "generation_config.json")
    content = read_json_if_present(path)
    return recommended(Fields(str(path), content).get("search", dict, content))
