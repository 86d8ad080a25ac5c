"""Opens an encoder on whatever a user names: our export, another tool's ONNX files, or a hub id of either."""

import os
from pathlib import Path

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import Fields, read_json_if_present
from catlass_ep._engine.encoder_runner import EncoderGraph, EncoderRunner, reading_of_export
from catlass_ep._export_cache import DEFAULT_RECIPE, Recipe, is_cached
from catlass_ep._model.encoder_folder import encoder_files
from catlass_ep._model.folder import GENAI_CONFIG, is_hub_repository, is_our_export
from catlass_ep._opening import exported, with_threads
from catlass_ep._provider.options import Options

Source = str | os.PathLike[str]


def open_encoder(
    source: Source,
    options: Options | None = None,
    threads: int | None = None,
    *,
    pooling: Source | None = None,
    file: str | None = None,
) -> EncoderRunner:
    """The arguments are those of ``Encoder``. The options are checked before anything is downloaded."""
    checked = with_threads(options, threads)
    if not isinstance(file, str | None):
        raise InputError(f"file is a {type(file).__name__}, but must be a name such as 'onnx/model.onnx'")
    if is_hub_repository(source):
        source = fetched(source, must_encode=True, wants_graph=bool(pooling or file), file=file)
        file = None
    folder, model = encoder_files(exported(source), file)
    if (folder / GENAI_CONFIG).is_file():
        raise InputError(f"{source} is no embedding or reranking model; open a language model with LLM")
    if is_our_export(model):
        if pooling is not None:
            raise InputError(f"pooling is {pooling!r}, but the graph in {folder} has its own")
        graph = EncoderGraph(model, checked)
        return EncoderRunner(folder, graph, reading_of_export(graph))
    # Our own exports run without loading the exporter.
    from catlass_ep.export._onnx_encoders import local_pooling, reading_of

    pooling = None if pooling is None else local_pooling(pooling)
    config = Fields(f"the config of {folder}", read_json_if_present(folder / "config.json"))
    # Some graphs find the padding by its id, and not by the mask.
    graph = EncoderGraph(model, checked, padding_id=max(config.token_ids("pad_token_id"), default=0))
    return EncoderRunner(folder, graph, reading_of(folder, graph.output_shapes(), pooling))


def fetched(
    source: Source,
    must_encode: bool = False,
    wants_graph: bool = False,
    file: str | None = None,
    recipe: Recipe = DEFAULT_RECIPE,
) -> Path:
    """Like ``exported``, but an encoder on the hub that we cannot export gives its own ONNX graph.

    With ``wants_graph``, any model on the hub does. That graph is ``file``, or else one of a usual name.
    ``recipe`` is for language models alone.
    """
    if not is_hub_repository(source) or (is_cached(os.fspath(source), recipe) and not wants_graph):
        return exported(source, recipe)
    from catlass_ep.export import _onnx_encoders as onnx_encoders
    from catlass_ep.export._checkpoint.locations import HubModel

    model = HubModel(os.fspath(source))
    if wants_graph:
        graph = onnx_encoders.download_graph(model, file)
        if graph is None:
            raise InputError(f"{source} has no {file or 'ONNX graph, and only such a graph takes pooling'}")
        return graph
    if onnx_encoders.is_language_model(model):
        if must_encode:
            raise InputError(
                f"by its files, {source} is a language model, so open it with LLM; if it is an encoder, "
                "export it with --task embed or --task rerank, or for an ONNX graph give pooling"
            )
        return exported(source, recipe)
    graph = None if onnx_encoders.can_be_exported(model) else onnx_encoders.download_graph(model, None)
    return graph or exported(source)
