"""Exports an embedding or reranking model as a folder that Encoder opens."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import scratch_folder
from catlass_ep._model.folder import GENAI_CONFIG
from catlass_ep._model.graph_names import TEXT_SETTINGS
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.resolving import tokenizer_files
from catlass_ep.export._checkpoint.sentence_settings import SentenceSettings, sentence_settings
from catlass_ep.export._families.encoders import read_encoder
from catlass_ep.export._graph.builder import GraphBuilder
from catlass_ep.export._layers.encoder import EncoderBuilder
from catlass_ep.export._output.ownership import earlier_files, write_recorded
from catlass_ep.export._output.staging import staged
from catlass_ep.export._output.store import ModelStore
from catlass_ep.export._quantize.passes import quantize_weights
from catlass_ep.export._quantize.schemes import Scheme
from catlass_ep.export._verify.verifier import Pass, Verifier

_VERIFIED_TOKENS = 16


def export_encoder(
    checkpoint: Checkpoint, folder: Path, scheme: Scheme | None, verifier: Verifier, tokenizer: Any
) -> None:
    """Weights are rounded to nearest. Rotated ones get 8 bits, since there is no calibration for fewer."""
    config = read_encoder(checkpoint.name, checkpoint.config)
    settings = sentence_settings(checkpoint, config)
    scheme = scheme.widened() if scheme and scheme.grid.is_rotated else scheme
    tokenizer = checkpoint.tokenizer() if tokenizer is None else tokenizer
    if getattr(tokenizer, "chat_template", None):
        raise InputError(
            f"the tokenizer of {checkpoint.name} has a chat template, which sentence-transformers would put "
            "around each text; that is not implemented for an encoder"
        )
    files = {} if tokenizer is None else tokenizer_files(tokenizer)
    longest = min(config.context, settings.longest or getattr(tokenizer, "model_max_length", config.context))
    with (
        staged(
            folder, "model.onnx", lambda: [*earlier_files(folder, files, checkpoint.has_copy), GENAI_CONFIG]
        ) as work,
        scratch_folder(work.parent) as scratch,
        ModelStore(work / "model.onnx") as store,
    ):
        model = EncoderBuilder(GraphBuilder(store, "fp32"), checkpoint, config).build(settings)
        model.metadata_props[TEXT_SETTINGS] = json.dumps(_text_settings(settings, tokenizer, int(longest)))
        write_recorded(work, files)
        ids = np.random.default_rng(0).integers(config.vocabulary, size=(2, min(_VERIFIED_TOKENS, longest)))
        feeds = {str(value.name): np.ones_like(ids) for value in model.graph.inputs} | {"input_ids": ids}
        passes = []
        if scheme:
            passes = [Pass("quantize", partial(quantize_weights, store=store, scheme=scheme), weight_slack=0)]
        verifier.run(model, passes, feeds, scratch)
        store.save(model)


def _text_settings(settings: SentenceSettings, tokenizer: Any, longest: int) -> dict[str, Any]:
    """What a reader must know to tokenize a text, beyond tokenizer.json."""
    return {
        "longest": longest,
        "prefix": settings.default_prompt,
        "prompts": dict(settings.prompts),
        "lower_case": settings.lower_case,
        "truncation_side": getattr(tokenizer, "truncation_side", "right"),
        # A model that gets no types from its tokenizer takes all tokens to be of the first.
        "token_types": tokenizer is None or "token_type_ids" in tokenizer.model_input_names,
    }
