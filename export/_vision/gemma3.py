"""Gemma 3: SigLIP reads the image as one square, and a token is the mean of neighbouring patches."""

import math

from catlass_ep._model.images.settings import ImageText
from catlass_ep._model.images.sizing import Fixed
from catlass_ep.export._vision.part import VisionConfigs, VisionPart
from catlass_ep.export._vision.siglip import patches_across, siglip
from catlass_ep.export._vision.tower import Tower

_PROJECTION = "mm_input_projection_weight"


def gemma3(tower: Tower, configs: VisionConfigs) -> VisionPart:
    vision = configs.vision
    hidden = vision.count("hidden_size")
    side = vision.count("image_size")
    group = patches_across(vision) // math.isqrt(configs.model.count("mm_tokens_per_image"))
    x = siglip(tower, vision, group)
    configs.processor.require(
        {
            "size": {"height": side, "width": side},
            "do_pan_and_scan": False,
            "image_seq_length": (patches_across(vision) // group) ** 2,
        }
    )
    root = tower.root_of(_PROJECTION)
    norm = f"{root}mm_soft_emb_norm"
    gains = 1 + tower.floats(f"{norm}.weight", hidden)
    x = tower.rms_norm(norm, tower.averaged(f"{root}avg_pool", x), vision.positive("layer_norm_eps"), gains)
    weight = tower.floats(root + _PROJECTION, hidden, configs.decoder.hidden).T
    start = configs.token("boi_token_index")
    return VisionPart(
        embeddings=tower.embed(root + _PROJECTION, x, weight, None),
        sizing=Fixed(width=side, height=side),
        text=ImageText(
            marker=start,
            placeholder=configs.token("image_token_index"),
            opening=f"\n\n{start}",
            closing=f"{configs.token('eoi_token_index')}\n\n",
        ),
        sees_ahead="all",
    )
