"""Exports a language model as a folder that LLM and onnxruntime-genai both open."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._base.files import scratch_folder
from catlass_ep._base.progress import Meter, note
from catlass_ep._model.folder import FURTHER_TOKENS_GRAPH
from catlass_ep._model.graph_names import SAMPLING
from catlass_ep._model.sampling_defaults import recommended
from catlass_ep.export._arguments import (
    check_calibration_arguments,
    check_repackable,
    portable_quant,
    refuse_for_encoder,
)
from catlass_ep.export._calibration import Folders, Plan, calibrated
from catlass_ep.export._checkpoint.opening import open_checkpoint, repacker_of
from catlass_ep.export._checkpoint.resolving import tokenizer_files
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._encoder import export_encoder, is_for_encoder
from catlass_ep.export._families.description import LatentSettings
from catlass_ep.export._finishing import DecoderGraphs, save_portable, verification_feeds
from catlass_ep.export._further_tokens import further_tokens_of
from catlass_ep.export._graph.builder import GraphBuilder
from catlass_ep.export._graph.lora_sites import add_lora_sites
from catlass_ep.export._guesser.learning import add_guesser
from catlass_ep.export._layers.decoder import DecoderBuilder
from catlass_ep.export._layers.interface import CACHE_TYPES
from catlass_ep.export._output.genai_config import genai_config, write_genai_config
from catlass_ep.export._output.ownership import earlier_files, write_recorded
from catlass_ep.export._output.staging import staged
from catlass_ep.export._output.store import ModelStore
from catlass_ep.export._portable.graph import check_portable
from catlass_ep.export._quantize.calibrated.methods import method_of
from catlass_ep.export._quantize.passes import quantize_projections, quantize_weights
from catlass_ep.export._quantize.schemes import scheme_of
from catlass_ep.export._verify.verifier import Pass, Verifier
from catlass_ep.export._vision.exporting import export_vision, has_vision

# Calibration also moves weights to undo the errors of other matrices.
_CALIBRATED_SLACK = 0.5
# The metadata entry that names the formats that an export kept from a quantized checkpoint.
KEPT_QUANT = "catlass_ep.kept_quant"


def export_llm(
    folder_or_hub_id_or_model: Any,
    out_dir: str | os.PathLike[str],
    quant: str = "rotated",
    *,
    kv_cache: str | None = None,
    paged: bool = False,
    portable: bool = False,
    table: str = "blocks",
    method: str = "quick",
    size: float | None = None,
    calibration: str | os.PathLike[str] | None = None,
    verify_options: Mapping[str, Any] | None = None,
    tokenizer: Any = None,
    task: str | None = None,
    text_only: bool = False,
) -> Path:
    """Exports a language model to ``out_dir``, and returns that folder.

    The model may also be a PEFT adapter, a GGUF file, or an embedding or reranking model for ``Encoder``.
    Its files say which it is. Where they do not, ``task`` does: ``generate``, ``embed`` or ``rerank``.

    ``quant`` is ``rotated``, ``w4a8``, ``w8a8``, ``w8a8-token``, ``w4a16``, ``w8a16``, ``fp8``, ``mxfp8``,
    ``mxfp4`` or ``none``. A quantized checkpoint keeps its own codes and scales. ``kv_cache`` is ``fp16``,
    ``fp32`` or ``int8``; the default is fp16, or fp32 when nothing is quantized. The folder gets a graph
    with pages, which ``LLM`` runs, and unless ``paged`` also one with a plain cache. If it gets both and
    ``kv_cache`` is not given, calibration gives the paged graph an int8 cache if that costs little.
    Unless it is rotated, a tied embedding has 8 bits, with scales for
    ``blocks`` or, as ``table`` may ask, ``rows``.

    ``portable`` writes one graph of stock ops, which onnxruntime runs at full speed without this provider.
    Its default quant is then ``w4a8``, and its default cache fp32.

    The method ``quick`` calibrates on the text file ``calibration``, or on text that the model writes, and
    gives more bits to the more sensitive matrices while the weights fit in ``size`` MB. ``gptq`` does the
    same more slowly and better. ``rtn`` just rounds, in seconds. An export that calibrates also learns a
    guesser, which ``learn_guesser`` explains.

    A model that sees images keeps its vision part, as a second graph, unless ``text_only`` or ``portable``.

    ``tokenizer``, one of transformers, is exported in place of the model's own.

    ``verify_options`` are those of ``set_verify_options``. If the export fails or is interrupted, the folder
    stays as it was.
    """
    if portable:
        quant = portable_quant(quant, kv_cache, paged)
        kv_cache = kv_cache or "fp32"
    scheme = scheme_of(quant, table)
    calibrator = method_of(method)
    check_calibration_arguments(bool(calibrator and scheme), quant, size, calibration)
    verifier = Verifier(verify_options)
    cache_type = check_choice("kv_cache", kv_cache or ("fp16" if scheme else "fp32"), CACHE_TYPES)
    checkpoint = open_checkpoint(folder_or_hub_id_or_model)
    folder = Path(out_dir)
    if is_for_encoder(checkpoint, task):
        given: dict[str, object] = {"portable": portable, "kv_cache": kv_cache, "paged": paged, "size": size}
        given |= {"calibration": calibration, "method gptq": method == "gptq", "table": table == "rows"}
        refuse_for_encoder(checkpoint.name, given)
        export_encoder(checkpoint, folder, scheme, verifier, tokenizer, task)
        return folder
    # The config comes first, so that an unsupported model is refused before its weights are fetched.
    config, unknown_fields = checkpoint.decoder()
    if kv_cache == "int8" and any(isinstance(layer.mixer, LatentSettings) for layer in config.layers):
        raise InputError(f"kv_cache is int8, but the latent cache of {checkpoint.name} needs fp16 or fp32")
    tokenizer = checkpoint.tokenizer() if tokenizer is None else tokenizer
    settings = genai_config(checkpoint, config, tokenizer)
    repacker = repacker_of(checkpoint)
    tensors = Tensors(checkpoint, config, repacker)
    if table == "rows" and tensors.head != tensors.embedding:
        raise InputError(f"table is 'rows', but {checkpoint.name} has no tied embedding")
    if repacker:
        check_repackable(repacker, checkpoint.name, quant, size, calibration)
        # What the checkpoint leaves as floats joins its own matrices, which are not rotated.
        scheme = scheme_of("w4a8" if quant == "rotated" else quant, table)
        scheme = scheme and scheme.widened()
        calibrator = None
    files = {} if tokenizer is None else tokenizer_files(tokenizer)
    sees = has_vision(checkpoint) and not text_only
    if sees and portable:
        note("A portable export has only the text part of a model that sees images.")
        sees = False
    outdated = partial(earlier_files, folder, files, checkpoint.has_copy, sees)
    with (
        staged(folder, "model.onnx", outdated) as work,
        scratch_folder(work.parent) as scratch,
        ModelStore(scratch / "paged.onnx" if portable else work / "model.onnx") as store,
        Meter() as meter,
        ExitStack() as until_done,
    ):
        meter.begin("Reading weights", 0.001)
        builder = GraphBuilder(store, scheme.compute if scheme else "fp32")
        model = DecoderBuilder(builder, tensors, config, cache_type).build()
        if portable:
            check_portable(model.graph, checkpoint.name)
        model.metadata_props[SAMPLING] = json.dumps(recommended(checkpoint.generation_config))
        if repacker:
            model.metadata_props[KEPT_QUANT] = repacker.method
        vision = export_vision(checkpoint, repacker, config, tokenizer, scheme, work) if sees else None
        write_recorded(work, files)
        write_genai_config(settings, work)
        passes = []
        found = None
        quantize = partial(quantize_weights, store=store, meter=meter)
        if scheme and calibrator:
            start_token = settings["model"].get("bos_token_id")
            plan = Plan(
                scheme, calibrator, size, calibration, start_token, may_guess=not portable, sees=bool(vision)
            )
            folders = Folders(work, scratch, work if files else folder)
            found = until_done.enter_context(calibrated(model, config, plan, folders, meter))
            rounding = partial(quantize, scheme=scheme, prepared=found.quantizer.weight)
            passes = [Pass("smooth", found.quantizer.smooth), Pass("quantize", rounding, _CALIBRATED_SLACK)]
        elif scheme:
            passes = [Pass("quantize", partial(quantize, scheme=scheme), weight_slack=0)]
        meter.begin("Writing weights", 0.01 if found else 0.95)
        verifier.run(model, passes, verification_feeds(model, config), scratch)

        if portable:
            meter.begin("Writing stock ops", 1)
            save_portable(model, config, store, work, verifier)
        else:
            meter.begin("Finishing the graphs", 0.22 if found and found.gets_guesser else 1)
            graphs = DecoderGraphs(model, config, store, verifier, only_paged=paged)
            # The remaining passes round activations, which no golden could follow.
            if scheme and scheme.compute != "fp32":
                if not repacker:
                    quantize_projections(model.graph, store)
                graphs.round_attention(found.tokens if found and kv_cache is None else None, work)
            # A size is meant for the model's own weights, and leaves no room for more.
            further = None if size else further_tokens_of(model, tensors, config, cache_type, scheme, store)
            if vision:
                vision.connect(model, store)
            add_lora_sites(model, checkpoint.name)
            graphs.save(work)
            if further:
                store.save(further, FURTHER_TOKENS_GRAPH)
            if found and found.gets_guesser:
                meter.begin("Learning to guess", 1)
                add_guesser(work, found.answers, meter)
    if repacker:
        others = " and ".join(repacker.not_kept)
        note(
            f"The checkpoint is already quantized ({repacker.method}); its matrices keep their values"
            + (f", but those in {others} are rounded to 8 bits." if others and scheme else ".")
        )
    if unknown_fields:
        note(f"Not used from the config: {', '.join(unknown_fields)}")
    return folder
