"""genai_config.json, which tells LLM and onnxruntime-genai how to run the graph."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from catlass_ep._base.files import Fields
from catlass_ep._model.folder import GENAI_CONFIG
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._families.description import DecoderConfig, LatentSettings

# genai computes its cache again for longrope, but only at this length and for this type of model.
_PHI3_LONG_AFTER = 4096


def genai_config(checkpoint: Checkpoint, config: DecoderConfig, tokenizer: Any) -> dict[str, Any]:
    def token_ids(key: str) -> list[int]:
        generation = Fields(f"the generation config of {checkpoint.name}", checkpoint.generation_config)
        model = Fields(f"the config of {checkpoint.name}", checkpoint.config)
        return generation.token_ids(key) or model.token_ids(key)

    eos = token_ids("eos_token_id")
    bos = token_ids("bos_token_id")
    # A tuned model often ends its turns with a token that only its tokenizer names.
    end = getattr(tokenizer, "eos_token_id", None)
    if end is not None and end < config.vocabulary:
        eos = list(dict.fromkeys([*eos, end]))
    special: dict[str, Any] = {"pad_token_id": (token_ids("pad_token_id") or eos or [0])[0]}
    if bos:
        special["bos_token_id"] = bos[0]
    if eos:
        special["eos_token_id"] = eos
    heads, kv_heads, head_size = _head_sizes(config)
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "head_size": head_size,
        "hidden_size": config.hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": len(config.layers),
        "inputs": {
            "input_ids": "input_ids",
            "attention_mask": "attention_mask",
            "past_key_names": "past_key_values.%d.key",
            "past_value_names": "past_key_values.%d.value",
        },
        "outputs": {
            "logits": "logits",
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
    }
    return {
        "model": {
            "type": "phi3" if config.long_after == _PHI3_LONG_AFTER else "llama",
            "vocab_size": config.vocabulary,
            "context_length": config.context,
            **special,
            "decoder": decoder,
        },
        "search": {"do_sample": False, "max_length": config.context, "past_present_share_buffer": True},
    }


def write_genai_config(settings: Mapping[str, Any], folder: Path) -> None:
    (folder / GENAI_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")


def _head_sizes(config: DecoderConfig) -> tuple[int, int, int]:
    """The first attention's heads, KV heads and head size. The file needs them even if there is none."""
    if config.attentions:
        first = config.attentions[0]
        return first.heads, first.kv_heads, first.head_size
    latent = config.layers[0].mixer
    if isinstance(latent, LatentSettings):
        return latent.heads, latent.heads, latent.rope_size
    return 1, 1, config.hidden
