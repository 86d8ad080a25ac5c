"""The rules by which models' processors choose an image's size. Each rounds exactly as transformers does."""

import math
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, Field

Size = tuple[int, int]  # width and height
Side = Annotated[int, Field(ge=1, le=1 << 14)]
Area = Annotated[int, Field(ge=1, le=1 << 28)]


class Plan(NamedTuple):
    """The image is resized to each of ``sizes`` in turn, and the model sees the last result.

    It also sees so many rows and columns of *tiles* of that size, which are cut from the result before.
    """

    sizes: list[Size]
    rows: int = 0
    columns: int = 0


class Fixed(BaseModel):
    rule: Literal["fixed"] = "fixed"
    width: Side
    height: Side

    def plan(self, size: Size, unit: int) -> Plan:
        """``unit`` is the side in pixels of what one token stands for."""
        return Plan([(self.width, self.height)])


class Within(BaseModel):
    """Shrinks an image until it fits a square."""

    rule: Literal["within"] = "within"
    longest: Side

    def plan(self, size: Size, unit: int) -> Plan:
        ratio = max(max(size) / self.longest, 1)
        width, height = (_rounded_up(math.floor(side / ratio), unit) for side in size)
        return Plan([(width, height)])


class ByArea(BaseModel):
    """Keeps an image's size, unless it has too few or too many pixels."""

    rule: Literal["area"] = "area"
    fewest: Area
    most: Area

    def plan(self, size: Size, unit: int) -> Plan:
        units = [round(side / unit) for side in size]
        if math.prod(units) * unit**2 > self.most:
            shrinking = math.sqrt(math.prod(size) / self.most)
            units = [max(math.floor(side / shrinking / unit), 1) for side in size]
        elif math.prod(units) * unit**2 < self.fewest:
            growth = math.sqrt(self.fewest / math.prod(size))
            units = [math.ceil(side * growth / unit) for side in size]
        return Plan([(units[0] * unit, units[1] * unit)])


class ByTokens(BaseModel):
    """Makes an image as large as a number of tokens allows."""

    rule: Literal["tokens"] = "tokens"
    tokens: Side

    def plan(self, size: Size, unit: int) -> Plan:
        factor = math.sqrt(self.tokens * unit**2 / math.prod(size))
        units = [math.floor(factor * side / unit) for side in size]
        if 0 in units:
            length = min(max(size) // min(size), self.tokens)
            units = [length, 1] if units[0] else [1, length]
        return Plan([(units[0] * unit, units[1] * unit)])


class Tiled(BaseModel):
    """Scales an image's longer side to ``longest``, and stretches it to whole tiles."""

    rule: Literal["tiled"] = "tiled"
    longest: Annotated[int, Field(ge=1, le=4096)]
    tile: Side
    splits: bool

    def plan(self, size: Size, unit: int) -> Plan:
        scaled = _with_longer_side(size, self.longest, 2)
        tile = (self.tile, self.tile)
        if not self.splits:
            return Plan([scaled, tile])
        stretched = _with_longer_side(scaled, _rounded_up(max(scaled), self.tile), self.tile)
        if stretched == tile:
            return Plan([scaled, tile])
        return Plan([scaled, stretched, tile], stretched[1] // self.tile, stretched[0] // self.tile)


Sizing = Annotated[Fixed | Within | ByArea | ByTokens | Tiled, Field(discriminator="rule")]


def _rounded_up(length: int, unit: int) -> int:
    return max(math.ceil(length / unit), 1) * unit


def _with_longer_side(size: Size, length: int, unit: int) -> Size:
    """Keeps the proportions, but for rounding the shorter side up to the unit."""
    ratio = size[0] / size[1]
    if ratio >= 1:
        return length, _rounded_up(int(length / ratio), unit)
    return _rounded_up(int(length * ratio), unit), length
