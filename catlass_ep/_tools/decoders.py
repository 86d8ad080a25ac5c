"""Recognises a decoder: one with a genai_config.json, or one that optimum has exported."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from catlass_ep._base.files import Fields, read_json_if_present
from catlass_ep._base.graph_files import load_graph
from catlass_ep._base.progress import note
from catlass_ep._model.folder import (
    GENAI_CONFIG,
    ModelFolder,
    folder_of,
    genai_folder,
    model_file,
    open_folder,
    optimum_folder,
)
from catlass_ep._model.graph_names import CACHE_BRANCH, LOGITS_TO_KEEP
from catlass_ep._opening import gguf_entry

_TOKENS = ("input_ids", "inputs_embeds")
_OTHER_INPUTS = {*_TOKENS, "per_layer_inputs", "attention_mask", "position_ids", CACHE_BRANCH, LOGITS_TO_KEEP}


def find_model(path: Path, has_own_inputs: bool = False) -> tuple[Path, ModelFolder | None]:
    """The model file, and its description if it is a decoder. For a folder, it is the graph that LLM runs.

    ``has_own_inputs`` says that the user gives the inputs or their sizes, which are those of model.onnx.
    """
    path = gguf_entry(path) or path
    model = model_file(path)
    folder = path if path.is_dir() else path.parent
    if not (folder / GENAI_CONFIG).exists():
        return model, _optimum_decoder(model)
    described = genai_folder(folder)
    if model == described.model:
        return model, described
    if not path.is_dir():
        return model, _optimum_decoder(model)
    if has_own_inputs:
        note(f"The given inputs or sizes go to {described.model}, and not to the paged graph that LLM runs.")
        return described.model, described
    return model, open_folder(path)


def _optimum_decoder(model: Path) -> ModelFolder | None:
    path = folder_of(model) / "config.json"
    if not model.is_file() or not (path.is_file() or path.with_name("tokenizer.json").is_file()):
        return None
    try:
        graph = load_graph(str(model)).graph
    except DecodeError:
        return None  # opening it gives the better message
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: _sizes(value) for value in graph.input if value.name not in constants}
    logits = next((_sizes(value) for value in graph.output if value.name == "logits"), [])
    caches = {name for name in inputs if name.startswith("past_") and "coder" not in name}
    architectures = str(Fields(str(path), read_json_if_present(path)).get("architectures", list, []))
    # A masked language model has the same inputs and outputs, but predicts no next token.
    is_causal = caches or "CausalLM" in architectures or "LMHeadModel" in architectures
    tokens = next((inputs[name][:2] for name in _TOKENS if name in inputs), [])
    if not is_causal or tokens != [0, 0] or len(logits) != 3 or not set(inputs) - caches <= _OTHER_INPUTS:
        return None
    folder = optimum_folder(model, logits[2])
    return folder if folder.embedding or "inputs_embeds" not in inputs else None


def _sizes(value: onnx.ValueInfoProto) -> list[int]:
    """0 stands for a dynamic size."""
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]
