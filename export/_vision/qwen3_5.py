"""Qwen3.5 reads an image at its own size. Both the tower and the decoder turn by rows and columns."""

import math

import numpy as np
import onnx_ir as ir

from catlass_ep._base.arrays import Array
from catlass_ep._model.images.settings import ImageText
from catlass_ep._model.images.sizing import ByArea
from catlass_ep.export._families.description import Names
from catlass_ep.export._graph.builder import TOKEN_AXIS
from catlass_ep.export._vision.part import VisionConfigs, VisionPart
from catlass_ep.export._vision.tower import COLUMN, ROW, Tower, axis_frequencies, layer_stack

_NAMES = Names(
    layers="blocks",
    attention="attn",
    qkv=("qkv",),
    attention_out="proj",
    mlp_in=("linear_fc1",),
    mlp_out="linear_fc2",
    norms_before=("norm1", "norm2"),
)
_EPSILON = 1e-6
_USUAL_SECTIONS = [11, 11, 10]


def qwen3_5(tower: Tower, configs: VisionConfigs) -> VisionPart:
    vision = configs.vision
    vision.assume(num_attention_heads=vision.count("num_heads"), num_hidden_layers=vision.count("depth"))
    config = layer_stack(vision, _NAMES, _EPSILON, is_like_llama=False)
    hidden = config.hidden
    patch = vision.count("patch_size")
    group = vision.count("spatial_merge_size")
    configs.processor.require({"patch_size": patch, "merge_size": group})

    root = tower.root_of("patch_embed.proj.weight")
    pixels = tower.patches(patch, group)
    side = math.isqrt(vision.count("num_position_embeddings"))
    table = tower.floats(f"{root}pos_embed.weight", side * side, hidden).reshape(side, side, hidden)
    name = f"{root}patch_embed.proj"
    # The weight is for several frames of a video, and an image is the same in each.
    by_frame = tower.floats(f"{name}.weight", hidden, 3, vision.count("temporal_patch_size"), patch, patch)
    weight = by_frame.sum(axis=2).transpose(0, 2, 3, 1)
    positions = _stretched(tower, f"{root}pos_embed", table)
    x = tower.embed(name, pixels, weight, tower.floats(f"{name}.bias", hidden), positions)
    frequencies = axis_frequencies(vision, config.attentions[0].head_size // 2)
    x = tower.layers(root, config, x, {ROW: frequencies, COLUMN: frequencies})

    width = group**2 * hidden
    x = tower.joined(f"{root}merger", tower.layer_norm(f"{root}merger.norm", x, _EPSILON), width)
    x = tower.linear(f"{root}merger.linear_fc1", x, width, True, activation="gelu_erf")
    size = configs.processor.section("size")
    token = configs.token("image_token_id")
    return VisionPart(
        embeddings=tower.linear(f"{root}merger.linear_fc2", x, configs.decoder.hidden, True),
        sizing=ByArea(fewest=size.count("shortest_edge"), most=size.count("longest_edge")),
        text=ImageText(
            marker=token,
            placeholder=token,
            before_marker=configs.token("vision_start_token_id"),
            after_marker=configs.token("vision_end_token_id"),
        ),
        pair_axes=_decoders_pair_axes(configs),
    )


def _stretched(tower: Tower, name: str, table: Array) -> ir.Value:
    """Stretches a table [rows, columns, width] over the image, and gives each patch its vector."""
    stock = tower.stock
    width = table.shape[-1]
    places = stock("Cast", f"{name}.places", tower.places, dtype=ir.DataType.FLOAT, to=int(ir.DataType.FLOAT))
    last = stock("ReduceMax", f"{name}.last", places, [0], dims=[1, 2])
    shares = stock("Div", f"{name}.shares", places, stock("Max", f"{name}.extent", last, 1.0))
    from_centre = stock("Sub", f"{name}.from_centre", stock("Mul", f"{name}.doubled", shares, 2.0), 1.0)
    grid = stock("Reshape", f"{name}.grid", from_centre, [1, 1, -1, 2], dims=[1, 1, TOKEN_AXIS, 2])
    # GridSample takes a place's first number for the last axis.
    planes = np.ascontiguousarray(table.T[None])
    sampled = stock("GridSample", name, planes, grid, dims=[1, width, 1, TOKEN_AXIS], align_corners=1)
    flat = stock("Reshape", f"{name}.flat", sampled, [width, -1], dims=[width, TOKEN_AXIS])
    return stock("Transpose", f"{name}.by_patch", flat, dims=[TOKEN_AXIS, width])


def _decoders_pair_axes(configs: VisionConfigs) -> Array:
    """The pairs take turns between a frame's number, the row and the column, until each has its share."""
    rotary = configs.decoder.attentions[0].rotary
    assert rotary is not None
    rope = configs.model.section("text_config").section("rope_parameters")
    sections = rope.get("mrope_section", list, _USUAL_SECTIONS)
    axes = np.zeros(len(rotary.frequencies), np.int64)
    for axis in (ROW, COLUMN):
        axes[axis : 3 * sections[axis] : 3] = axis
    return axes
