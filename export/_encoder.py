"""Exports an embedding or reranking model as a folder that Encoder opens."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._base.files import scratch_folder
from catlass_ep._base.progress import note
from catlass_ep._model.encoder_folder import MODULES, has_generating_class
from catlass_ep._model.encoder_texts import TextSettings
from catlass_ep._model.folder import GENAI_CONFIG
from catlass_ep._model.graph_names import TEXT_SETTINGS
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.in_memory import InMemory
from catlass_ep.export._checkpoint.opening import repacker_of
from catlass_ep.export._checkpoint.resolving import tokenizer_files
from catlass_ep.export._checkpoint.sentence_modules import Pooling
from catlass_ep.export._checkpoint.sentence_settings import (
    SentenceModel,
    SentenceSettings,
    sentence_settings,
)
from catlass_ep.export._checkpoint.text_templates import text_template
from catlass_ep.export._families.encoders import (
    DECODERS_THAT_ENCODE,
    EncoderConfig,
    can_encode,
    is_encoder,
    read_encoder,
)
from catlass_ep.export._graph.builder import GraphBuilder
from catlass_ep.export._layers.encoder import build_encoder
from catlass_ep.export._output.ownership import earlier_files, write_recorded
from catlass_ep.export._output.staging import staged
from catlass_ep.export._output.store import ModelStore
from catlass_ep.export._quantize.passes import quantize_weights
from catlass_ep.export._quantize.schemes import Scheme
from catlass_ep.export._verify.verifier import Pass, Verifier

_TASKS = ("generate", "embed", "rerank")
_VERIFIED_TOKENS = 16


def is_for_encoder(checkpoint: Checkpoint, task: str | None) -> bool:
    """Whether the checkpoint becomes an encoder. Without a ``task``, its files decide."""
    config = checkpoint.config
    if task is None:
        return is_encoder(config) or (can_encode(config) and _has_modules(checkpoint))
    if check_choice("task", task, _TASKS) == "generate":
        if is_encoder(config):
            raise InputError(f"task is 'generate', but {checkpoint.name} is an encoder")
        return False
    if not can_encode(config):
        raise InputError(
            f"task is {task!r}, but {checkpoint.name} has the model type {config.get('model_type')}; "
            f"of the language models, only {' and '.join(DECODERS_THAT_ENCODE)} can be encoders"
        )
    return True


def _has_modules(checkpoint: Checkpoint) -> bool:
    # A model in memory is what its class makes it, whatever lies in the folder that it came from.
    location = None if isinstance(checkpoint, InMemory) else checkpoint.location()
    return bool(location and location.find(MODULES))


def export_encoder(
    checkpoint: Checkpoint,
    folder: Path,
    scheme: Scheme | None,
    verifier: Verifier,
    tokenizer: Any,
    task: str | None,
) -> None:
    """Weights are rounded to nearest. Rotated ones get 8 bits, since there is no calibration for fewer."""
    config = read_encoder(checkpoint.name, checkpoint.config)
    source = SentenceModel(
        checkpoint.name, checkpoint.config, checkpoint.location(), config.body.hidden, bool(config.head)
    )
    settings = sentence_settings(source)
    tokenizer = checkpoint.tokenizer() if tokenizer is None else tokenizer
    if not settings.has_modules and not config.head:
        settings = _by_its_kind(source, config, tokenizer, task)
    takes_pairs = bool(config.head or settings.scored_tokens or settings.ends_in_scores)
    if task and takes_pairs != (task == "rerank"):
        found = "scores pairs of texts" if takes_pairs else "gives embeddings"
        raise InputError(f"task is {task!r}, but {checkpoint.name} {found}")
    texts = _text_settings(source, settings, tokenizer, config.body.context, takes_pairs)
    if repacker_of(checkpoint):
        raise InputError(f"{checkpoint.name} is already quantized, but an encoder needs float weights")
    scheme = scheme.widened() if scheme and scheme.grid.is_rotated else scheme
    files = {} if tokenizer is None else tokenizer_files(tokenizer)
    with (
        staged(
            folder, "model.onnx", lambda: [*earlier_files(folder, files, checkpoint.has_copy), GENAI_CONFIG]
        ) as work,
        scratch_folder(work.parent) as scratch,
        ModelStore(work / "model.onnx") as store,
    ):
        model = build_encoder(GraphBuilder(store, "fp32"), checkpoint, config, settings)
        model.metadata_props[TEXT_SETTINGS] = texts.model_dump_json(exclude_none=True)
        write_recorded(work, files)
        shape = (2, min(_VERIFIED_TOKENS, texts.longest))
        ids = np.random.default_rng(0).integers(config.body.vocabulary, size=shape)
        feeds = {str(value.name): np.ones_like(ids) for value in model.graph.inputs} | {"input_ids": ids}
        passes = []
        if scheme:
            passes = [Pass("quantize", partial(quantize_weights, store=store, scheme=scheme), weight_slack=0)]
        verifier.run(model, passes, feeds, scratch)
        store.save(model)


def _by_its_kind(
    source: SentenceModel, config: EncoderConfig, tokenizer: Any, task: str | None
) -> SentenceSettings:
    """For a checkpoint with neither a head nor sentence-transformers' files."""
    if task == "rerank" and has_generating_class(source.config):
        vocabulary = {} if tokenizer is None else tokenizer.get_vocab()
        if not {"yes", "no"} <= vocabulary.keys():
            raise InputError(f"task is 'rerank', but {source.name} has no tokens 'yes' and 'no' to score by")
        return SentenceSettings(scored_tokens=(vocabulary["yes"], vocabulary["no"]), uses_template=True)
    if config.is_causal:
        note(f"{source.name} does not say how to pool, so a text's vector is that of its last token.")
        return SentenceSettings(pooling=Pooling(("lasttoken",)))
    return SentenceSettings()


def _text_settings(
    source: SentenceModel, settings: SentenceSettings, tokenizer: Any, context: int, takes_pairs: bool
) -> TextSettings:
    """What a reader must know to tokenize a text, beyond tokenizer.json."""
    texts = settings.texts(min(context, settings.longest or getattr(tokenizer, "model_max_length", context)))
    if tokenizer is None:
        return texts
    texts.truncation_side = tokenizer.truncation_side
    # A model that gets no types from its tokenizer takes all tokens to be of the first.
    texts.token_types = "token_type_ids" in tokenizer.model_input_names
    if settings.uses_template:
        tokens = tokenizer.special_tokens_map
        texts.template = text_template(source, tokenizer.chat_template, tokens, takes_pairs)
    return texts
