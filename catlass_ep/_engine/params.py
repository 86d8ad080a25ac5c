"""How a request is to be answered."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from catlass_ep._base.errors import InputError, check_count, refuse_unknown

_NUMBER = (int, float, np.number)


@dataclass(frozen=True)
class SamplingParams:
    """The likeliest token is taken, unless ``temperature``, ``top_k`` or ``top_p`` is given."""

    max_new_tokens: int = 64
    ignore_eos: bool = False  # go on past the model's stop tokens
    stop: tuple[str, ...] = ()  # the answer ends before any of these texts
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    speculate: bool = False  # guess tokens from the earlier text; the answer stays the same

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens, 0)
        for name, lowest in [("top_k", 1), ("seed", 0)]:
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), lowest)
        heat, share = self.temperature, self.top_p
        if heat is not None and not (isinstance(heat, _NUMBER) and 0 <= heat < math.inf):
            raise InputError(f"temperature is {heat!r}, but must be 0 (greedy) or a positive number")
        if share is not None and not (isinstance(share, _NUMBER) and 0 < share <= 1):
            raise InputError(f"top_p is {share!r}, but must be above 0 and at most 1")

    @classmethod
    def from_settings(cls, caller: str, settings: Mapping[str, Any], others: Iterable[str] = ()) -> Self:
        """From a user's keywords. ``others`` are the caller's own, for the hint at a mistyped one."""
        refuse_unknown(caller, settings, [*(field.name for field in fields(cls)), *others])
        stop = () if settings.get("stop") is None else settings["stop"]
        texts = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
        if not all(isinstance(text, str) and text for text in texts):
            raise InputError(f"stop is {stop!r}, but each stop string must be text, and not empty")
        return cls(**{**settings, "stop": texts})
