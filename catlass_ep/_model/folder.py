"""Finds a decoder's folder, and reads its genai_config.json or its config.json."""

import contextlib
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import xxhash

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import Fields, inside, read_json_if_present
from catlass_ep._model.graph_names import PER_TOKEN, RECURRENT

MOST_LAYERS = 4096
GENAI_CONFIG = "genai_config.json"
FURTHER_TOKENS_GRAPH = "further_tokens.onnx"
VISION_GRAPH = "vision.onnx"
GUESSER_FILE = "guesser.safetensors"
PRODUCER = "catlass_ep"
PORTABLE_PRODUCER = "catlass_ep portable"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_GGUF = re.compile(rf"(?P<id>{_HUB_ID.pattern}):(?P<type>\w[\w./+-]*)")
# How optimum and the hub's onnx-community name their graphs. Of several, the first is taken.
_GRAPHS = ("model", "decoder_model_merged")
_PRECISIONS = ("_q4", "_q4f16", "_int8", "_quantized", "", "_fp16")
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions")
_USUAL_CONTEXT = 1024


class StateNames(NamedTuple):
    """The names of a state's input and output, with %d for the layer's number."""

    kind: str
    past: str
    present: str


_USUAL_STATES = {
    "key": StateNames(PER_TOKEN, "past_key_values.%d.key", "present.%d.key"),
    "value": StateNames(PER_TOKEN, "past_key_values.%d.value", "present.%d.value"),
    "conv": StateNames(RECURRENT, "past_conv.%d", "present_conv.%d"),
    "recurrent": StateNames(RECURRENT, "past_recurrent.%d", "present_recurrent.%d"),
}


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    model: Path
    context: int
    vocabulary: int
    stop_ids: frozenset[int]
    # For a graph that leaves these sizes of its cache open.
    kv_heads: int = 0
    head_size: int = 0
    config_name: str = GENAI_CONFIG
    embedding: Path | None = None  # a graph of its own that turns token ids into the decoder's inputs
    ids_name: str = "input_ids"
    mask_name: str = "attention_mask"
    positions_name: str = "position_ids"
    logits_name: str = "logits"
    state_names: tuple[StateNames, ...] = tuple(_USUAL_STATES.values())


def is_hub_id(source: str | os.PathLike[str]) -> bool:
    """False for a folder or a GGUF file that exists. Fails for anything that is none of the three."""
    if os.path.isdir(source) or is_gguf_file(source):
        return False
    if os.path.exists(source):
        raise InputError(f"{source} is a file, but a model's folder is needed, or a GGUF file")
    if isinstance(source, str) and HUB_GGUF.fullmatch(source):
        return True
    if os.fspath(source).endswith(".gguf"):
        raise InputError(f"there is no file '{source}'; one on the hub is named as in owner/name:Q4_K_M")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise InputError(f"there is no folder '{source}', and that is no hub id such as owner/name")
    return True


def is_hub_repository(source: str | os.PathLike[str]) -> bool:
    """Whether the source names a whole model on the hub, and neither a local one nor one GGUF file there."""
    return not is_graph_file(source) and is_hub_id(source) and not HUB_GGUF.fullmatch(os.fspath(source))


def names_hub_model(name: str) -> bool:
    """For a name that a file mentions, which may well be a folder on another machine."""
    return bool(_HUB_ID.fullmatch(name)) and not os.path.exists(name)


def is_our_export(model: Path) -> bool:
    return _producer_of(model) in (PRODUCER, PORTABLE_PRODUCER)


def has_our_ops(model: Path) -> bool:
    """False for a portable export, which runs as another tool's graph does."""
    return _producer_of(model) == PRODUCER


def _producer_of(model: Path) -> str:
    """In an ONNX file, the producer's name and its length come right after the version."""
    with contextlib.suppress(OSError, IndexError), model.open("rb") as file:
        start = file.read(64)
        return start[4 : 4 + start[3]].decode("latin-1")
    return ""


def paged_graph_of(model: Path) -> Path:
    """The paged graph beside a model.onnx. The name holds that file's hash, so an edit cuts the link."""
    return model.with_name(f"paged-{xxhash.xxh3_64_hexdigest(model.read_bytes())}.onnx")


def is_graph_file(source: str | os.PathLike[str]) -> bool:
    return os.fspath(source).endswith(".onnx") and os.path.isfile(source)


def is_gguf_file(source: str | os.PathLike[str]) -> bool:
    """Also judges by the content, since some programs keep such files without their ending."""
    if not os.path.isfile(source):
        return False
    with contextlib.suppress(OSError), open(source, "rb") as file:
        return os.fspath(source).endswith(".gguf") or file.read(4) == b"GGUF"
    return False


def folder_of(graph: Path) -> Path:
    """On the hub, the graphs lie one folder below the config and the tokenizer."""
    return (
        graph.parent.parent
        if graph.parent.name == "onnx" and not (graph.parent / "config.json").exists()
        else graph.parent
    )


def preferred_graph(folder: Path) -> Path | None:
    """The graph to run in a folder without a genai_config.json."""
    names = (
        f"{place}{graph}{end}.onnx" for end in _PRECISIONS for graph in _GRAPHS for place in ("", "onnx/")
    )
    return next((folder / name for name in names if (folder / name).is_file()), None)


def open_folder(path: Path) -> ModelFolder:
    """A folder opens its paged graph, if it has one. A ``path`` that names a graph opens that graph."""
    graph = path if path.is_file() else None
    folder = folder_of(graph) if graph else path
    if (folder / GENAI_CONFIG).is_file():
        opened = genai_folder(folder)
        if graph is None and is_our_export(opened.model):
            paged = paged_graph_of(opened.model)
            return replace(opened, model=paged) if paged.is_file() else opened
        if graph in (None, opened.model):
            return opened
    graph = graph or preferred_graph(folder)
    has_config = (folder / "config.json").is_file()
    if graph is None or not has_config:
        hint = f"; export it first: catlass-ep export {path} OUT" if has_config else ""
        if files := sorted(folder.glob("*.gguf")):
            hint = f"; name one of its GGUF files, such as {files[0]}"
        if is_our_export(folder / "model.onnx"):
            hint = "; if it is an embedding or reranking model, open it with Encoder"
        raise InputError(
            f"{path} is no exported model, since it has no genai_config.json that names its graph, nor a "
            f"config.json beside a model.onnx{hint}"
        )
    return optimum_folder(graph)


def genai_folder(path: Path) -> ModelFolder:
    model = Fields.read(path / GENAI_CONFIG).section("model")
    decoder = model.section("decoder")
    embedding = model.section("embedding").get("filename", str, "")
    inputs = decoder.section("inputs")
    outputs = decoder.section("outputs")
    return ModelFolder(
        path=path,
        model=inside(path, decoder.get("filename", str, "model.onnx")),
        context=model.count("context_length"),
        vocabulary=model.count("vocab_size"),
        stop_ids=frozenset(model.token_ids("eos_token_id")),
        kv_heads=decoder.count("num_key_value_heads"),
        head_size=decoder.count("head_size"),
        embedding=inside(path, embedding) if embedding else None,
        ids_name=inputs.get("input_ids", str, "input_ids"),
        mask_name=inputs.get("attention_mask", str, "attention_mask"),
        positions_name=inputs.get("position_ids", str, "position_ids"),
        logits_name=outputs.get("logits", str, "logits"),
        state_names=tuple(
            StateNames(
                kind,
                inputs.get(f"past_{name}_names", str, past),
                outputs.get(f"present_{name}_names", str, present),
            )
            for name, (kind, past, present) in _USUAL_STATES.items()
        ),
    )


def optimum_folder(graph: Path, vocabulary: int = 0) -> ModelFolder:
    """With a ``vocabulary``, the folder may lack its config."""
    folder = folder_of(graph)
    paths = folder / "config.json", folder / "generation_config.json"
    whole, generation = map(read_json_if_present, paths)
    config = Fields(str(paths[0]), whole | Fields(str(paths[0]), whole).get("text_config", dict, {}))
    precision = re.sub(f"^({'|'.join(_GRAPHS)})", "", graph.stem)
    embeddings = (graph.with_name(f"embed_tokens{end}.onnx") for end in (precision, *_PRECISIONS))
    heads = config.count("num_attention_heads", 1)
    return ModelFolder(
        path=folder,
        model=graph,
        context=next(filter(None, (config.count(key, 0, lowest=0) for key in _CONTEXT_KEYS)), _USUAL_CONTEXT),
        vocabulary=vocabulary or config.count("vocab_size"),
        stop_ids=frozenset(
            Fields(str(paths[1]), generation).token_ids("eos_token_id") or config.token_ids("eos_token_id")
        ),
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=config.count("head_dim", config.count("hidden_size", heads) // heads, lowest=0),
        config_name=paths[0].name,
        embedding=next(filter(Path.is_file, embeddings), None),
    )


def model_file(path: Path) -> Path:
    """The file itself, or the graph that runs for a folder."""
    if not path.is_dir():
        return path
    return (None if (path / GENAI_CONFIG).exists() else preferred_graph(path)) or open_folder(path).model
