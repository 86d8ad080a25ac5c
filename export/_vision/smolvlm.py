"""SmolVLM and Idefics 3: SigLIP reads an image in tiles, and neighbouring patches join into a token."""

from catlass_ep._model.images.settings import ImageText
from catlass_ep._model.images.sizing import Tiled
from catlass_ep.export._vision.part import VisionConfigs, VisionPart
from catlass_ep.export._vision.siglip import patches_across, siglip
from catlass_ep.export._vision.tower import Tower

_EDGE = "<fake_token_around_image>"
_PROJECTION = "connector.modality_projection.proj"


def smolvlm(tower: Tower, configs: VisionConfigs) -> VisionPart:
    vision = configs.vision
    processor = configs.processor
    group = configs.model.count("scale_factor")
    tile = vision.count("image_size")
    processor.require(
        {"max_image_size": {"longest_edge": tile}, "image_seq_len": (patches_across(vision) // group) ** 2}
    )
    x = siglip(tower, vision, group)
    name = tower.root_of(f"{_PROJECTION}.weight") + _PROJECTION
    x = tower.joined(name, x, group**2 * vision.count("hidden_size"))
    token = configs.token("image_token_id")
    return VisionPart(
        embeddings=tower.linear(name, x, configs.decoder.hidden),
        sizing=Tiled(
            longest=processor.section("size").count("longest_edge"),
            tile=tile,
            splits=processor.flag("do_image_splitting"),
        ),
        text=ImageText(
            marker=token,
            placeholder=token,
            tile_opening=_EDGE + "<row_{row}_col_{column}>",
            after_row_of_tiles="\n",
            after_tiles="\n",
            opening=f"{_EDGE}<global-img>",
            closing=_EDGE,
        ),
    )
