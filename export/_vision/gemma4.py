"""Gemma 4 scales an image to a number of tokens. Its *unified* form has no tower."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep._model.images.settings import ImageText
from catlass_ep._model.images.sizing import ByTokens
from catlass_ep.export._families.dense import GEMMA_NAMES
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._vision.gemma4_layers import Gemma4Parts
from catlass_ep.export._vision.part import VisionConfigs, VisionPart
from catlass_ep.export._vision.tower import COLUMN, ROW, Tower, axis_frequencies, layer_stack

_NAMES = replace(GEMMA_NAMES, layers="encoder.layers")
_UNIFIED_EPSILON = 1e-5


def gemma4(tower: Tower, configs: VisionConfigs) -> VisionPart:
    vision = configs.vision
    epsilon = vision.positive("rms_norm_eps")
    config = layer_stack(vision, _NAMES, epsilon, is_like_llama=True, activation="hidden_activation")
    config = config.with_attention(scale=1.0, head_norms=True, value_norm=True)
    hidden = config.hidden
    patch = vision.count("patch_size")
    group = vision.count("pooling_kernel_size")

    root = tower.root_of("patch_embedder.input_proj.weight")
    pixels = tower.patches(patch, group)
    name = f"{root}patch_embedder.position_embedding_table"
    tables = tower.floats(name, 2, vision.count("position_embedding_size"), hidden)
    by_column, by_row = tables[:, : group * configs.processor.count("max_soft_tokens")]
    positions = tower.by_place(name, by_row, by_column)
    name = f"{root}patch_embedder.input_proj"
    weight = tower.floats(f"{name}.weight", hidden, 3 * patch * patch)
    # The model multiplies by 2 * pixels - 1.
    x = tower.embed(name, pixels, 2 * weight, -weight.sum(axis=1), positions)
    frequencies = axis_frequencies(vision, config.attentions[0].head_size // 2)
    x = tower.layers(root, config, x, {COLUMN: frequencies, ROW: frequencies}, Gemma4Parts)

    x = tower.stock("Mul", f"{root}pooler.scaled", tower.averaged(f"{root}pooler", x), math.sqrt(hidden))
    if vision.flag("standardize"):
        x = tower.stock("Sub", f"{root}centred", x, tower.floats(f"{root}std_bias", hidden))
        x = tower.stock("Mul", f"{root}standardized", x, tower.floats(f"{root}std_scale", hidden))
    return _projected(tower, configs, x, "windowed")


def gemma4_unified(tower: Tower, configs: VisionConfigs) -> VisionPart:
    vision = configs.vision
    width = vision.count("mm_embed_dim")
    tokens = configs.processor.count("max_soft_tokens")
    if any(0 < attention.window < tokens for attention in configs.decoder.attentions):
        raise InputError(f"an image may take {tokens} tokens, which is more than the sliding window holds")
    root = tower.root_of("patch_dense.weight")
    x = tower.patches(vision.count("patch_size") * vision.count("pooling_kernel_size"), 1)
    x = tower.layer_norm(f"{root}patch_ln1", x, _UNIFIED_EPSILON)
    name = f"{root}patch_dense"
    weight = tower.floats(f"{name}.weight", width, dims_of(x)[-1])
    x = tower.embed(name, x, weight, tower.floats(f"{name}.bias", width))
    x = tower.layer_norm(f"{root}patch_ln2", x, _UNIFIED_EPSILON)
    name = f"{root}pos_embedding"
    by_column, by_row = tower.floats(name, vision.count("mm_posemb_size"), 2, width)[:tokens].swapaxes(0, 1)
    x = tower.stock("Add", f"{name}.added", x, tower.by_place(name, by_row, by_column))
    return _projected(tower, configs, tower.layer_norm(f"{root}pos_norm", x, _UNIFIED_EPSILON), "all")


def _projected(
    tower: Tower, configs: VisionConfigs, x: ir.Value, sees_ahead: Literal["windowed", "all"]
) -> VisionPart:
    vision = configs.vision
    configs.processor.require({key: vision.count(key) for key in ("patch_size", "pooling_kernel_size")})
    root = tower.root_of("embedding_projection.weight")
    no_gains = np.ones(dims_of(x)[-1], np.float32)
    x = tower.rms_norm(f"{root}embedding_pre_projection_norm", x, vision.positive("rms_norm_eps"), no_gains)
    text_config = configs.model.section("text_config")
    token = configs.token("image_token_id")
    return VisionPart(
        embeddings=tower.linear(f"{root}embedding_projection", x, configs.decoder.hidden),
        sizing=ByTokens(tokens=configs.processor.count("max_soft_tokens")),
        text=ImageText(
            marker=token,
            placeholder=token,
            opening=configs.token("boi_token_id"),
            closing=configs.token("eoi_token_id"),
        ),
        sees_ahead=sees_ahead
        if text_config.get("use_bidirectional_attention", object, "") == "vision"
        else "none",
        stand_in_id=text_config.count("pad_token_id", lowest=0),
    )
