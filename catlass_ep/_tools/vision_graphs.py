"""Finds the vision graph that goes with a decoder, and makes inputs for it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import Json

from catlass_ep._base.arrays import Array
from catlass_ep._base.graph_files import load_graph
from catlass_ep._base.validation import checked
from catlass_ep._model.folder import VISION_GRAPH
from catlass_ep._model.graph_names import IMAGE_SETTINGS, PATCHES, PLACES
from catlass_ep._model.images.settings import ImagePixels, ImageSettings

_PICTURE_SIDE = 256
# Enough for attention to take its integer kernels, and few enough for the float64 referee.
_MOST_PATCHES = 256


class VisionGraph(NamedTuple):
    path: Path
    pixels: ImagePixels

    def generated_feeds(self) -> dict[str, Array]:
        """The first patches of an image of seeded noise."""
        from PIL import Image

        noise = np.random.default_rng(0).integers(256, size=(_PICTURE_SIDE, _PICTURE_SIDE, 3), dtype=np.uint8)
        arrays = self.pixels.patches_of(next(self.pixels.views(Image.fromarray(noise))))
        tokens = max(_MOST_PATCHES // self.pixels.group**2, 1)
        return {name: array[:tokens] for name, array in zip((PATCHES, PLACES), arrays, strict=True)}


def vision_graph_of(decoder: Path) -> VisionGraph | None:
    path = decoder.with_name(VISION_GRAPH)
    if decoder == path or not path.is_file():
        return None
    metadata = {entry.key: entry.value for entry in load_graph(str(decoder)).metadata_props}
    if IMAGE_SETTINGS not in metadata:
        return None
    settings = checked(Json[ImageSettings], metadata[IMAGE_SETTINGS], IMAGE_SETTINGS, str(decoder))
    return VisionGraph(path, settings.pixels)
