"""Exports a language model as a folder that LLM and onnxruntime-genai both open."""

import json
import os
from pathlib import Path
from typing import Any

from catlass_ep._errors import check_choice
from catlass_ep._files import Fields
from catlass_ep.export._checkpoint import TOKENIZER_FILES, Checkpoint, open_checkpoint
from catlass_ep.export._decoder import CACHE_TYPES, DecoderBuilder
from catlass_ep.export._llama import DecoderConfig, read_config
from catlass_ep.export._quantize import METHODS, weight_bits
from catlass_ep.export._staging import staged
from catlass_ep.export._store import ModelStore


def export_llm(
    folder_or_hub_id_or_model: Any,
    out_dir: str | os.PathLike[str],
    quant: str = "w4a8",
    *,
    kv_cache: str | None = None,
    method: str = "rtn",
) -> Path:
    """Exports a Llama-family model to ``out_dir``, and returns that folder.

    ``quant`` is ``w4a8``, ``w8a8`` or ``none``. ``kv_cache`` is ``fp16`` or ``fp32``; the default is fp16, or
    fp32 when nothing is quantized. If the export fails or is interrupted, the folder stays as it was.
    """
    bits = weight_bits(quant)
    check_choice("method", method, METHODS)
    kv_cache = check_choice("kv_cache", kv_cache or ("fp16" if bits else "fp32"), CACHE_TYPES)
    checkpoint = open_checkpoint(folder_or_hub_id_or_model)
    config = read_config(checkpoint.name, checkpoint.config)
    genai_config = _genai_config(checkpoint, config)
    folder = Path(out_dir)
    # Tokenizer files go only with an earlier export; beside anything else they are the user's own.
    outdated = TOKENIZER_FILES if (folder / "genai_config.json").exists() else ()
    checkpoint.tensor_names()
    with staged(folder, "model.onnx", outdated) as work:
        with ModelStore(work / "model.onnx") as store:
            store.save(DecoderBuilder(checkpoint, config, store, bits, kv_cache).build())
        checkpoint.copy_tokenizer(work)
        (work / "genai_config.json").write_text(json.dumps(genai_config, indent=2) + "\n")
    return folder


def _genai_config(checkpoint: Checkpoint, config: DecoderConfig) -> dict[str, Any]:
    def token_ids(key: str) -> list[int]:
        generation = Fields(f"the generation config of {checkpoint.name}", checkpoint.generation_config)
        return generation.token_ids(key) or Fields(
            f"the config of {checkpoint.name}", checkpoint.config
        ).token_ids(key)

    eos, bos = token_ids("eos_token_id"), token_ids("bos_token_id")
    special: dict[str, Any] = {"pad_token_id": (token_ids("pad_token_id") or eos or [0])[0]}
    if bos:
        special["bos_token_id"] = bos[0]
    if eos:
        special["eos_token_id"] = eos
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "head_size": config.head_size,
        "hidden_size": config.hidden,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "num_hidden_layers": config.layers,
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
            "type": "llama",
            "vocab_size": config.vocabulary,
            "context_length": config.context,
            **special,
            "decoder": decoder,
        },
        "search": {"do_sample": False, "max_length": config.context, "past_present_share_buffer": True},
    }
