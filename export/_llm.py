"""Exports a language model as a folder that LLM and onnxruntime-genai both open."""

import json
import math
import os
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from catlass_ep._errors import InputError, check_choice
from catlass_ep._files import Fields
from catlass_ep._progress import Meter
from catlass_ep.export._calibrated.budget import spare_bytes
from catlass_ep.export._calibrated.quantizer import CalibratedQuantizer
from catlass_ep.export._calibrated.shelf import Shelf
from catlass_ep.export._calibrated.text import read_tokens, sample_tokens
from catlass_ep.export._checkpoint import TOKENIZER_FILES, Checkpoint, open_checkpoint
from catlass_ep.export._decoder import CACHE_TYPES, DecoderBuilder, example_feeds
from catlass_ep.export._llama import DecoderConfig, read_config
from catlass_ep.export._quantize import METHODS, Scheme, scheme_of
from catlass_ep.export._staging import staged
from catlass_ep.export._store import ModelStore
from catlass_ep.export._verify import Pass, Verifier
from catlass_ep.export._weights import quantize_weights

# Calibration also moves weights to undo the errors of other matrices.
_CALIBRATED_SLACK = 0.5


def export_llm(
    folder_or_hub_id_or_model: Any,
    out_dir: str | os.PathLike[str],
    quant: str = "w4a8",
    *,
    kv_cache: str | None = None,
    method: str = "gptq",
    size: float | None = None,
    calibration: str | os.PathLike[str] | None = None,
    verify_options: Mapping[str, Any] | None = None,
) -> Path:
    """Exports a Llama-family model to ``out_dir``, and returns that folder.

    ``quant`` is ``w4a8``, ``w8a8``, ``w8a8-token`` or ``none``. ``kv_cache`` is ``fp16`` or ``fp32``; the
    default is fp16, or fp32 when nothing is quantized.

    ``method="gptq"`` calibrates on the text file ``calibration``, or on text that the model writes, and gives
    the most sensitive matrices 8 bits while the weights fit in ``size`` MB. ``rtn`` just rounds, in seconds.

    ``verify_options`` are those of ``set_verify_options``. If the export fails or is interrupted, the folder
    stays as it was.
    """
    scheme = scheme_of(quant)
    calibrated = check_choice("method", method, METHODS) == "gptq" and scheme is not None
    _check_calibration_arguments(calibrated, quant, size, calibration)
    verifier = Verifier(verify_options)
    kv_cache = check_choice("kv_cache", kv_cache or ("fp16" if scheme else "fp32"), CACHE_TYPES)
    checkpoint = open_checkpoint(folder_or_hub_id_or_model)
    config = read_config(checkpoint.name, checkpoint.config)
    genai_config = _genai_config(checkpoint, config)
    folder = Path(out_dir)
    # Tokenizer files go only with an earlier export; beside anything else they are the user's own.
    outdated = TOKENIZER_FILES if (folder / "genai_config.json").exists() else ()
    checkpoint.tensor_names()
    with (
        staged(folder, "model.onnx", outdated) as work,
        tempfile.TemporaryDirectory(dir=work) as scratch,
        ModelStore(work / "model.onnx") as store,
    ):
        model = DecoderBuilder(checkpoint, config, kv_cache).build()
        checkpoint.copy_tokenizer(work)
        (work / "genai_config.json").write_text(json.dumps(genai_config, indent=2) + "\n")
        passes = []
        if scheme and calibrated:
            spare = spare_bytes(model.graph, scheme, size)
            quantizer = CalibratedQuantizer(model.graph, scheme, Shelf(Path(scratch)))
            with Meter() as meter:
                if calibration is None:
                    meter.begin("Sampling text", 0.1)
                    draft = _write_draft(checkpoint, config, kv_cache, Path(scratch))
                    tokens = sample_tokens(draft, config, genai_config["model"].get("bos_token_id"), meter)
                else:
                    tokens = read_tokens(calibration, work, config)
                quantizer.calibrate(tokens, spare, meter)
            quantize = partial(quantize_weights, store=store, scheme=scheme, prepared=quantizer.weight)
            passes = [Pass("smooth", quantizer.smooth), Pass("quantize", quantize, _CALIBRATED_SLACK)]
        elif scheme:
            passes = [Pass("quantize", partial(quantize_weights, store=store, scheme=scheme), weight_slack=0)]
        verifier.run(model, passes, example_feeds(config, kv_cache), Path(scratch))
        store.save(model)
    return folder


def _check_calibration_arguments(calibrated: bool, quant: str, size: Any, calibration: Any) -> None:
    if calibration is not None and not calibrated:
        raise InputError("calibration text serves only the method gptq, with a quant other than none")
    if size is None:
        return
    if isinstance(size, bool) or not isinstance(size, int | float) or not 0 < size < math.inf:
        raise InputError(f"size is {size!r}, but must be a positive number of MB")
    if not calibrated or quant != "w4a8":
        raise InputError("size chooses between 4 and 8 bits, so it needs the quant w4a8 and the method gptq")


def _write_draft(checkpoint: Checkpoint, config: DecoderConfig, kv_cache: str, folder: Path) -> Path:
    """A copy to sample from. At 4 bits its text would soon turn to nonsense."""
    model = DecoderBuilder(checkpoint, config, kv_cache).build()
    with ModelStore(folder / "draft.onnx") as store:
        quantize_weights(model, store, Scheme(8))
        store.save(model)
    return folder / "draft.onnx"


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
