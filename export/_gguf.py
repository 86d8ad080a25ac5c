"""Writes a folder whose graph reads a GGUF file's weights where they are."""

import json
from pathlib import Path

from catlass_ep._base.cache import weights_root
from catlass_ep._base.progress import note
from catlass_ep._model.graph_names import SAMPLING
from catlass_ep._model.sampling_defaults import recommended
from catlass_ep.export._checkpoint.gguf.checkpoint import GgufFile
from catlass_ep.export._checkpoint.resolving import tokenizer_files
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._graph.builder import GraphBuilder
from catlass_ep.export._graph.lora_sites import add_lora_sites
from catlass_ep.export._graph.step_io import add_step_io
from catlass_ep.export._layers.decoder import DecoderBuilder
from catlass_ep.export._output.genai_config import genai_config, write_genai_config
from catlass_ep.export._output.linking_store import LinkingStore


def link_gguf(path: Path, entry: Path) -> None:
    """``entry`` is a linked entry of the cache. It gets the paged graph, as model.onnx, and the tokenizer."""
    checkpoint = GgufFile(path, in_place=True)
    config, unknown_settings = checkpoint.decoder()
    tokenizer = checkpoint.tokenizer()
    tensors = Tensors(checkpoint, config, checkpoint)
    graph = entry.resolve() / "model.onnx"
    with LinkingStore(graph, weights_root(graph), checkpoint.mapped) as store:
        if not all(map(store.can_link, checkpoint.mapped)):
            note(f"onnxruntime cannot reach {path} from {entry}, so the weights are copied there.")
        if checkpoint.not_kept:
            kinds = " or ".join(checkpoint.not_kept)
            note(f"No kernel reads {kinds}, so {entry} gets those matrices in 8 bits.")
        model = DecoderBuilder(GraphBuilder(store, "int8"), tensors, config, "fp16").build()
        model.metadata_props[SAMPLING] = json.dumps(recommended(checkpoint.generation_config))
        add_step_io(model, store)
        add_lora_sites(model, checkpoint.name)
        store.save(model)
    write_genai_config(genai_config(checkpoint, config, tokenizer), entry)
    for name, content in tokenizer_files(tokenizer).items():
        (entry / name).write_bytes(content)
    if unknown_settings:
        note(f"Not used from {path}: {', '.join(unknown_settings)}")
