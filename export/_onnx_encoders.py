"""Other tools' ONNX encoders: fetches their files, and reads from those how to tokenize and to pool."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import read_json, read_json_list, scratch_folder
from catlass_ep._base.graph_files import data_files
from catlass_ep._engine.encoder_runner import VECTORS, Reading
from catlass_ep._model.encoder_folder import GRAPH_NAMES, MODULES, has_generating_class
from catlass_ep._model.encoder_texts import TextSettings
from catlass_ep._model.folder import is_hub_id
from catlass_ep._model.graph_names import EMBEDDINGS
from catlass_ep._model.tokenizer_files import TOKENIZER_FILES, read_tokenizer_files
from catlass_ep.custom_ops import attach_bodies
from catlass_ep.export._checkpoint.locations import Folder, HubModel
from catlass_ep.export._checkpoint.sentence_modules import POOLING_MODES, Dense, Normalize, Pooling
from catlass_ep.export._checkpoint.sentence_settings import (
    SETTINGS_FILES,
    SentenceModel,
    SentenceSettings,
    sentence_settings,
)
from catlass_ep.export._checkpoint.stored import has_weights
from catlass_ep.export._checkpoint.text_templates import text_template
from catlass_ep.export._families.bert import first_position_of
from catlass_ep.export._families.encoders import can_encode, check_one_score
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._graph.builder import GraphBuilder
from catlass_ep.export._layers.pooling import PoolingBuilder
from catlass_ep.export._layers.real_tokens import PADDED
from catlass_ep.export._output.store import ModelStore

Shapes = dict[str, tuple[int, ...]]

_LOGITS = "logits"
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_USUAL_CONTEXT = 512


def is_language_model(model: HubModel) -> bool:
    config = model.find("config.json")
    return config is not None and has_generating_class(read_json(config)) and not model.find(MODULES)


def can_be_exported(model: HubModel) -> bool:
    """A model without a config is an adapter."""
    config = model.find("config.json")
    return config is None or (can_encode(read_json(config)) and has_weights(model))


def download_graph(model: HubModel, file: str | None) -> Path | None:
    """Fetches that graph or a usual one, and all that it needs. None if the model has no such graph."""
    name = next((name for name in ([file] if file else GRAPH_NAMES) if model.find(name)), None)
    if name is None:
        return None
    graph = model.need(name)
    folder = _download_settings(model)
    try:
        weights = [path.relative_to(folder).as_posix() for path in data_files(graph)]
    except DecodeError:
        raise InputError(f"{name} of {model.name} is damaged, or is no ONNX file") from None
    _download(model, [*weights, *TOKENIZER_FILES])
    return graph


def local_pooling(pooling: str | os.PathLike[str]) -> str:
    """A mode or a folder as it is, and for a hub id the folder into which its settings are fetched."""
    if pooling in POOLING_MODES:
        return str(pooling)
    try:
        is_on_hub = is_hub_id(pooling)
    except (InputError, TypeError):
        modes = ", ".join(POOLING_MODES)
        raise InputError(f"pooling is {pooling!r}; give a folder, a hub id, or one of {modes}") from None
    return os.fspath(_download_settings(HubModel(str(pooling))) if is_on_hub else Path(pooling).absolute())


def _download_settings(model: HubModel) -> Path:
    """Fetches sentence-transformers' files, and returns the model's folder."""
    files = [MODULES]
    if listing := model.find(MODULES):
        modules = [ConfigFields(str(listing), entry).get("path", str) for entry in read_json_list(listing)]
        files += SETTINGS_FILES
        files += [f"{path}/{x}" for path in modules if path for x in ("config.json", "model.safetensors")]
    _download(model, files)
    return model.need("config.json").parent


def _download(model: HubModel, files: list[str]) -> None:
    """Fetches those of the files that the model has."""
    model.check_absent(*(file for file in files if not model.find(file)))


def reading_of(folder: Path, outputs: Shapes, pooling: str | None) -> Reading:
    """``pooling`` is a mode, or a folder with sentence-transformers' files, for a model that lacks those."""
    config = read_json(Folder(str(folder)).need("config.json"))
    has_head = len(outputs.get(_LOGITS, ())) == 2
    per_token = _per_token_output(outputs)
    if not (has_head or per_token or EMBEDDINGS in outputs):
        raise InputError(
            f"the graph in {folder} gives {', '.join(list(outputs)[:3])}, but an encoder must give "
            f"{_TOKEN_OUTPUTS[0]}, {EMBEDDINGS}, or one score as {_LOGITS}; export its checkpoint instead"
        )
    width = outputs[per_token][-1] if per_token else ConfigFields(str(folder), config).count("hidden_size", 1)
    model = SentenceModel(str(folder), config, Folder(str(folder)), width, has_head)
    settings = _settings(model, pooling, pools_itself=has_head or EMBEDDINGS in outputs)
    if has_head:
        check_one_score(model.name, outputs[_LOGITS][1])
        output = _LOGITS
        activation = Dense(np.ones((1, 1), np.float32), None, settings.score_activation, gives_scores=True)
        settings = replace(settings, steps=(activation,))
    elif EMBEDDINGS in outputs and not settings.skips_prompt:
        output = EMBEDDINGS
        settings = replace(settings, steps=())
    elif per_token and not settings.scored_tokens:
        output = per_token
    else:
        raise InputError(f"the graph in {folder} lacks the output that its {MODULES} needs")
    return Reading(_text_settings(model, settings), output, _pooling_graph(outputs[output], settings))


def _per_token_output(outputs: Shapes) -> str | None:
    names = [name for name, shape in outputs.items() if len(shape) == 3 and name != _LOGITS]
    if len(names) == 1:
        return names[0]
    return next((name for name in _TOKEN_OUTPUTS if name in names), None)


def _settings(model: SentenceModel, pooling: str | None, pools_itself: bool) -> SentenceSettings:
    settings = sentence_settings(model)
    if pooling is None:
        if not (settings.has_modules or pools_itself):
            raise InputError(
                f"{model.name} does not say how to pool its tokens; as pooling, give mean, cls or lasttoken, "
                "or the folder or hub id of the original model, which also has its prompts"
            )
        return settings
    if settings.has_modules or (pools_itself and pooling in POOLING_MODES):
        raise InputError(f"pooling is {pooling!r}, but {model.name} says itself how to pool")
    if pooling in POOLING_MODES:
        return SentenceSettings(pooling=Pooling((pooling,)), steps=(Normalize(),))
    settings = sentence_settings(replace(model, location=Folder(pooling)))
    if not settings.has_modules:
        raise InputError(f"pooling is {pooling!r}, but that model has no {MODULES} that fits {model.name}")
    return settings


def _text_settings(model: SentenceModel, settings: SentenceSettings) -> TextSettings:
    files = read_tokenizer_files(Path(model.name))
    tokenizer = ConfigFields(f"the tokenizer's config in {model.name}", files.config)
    config = ConfigFields(f"the config of {model.name}", model.config)
    first_position = first_position_of(config)
    positions = config.count("max_position_embeddings", _USUAL_CONTEXT, lowest=first_position + 1)
    context = positions - first_position
    texts = settings.texts(min(context, settings.longest or tokenizer.positive("model_max_length", context)))
    texts.truncation_side = tokenizer.choice("truncation_side", ("left", "right"), "right")
    texts.token_types = "token_type_ids" in tokenizer.get("model_input_names", list, ["token_type_ids"])
    if settings.uses_template:
        source = files.templates.get("default")
        texts.template = text_template(model, source, files.named_tokens, settings.ends_in_scores)
    return texts


def _pooling_graph(shape: tuple[int, ...], settings: SentenceSettings) -> bytes:
    """The end of our own exports' graphs, on an input of that shape."""
    with scratch_folder() as scratch, ModelStore(scratch / "pooling.onnx") as store:
        builder = GraphBuilder(store, "fp32")
        vectors = builder.input(VECTORS, ir.DataType.FLOAT, *PADDED[: len(shape) - 1], shape[-1])
        mask = builder.input("attention_mask", ir.DataType.INT64, *PADDED)
        pooling = PoolingBuilder(builder, mask, settings)
        # Without Identity, a graph with no steps would rename its input to give the output a name.
        pooled = pooling.pool(vectors) if len(shape) == 3 else builder.stock("Identity", "pooled", vectors)
        model = pooling.finish(pooled)
    attach_bodies(model)
    return bytes(ir.to_proto(model).SerializeToString())
