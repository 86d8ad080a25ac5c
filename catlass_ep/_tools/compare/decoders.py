"""Recognises a decoder: one with a genai_config.json, or one that optimum has exported."""

import re
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from catlass_ep._base.files import Fields, read_json
from catlass_ep._base.graph_files import load_graph
from catlass_ep._model.folder import ModelFolder
from catlass_ep._tools.workload import decoder_folder, model_file

CACHE_BRANCH = "use_cache_branch"
_PAST = re.compile(r"past_key_values\.(\d+\.(?:key|value))")
_OTHER_INPUTS = {"input_ids", "attention_mask", "position_ids", CACHE_BRANCH}
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions")
_USUAL_CONTEXT = 1024


def find_model(path: Path) -> tuple[Path, ModelFolder | None]:
    """The model file, and its description if it is a decoder."""
    if path.is_dir() and not (path / "genai_config.json").exists():
        path = next(filter(Path.is_file, [path / "model.onnx", path / "onnx" / "model.onnx"]), path)
    return model_file(path), decoder_folder(path) or _optimum_decoder(path)


def _optimum_decoder(model: Path) -> ModelFolder | None:
    # On the hub, the graphs lie one folder below the config and the tokenizer.
    folder = model.parent.parent if model.parent.name == "onnx" else model.parent
    if not model.is_file() or not any(
        (folder / name).is_file() for name in ("config.json", "tokenizer.json")
    ):
        return None
    try:
        graph = load_graph(str(model)).graph
    except DecodeError:
        return None  # opening it gives the better message
    constants = {tensor.name for tensor in graph.initializer}
    inputs = {value.name: _sizes(value) for value in graph.input if value.name not in constants}
    outputs = {value.name: _sizes(value) for value in graph.output}
    caches = [(name, f"present.{found[1]}") for name in inputs if (found := _PAST.fullmatch(name))]
    path = folder / "config.json"
    config = Fields(str(path), read_json(path) if path.is_file() else {})
    # A masked language model has the same inputs and outputs, but predicts no next token.
    is_causal = bool(caches) or re.search("CausalLM|LMHeadModel", str(config.get("architectures", list, [])))
    if (
        not is_causal
        or not {"input_ids"} <= set(inputs) - dict(caches).keys() <= _OTHER_INPUTS
        or len(outputs.get("logits", [])) != 3
        or len(inputs["input_ids"]) != 2
        or any(inputs["input_ids"])
        or not all(
            len(inputs[past]) == 4 and all(inputs[past][1::2]) and new in outputs for past, new in caches
        )
    ):
        return None
    _, kv_heads, _, head_size = inputs[caches[0][0]] if caches else [0] * 4
    return ModelFolder(
        path=folder,
        model=model,
        context=next(filter(None, (config.count(key, 0, lowest=0) for key in _CONTEXT_KEYS)), _USUAL_CONTEXT),
        vocabulary=outputs["logits"][2] or config.count("vocab_size"),
        kv_heads=kv_heads,
        head_size=head_size,
        smallest_cache=0,
        stop_ids=frozenset(),
        ids_name="input_ids",
        mask_name="attention_mask",
        positions_name="position_ids",
        logits_name="logits",
        cache_names=caches,
        updates_in_place=False,
    )


def _sizes(value: onnx.ValueInfoProto) -> list[int]:
    """0 stands for a dynamic size."""
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim]
