"""The sampling settings that a GGUF file recommends."""

from collections.abc import Mapping
from typing import Any

_PREFIX = "general.sampling."
# The names that a generation config of transformers has for the file's settings.
_SAMPLED = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_NAMES = {**_SAMPLED, "penalty_repeat": "repetition_penalty"}
_LLAMA_CPP_TEMPERATURE = 0.8


def read_sampling(content: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A generation config, and the keys of the samplers that we lack."""
    found = {key.removeprefix(_PREFIX): value for key, value in content.items() if key.startswith(_PREFIX)}
    # The file holds 0.6 as the nearest fp32, and llama.cpp reads that back with six decimals.
    found = {key: round(value, 6) if isinstance(value, float) else value for key, value in found.items()}
    config = {name: found[key] for key, name in _NAMES.items() if key in found}
    if found.keys() & _SAMPLED:
        temperature = config.setdefault("temperature", _LLAMA_CPP_TEMPERATURE)
        config["do_sample"] = isinstance(temperature, int | float) and temperature > 0
    if found.get("penalty_last_n") == 0:
        config.pop("repetition_penalty", None)
    return config, [_PREFIX + key for key, value in found.items() if value and key not in _NAMES]
