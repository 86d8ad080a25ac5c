"""Exports a model's vision part as a graph of its own, and lets the decoder take its tokens."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import pydantic

from catlass_ep._base.data_hash import file_hash
from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep._model.folder import VISION_GRAPH
from catlass_ep._model.graph_names import GIVEN_EMBEDDINGS, IMAGE_SETTINGS
from catlass_ep._model.images.settings import ImagePixels, ImageSettings
from catlass_ep._provider.session import PARTNER_KEY
from catlass_ep.custom_ops import encoder_attention
from catlass_ep.custom_ops._definition import IR_VERSION
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.matrices import Repacker
from catlass_ep.export._checkpoint.resolving import resolve_image_processor
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._families.catalog import VISION
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._graph.builder import GraphBuilder
from catlass_ep.export._graph.step_io import add_image_inputs
from catlass_ep.export._output.store import ModelStore
from catlass_ep.export._quantize.passes import quantize_weights
from catlass_ep.export._quantize.schemes import Scheme
from catlass_ep.export._vision.gemma3 import gemma3
from catlass_ep.export._vision.gemma4 import gemma4, gemma4_unified
from catlass_ep.export._vision.ministral3 import ministral3
from catlass_ep.export._vision.part import VisionConfigs, VisionPart
from catlass_ep.export._vision.qwen3_5 import qwen3_5
from catlass_ep.export._vision.smolvlm import smolvlm
from catlass_ep.export._vision.tower import Tower


class _Family(NamedTuple):
    image_processor: str  # its class in transformers
    build: Callable[[Tower, VisionConfigs], VisionPart]


FAMILIES = {
    "idefics3": _Family("Idefics3ImageProcessorPil", smolvlm),
    "smolvlm": _Family("SmolVLMImageProcessorPil", smolvlm),
    "qwen3_5": _Family("Qwen2VLImageProcessorPil", qwen3_5),
    "qwen3_5_moe": _Family("Qwen2VLImageProcessorPil", qwen3_5),
    "gemma3": _Family("Gemma3ImageProcessorPil", gemma3),
    "gemma4": _Family("Gemma4ImageProcessorPil", gemma4),
    # Its own class needs torchvision, and has the same settings.
    "gemma4_unified": _Family("Gemma4ImageProcessorPil", gemma4_unified),
    "mistral3": _Family("PixtralImageProcessorPil", ministral3),
}
# SigLIP's pooling head takes no part. Any other tensor that the graph lacks would make it another model.
_UNUSED = re.compile(r"\.head\.|\.(position_ids|inv_freq)$")


@dataclass(frozen=True)
class ExportedVision:
    part: VisionPart
    settings: ImageSettings

    def connect(self, decoder: ir.Model, store: ModelStore) -> None:
        """Takes the paged graph, after ``add_step_io``."""
        add_image_inputs(decoder, store, self.part.sees_ahead, self.part.pair_axes)
        decoder.metadata_props[IMAGE_SETTINGS] = self.settings.model_dump_json()
        decoder.metadata_props[PARTNER_KEY] = VISION_GRAPH


def has_vision(checkpoint: Checkpoint) -> bool:
    return checkpoint.config.get("model_type") in FAMILIES and bool(checkpoint.config.get("vision_config"))


def export_vision(
    checkpoint: Checkpoint,
    repacker: Repacker | None,
    decoder: DecoderConfig,
    tokenizer: object,
    scheme: Scheme | None,
    folder: Path,
) -> ExportedVision | None:
    """A vision part that cannot be exported is no reason to refuse the text part, so it only gets a note."""
    graph = folder / VISION_GRAPH
    try:
        configs = _configs_of(checkpoint, decoder, tokenizer)
        with ModelStore(graph) as store:
            builder = GraphBuilder(store, scheme.compute if scheme else "fp32")
            tower = Tower(builder, checkpoint, Tensors(checkpoint, decoder, repacker), repacker)
            part = FAMILIES[checkpoint.config["model_type"]].build(tower, configs)
            unread = (name for name in checkpoint.unread() if re.match(VISION, name))
            checkpoint.refuse_unused([name for name in unread if not _UNUSED.search(name)])
            store.save(_finished(builder, part, decoder, scheme, store))
        return ExportedVision(part, _settings_of(part, tower, configs, graph))
    except (InputError, pydantic.ValidationError) as error:
        for path in folder.glob(f"{VISION_GRAPH}*"):
            path.unlink()
        note(f"The vision part is left out, so this export will refuse images: {error}")
        return None


def _configs_of(checkpoint: Checkpoint, decoder: DecoderConfig, tokenizer: object) -> VisionConfigs:
    name = checkpoint.name
    location = checkpoint.location()
    if location is None or tokenizer is None:
        raise InputError(f"{name} needs a tokenizer and a processor's config; save all three in one folder")
    settings = resolve_image_processor(location, FAMILIES[checkpoint.config["model_type"]].image_processor)
    processor = ConfigFields(f"the processor of {name}", settings)
    processor.require({"do_resize": True, "do_center_crop": False})
    model = ConfigFields(f"the config of {name}", checkpoint.config)
    vision = ConfigFields(f"the vision_config of {name}", model.get("vision_config", dict))
    return VisionConfigs(model, vision, processor, decoder, tokenizer)


def _finished(
    builder: GraphBuilder, part: VisionPart, decoder: DecoderConfig, scheme: Scheme | None, store: ModelStore
) -> ir.Model:
    """A tower reads its weights once for a thousand patches, so fewer than 8 bits would save no time."""
    embeddings = part.embeddings
    if decoder.embedding_scale != 1:
        # The decoder scales whatever takes the place of a row of its table.
        embeddings = builder.stock("Mul", "unscaled_embeddings", embeddings, 1 / decoder.embedding_scale)
    embeddings.name = GIVEN_EMBEDDINGS
    builder.graph.outputs.append(embeddings)
    model = ir.Model(builder.graph, ir_version=IR_VERSION)
    if scheme:
        quantize_weights(model, store, scheme.widened())
    for node in model.graph if scheme and scheme.compute != "fp32" else ():
        if node.op_type == encoder_attention.name:
            node.attributes["compute"] = ir.AttrString("compute", "int8")
    return model


def _settings_of(part: VisionPart, tower: Tower, configs: VisionConfigs, graph: Path) -> ImageSettings:
    processor = configs.processor
    normalizes = processor.flag("do_normalize")

    def for_each_colour(key: str, otherwise: float) -> Any:
        value = processor.get(key, object) if normalizes else otherwise
        return tuple(value) if isinstance(value, list | tuple) else (value,) * 3

    pixels = ImagePixels(
        sizing=part.sizing,
        resample=processor.count("resample", lowest=0),
        scale=processor.positive("rescale_factor") if processor.flag("do_rescale") else 1,
        mean=for_each_colour("image_mean", 0),
        deviation=for_each_colour("image_std", 1),
        patch=tower.patch,
        group=tower.group,
    )
    placeholder = configs.tokenizer.backend_tokenizer.token_to_id(part.text.placeholder)
    # Gemma 3's placeholder may lie past the end of its table.
    usual_stand_in = placeholder if placeholder < configs.decoder.vocabulary else 0
    return ImageSettings(
        pixels=pixels,
        text=part.text,
        placeholder_id=placeholder,
        stand_in_id=usual_stand_in if part.stand_in_id is None else part.stand_in_id,
        graph_hash=file_hash(graph),
    )
