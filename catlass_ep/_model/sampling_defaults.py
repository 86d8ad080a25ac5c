"""The sampling settings that a model's makers recommend."""

import json
from collections.abc import Mapping
from typing import Any

from catlass_ep._base.files import Fields, read_json
from catlass_ep._model.folder import GENAI_CONFIG, ModelFolder
from catlass_ep._model.graph_names import SAMPLING

_IF_SAMPLED = ("temperature", "top_k", "top_p", "min_p")
_LOWEST_BIAS = -100


def recommended(config: Mapping[str, Any]) -> dict[str, Any]:
    """From a generation config of transformers or of onnxruntime-genai. There, 0 turns a filter off."""
    is_sampled = config.get("do_sample") is True
    keys = ["repetition_penalty", *_IF_SAMPLED * is_sampled]
    found = {key: config[key] for key in keys if isinstance(config.get(key), int | float) and config[key] > 0}
    if suppressed := Fields("the generation config", dict(config)).token_ids("suppress_tokens"):
        found["suppress_tokens"] = suppressed
    return {"temperature": float(is_sampled and config.get("temperature") != 0)} | found


def read_sampling(folder: ModelFolder, metadata: Mapping[str, str]) -> dict[str, Any]:
    """As fields of ``SamplingParams``."""
    settings = _stored_settings(folder, metadata)
    suppressed = [token for token in settings.pop("suppress_tokens", []) if token < folder.vocabulary]
    if suppressed:
        settings["logit_bias"] = dict.fromkeys(suppressed, _LOWEST_BIAS)
    return settings


def _stored_settings(folder: ModelFolder, metadata: Mapping[str, str]) -> dict[str, Any]:
    if SAMPLING in metadata:
        return dict(json.loads(metadata[SAMPLING]))
    path = folder.path / (GENAI_CONFIG if folder.config_name == GENAI_CONFIG else "generation_config.json")
    content = read_json(path) if path.is_file() else {}
    return recommended(Fields(str(path), content).get("search", dict, content))
