"""The tile sizes that a user may set."""

from dataclasses import dataclass, fields
from typing import Self

from catlass_ep._base.errors import InputError, check_choice

_UNIT, _LARGEST = 32, 4096


@dataclass(frozen=True)
class Tiles:
    m: int = 32  # rows: tokens or queries
    n: int = 64  # columns, or keys
    k: int = 64  # depth, in the matrix unit

    @classmethod
    def parse(cls, given: dict[str, str]) -> Self:
        for key, text in given.items():
            check_choice("a tile's side", key, [field.name for field in fields(cls)])
            if not text.isdecimal() or not 0 < int(text) <= _LARGEST or int(text) % _UNIT:
                raise InputError(
                    f"tile {key} is {text!r}, but must be a multiple of {_UNIT} up to {_LARGEST}"
                )
        return cls(**{key: int(text) for key, text in given.items()})
