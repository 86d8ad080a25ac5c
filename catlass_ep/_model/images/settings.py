"""What an export records about its model's images: how their pixels are prepared, and what text they get.

The vision graph reads square *patches* of pixels, and gives one token for each square group of patches.
"""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._model.images.parts import SLOT
from catlass_ep._model.images.sizing import Plan, Side, Size, Sizing

if TYPE_CHECKING:
    from PIL.Image import Image

_Colours = tuple[float, float, float]
_Token = Annotated[str, Field(min_length=1)]


class ImageText(BaseModel):
    """The text that takes the place of the ``marker``, which a chat template writes for an image.

    It is the tiles, if there are any, and then the whole image: its opening, its placeholders, its closing.
    """

    marker: _Token
    # What the template writes on either side of the marker.
    before_marker: str = ""
    after_marker: str = ""
    placeholder: _Token  # stands where the vision graph gives a token
    opening: str = ""
    between_rows: str = ""
    closing: str = ""
    tile_opening: str = ""  # {row} and {column} count from 1
    after_row_of_tiles: str = ""
    after_tiles: str = ""

    def of(self, plan: Plan, columns: int, rows: int) -> str:
        """Each tile and the whole image have this many columns and rows of tokens."""
        tokens = self.between_rows.join([self.placeholder * columns] * rows)
        text = ""
        for row in range(1, plan.rows + 1):
            for column in range(1, plan.columns + 1):
                text += self.tile_opening.replace("{row}", str(row)).replace("{column}", str(column)) + tokens
            text += self.after_row_of_tiles
        return text + (self.after_tiles if text else "") + self.opening + tokens + self.closing

    def filled_in(self, prompt: str, texts: Sequence[str]) -> tuple[str, list[int]]:
        """Gives each image of a rendered prompt its text. Also returns their indices, in the prompt's order.

        The template has written a marker for an image, or its slot if it took the message as plain text.
        """
        in_slots = set(map(int, SLOT.findall(prompt)))
        marked = [index for index in range(len(texts)) if index not in in_slots]
        if (markers := prompt.count(self.marker)) != len(marked):
            raise InputError(
                f"the chat template wrote {self.marker} {markers} time(s), but must do so once for each of "
                f"{len(marked)} image(s)"
            )
        order = []

        def text_for(found: re.Match[str]) -> str:
            order.append(int(found[1]) if found[1] else marked.pop(0))
            return self.before_marker + texts[order[-1]] + self.after_marker if found[1] else texts[order[-1]]

        return re.sub(f"{SLOT.pattern}|{re.escape(self.marker)}", text_for, prompt), order


class ImagePixels(BaseModel):
    sizing: Sizing
    resample: Annotated[int, Field(ge=0, le=5)]  # Pillow's number for the filter
    # A colour's byte becomes (byte * scale - mean) / deviation.
    scale: float
    mean: _Colours
    deviation: _Colours
    patch: Side  # in pixels
    group: Side  # in patches

    def plan(self, size: Size) -> Plan:
        return self.sizing.plan(size, self.patch * self.group)

    def tokens_across(self, size: Size) -> Size:
        """The columns and rows of tokens for a tile or a resized image. Any rest of pixels is not seen."""
        return size[0] // (self.patch * self.group), size[1] // (self.patch * self.group)

    def views(self, image: "Image") -> Iterator["Image"]:
        """The tiles, and last the whole image."""
        plan = self.plan(image.size)
        for size in plan.sizes[:-1]:
            image = image.resize(size, self.resample)
        width, height = plan.sizes[-1]
        for top in range(0, plan.rows * height, height):
            for left in range(0, plan.columns * width, width):
                yield image.crop((left, top, left + width, top + height))
        yield image.resize((width, height), self.resample)

    def patches_of(self, view: "Image") -> tuple[Array, Array]:
        """The patches, as [tokens, group * group, patch * patch * 3], and the row and column of each."""
        columns, rows = self.tokens_across(view.size)
        group = self.group
        patch = self.patch
        pixels = np.asarray(view)[: rows * group * patch, : columns * group * patch]
        by_patch = pixels.reshape(rows, group, patch, columns, group, 3 * patch).transpose(0, 3, 1, 4, 2, 5)
        patches = by_patch.astype(np.float32, order="C").reshape(rows * columns, group * group, -1)
        patches *= np.tile(np.divide(self.scale, self.deviation), patch * patch).astype(np.float32)
        patches -= np.tile(np.divide(self.mean, self.deviation), patch * patch).astype(np.float32)
        grid = np.indices((rows * group, columns * group), np.int64).reshape(2, rows, group, columns, group)
        return patches, grid.transpose(1, 3, 2, 4, 0).reshape(rows * columns, group * group, 2)


class ImageSettings(BaseModel):
    pixels: ImagePixels
    text: ImageText
    placeholder_id: NonNegativeInt
    stand_in_id: NonNegativeInt  # what the decoder gets as the id of an image's token
    graph_hash: str  # of the vision graph that goes with this decoder
