"""How a request is to be answered."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from catlass_ep._base.errors import InputError, check_count, refuse_unknown

_NUMBER = (int, float, np.number)
MOST_LOGPROBS = 20
_RANGES = {
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


def _check_range(name: str, value: Any, low: float, high: float) -> None:
    if not (isinstance(value, _NUMBER) and low <= value <= high):
        raise InputError(f"{name} is {value!r:.40}, but must be a number from {low} to {high}")


@dataclass(frozen=True)
class SamplingParams:
    """The likeliest token is taken, unless ``temperature``, ``top_k``, ``top_p`` or ``min_p`` is given."""

    max_new_tokens: int = 64
    ignore_eos: bool = False  # go on past the model's stop tokens
    stop: tuple[str, ...] = ()  # the answer ends before any of these texts
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    speculate: bool | None = None  # guess tokens, which leaves the answer as it is; by default, where it pays
    min_p: float = 0.0  # leave out tokens that are less likely than this share of the likeliest
    repetition_penalty: float = 1.0  # divides the logits of the prompt's and the answer's tokens
    presence_penalty: float = 0.0  # is subtracted from the logit of each token in the answer
    frequency_penalty: float = 0.0  # likewise, for each time that it occurs there
    logit_bias: Mapping[int, float] | None = None  # is added to the logits of these tokens
    logprobs: int | None = None  # report log-probabilities, with so many of the likeliest alternatives
    json_schema: Mapping[str, Any] | None = None
    grammar: str | None = None  # in Lark's syntax, or llama.cpp's GBNF

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens, 0)
        for name, lowest in [("top_k", 1), ("seed", 0)]:
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), lowest)
        heat, share = self.temperature, self.top_p
        if heat is not None and not (isinstance(heat, _NUMBER) and 0 <= heat <= sys.float_info.max):
            raise InputError(f"temperature is {heat!r:.40}, but must be 0 (greedy) or a positive number")
        if share is not None and not (isinstance(share, _NUMBER) and 0 < share <= 1):
            raise InputError(f"top_p is {share!r}, but must be above 0 and at most 1")
        for name, (low, high) in _RANGES.items():
            _check_range(name, getattr(self, name), low, high)
        if self.logprobs is not None:
            _check_range("logprobs", check_count("logprobs", self.logprobs, 0), 0, MOST_LOGPROBS)
        for name, kind in [("logit_bias", Mapping), ("json_schema", Mapping), ("grammar", str)]:
            if not isinstance(value := getattr(self, name), kind | None):
                raise InputError(f"{name} is a {type(value).__name__}, but must be a {kind.__name__}")
        for token, bias in (self.logit_bias or {}).items():
            _check_range(
                f"logit_bias of token {check_count('a key of logit_bias', token, 0)}", bias, -100, 100
            )
        if self.json_schema is not None and self.grammar is not None:
            raise InputError("json_schema and grammar cannot go together")

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.grammar is not None

    @classmethod
    def from_settings(cls, caller: str, settings: Mapping[str, Any], others: Iterable[str] = ()) -> Self:
        """From a user's keywords. ``others`` are the caller's own, for the hint at a mistyped one."""
        refuse_unknown(caller, settings, [*(field.name for field in fields(cls)), *others])
        stop = () if settings.get("stop") is None else settings["stop"]
        texts = tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
        if not all(isinstance(text, str) and text for text in texts):
            raise InputError(f"stop is {stop!r}, but each stop string must be text, and not empty")
        return cls(**{**settings, "stop": texts})
