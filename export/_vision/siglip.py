"""SigLIP, the tower of SmolVLM and of Gemma 3. It reads squares of one size."""

import numpy as np
import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep.export._families.description import Names
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._graph.builder import TOKEN_AXIS
from catlass_ep.export._vision.tower import Tower, layer_stack

_NAMES = Names(
    layers="encoder.layers",
    attention_out="out_proj",
    mlp_in=("fc1",),
    mlp_out="fc2",
    norms_before=("layer_norm1", "layer_norm2"),
)


def patches_across(vision: ConfigFields) -> int:
    return vision.count("image_size") // vision.count("patch_size")


def siglip(tower: Tower, vision: ConfigFields, group: int) -> ir.Value:
    """A row for each patch."""
    config = layer_stack(vision, _NAMES, vision.positive("layer_norm_eps"), is_like_llama=False)
    hidden = config.hidden
    patch = vision.count("patch_size")
    side = patches_across(vision)
    if not group or side % group:
        raise InputError(f"{vision.where} has {side} patches across, which do not make groups of {group}")
    root = tower.root_of("embeddings.patch_embedding.weight")
    pixels = tower.patches(patch, group)
    name = f"{root}embeddings.position_embedding"
    numbers = tower.by_place(f"{name}.numbers", side * np.arange(side), np.arange(side))
    table = tower.floats(f"{name}.weight", side * side, hidden)
    positions = tower.stock("Gather", name, table, numbers, dims=[TOKEN_AXIS, hidden])
    name = f"{root}embeddings.patch_embedding"
    weight = tower.floats(f"{name}.weight", hidden, 3, patch, patch).transpose(0, 2, 3, 1)
    x = tower.embed(name, pixels, weight, tower.floats(f"{name}.bias", hidden), positions)
    return tower.layer_norm(f"{root}post_layernorm", tower.layers(root, config, x), config.epsilon)
