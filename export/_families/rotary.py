"""Rotary frequencies under each scaling, rounded to fp32 where transformers rounds.

Long positions magnify the last bit.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._families.description import Rotary
from catlass_ep.export._families.fields import ConfigFields

_MOST_TURNED = 1 << 16


@dataclass(frozen=True)
class _Base:
    rope: ConfigFields
    theta: float
    periods: Array  # in positions for each radian
    original: int
    context: int

    def stretch(self) -> float:
        return self.rope.positive("factor", self.context / self.original)


def read_rotary(fields: ConfigFields, section: dict[str, Any], size: int) -> Rotary:
    """``section`` is the config's rope_parameters, and ``size`` elements turn."""
    if size % 2 or size < 2:
        raise InputError(
            f"{fields.where} makes the rotary embedding turn {size} elements, but it needs pairs"
        )
    if size > _MOST_TURNED:
        raise InputError(f"{fields.where} has heads of {size} elements, but the limit is {_MOST_TURNED}")
    rope = ConfigFields(fields.where, section)
    kind = rope.choice("rope_type", _SCALINGS)
    theta = rope.positive("rope_theta")
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    context = fields.count("max_position_embeddings")
    original = rope.count("original_max_position_embeddings", context)
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    return _SCALINGS[kind](_Base(rope, theta, periods, original, context))


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 0.1 * weight * math.log(max(factor, 1)) + 1


def _blended(base: _Base, kept: Array) -> Array:
    frequencies = 1 / base.periods
    return np.asarray(
        kept * frequencies + (1 - kept) * frequencies / base.rope.positive("factor"), np.float32
    )


def _llama3(base: _Base) -> Rotary:
    low, high = base.rope.positive("low_freq_factor"), base.rope.positive("high_freq_factor")
    turns = 1 / base.periods * (base.original / (2 * np.pi))
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else (turns > high).astype(np.float32)
    return Rotary(_blended(base, kept))


def _yarn(base: _Base) -> Rotary:
    rope, factor, pairs = base.rope, base.stretch(), len(base.periods)
    if base.theta <= 1:
        raise InputError(f"rope_theta in {rope.where} is {base.theta}, but yarn needs more than 1")
    low, high = (
        pairs * math.log(base.original / (2 * math.pi * (rope.positive_or_zero(key) or turns)), base.theta)
        for key, turns in [("beta_fast", 32), ("beta_slow", 1)]
    )
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    own, shared = rope.positive_or_zero("mscale"), rope.positive_or_zero("mscale_all_dim")
    scale = (
        yarn_magnitude(factor, own) / yarn_magnitude(factor, shared)
        if own and shared
        else yarn_magnitude(factor)
    )
    frequencies = 1 / (factor * base.periods) * (1 - kept) + 1 / base.periods * kept
    return Rotary(frequencies, rope.positive("attention_factor", scale), context=int(base.original * factor))


def _longrope(base: _Base) -> Rotary:
    def frequencies(key: str) -> Array:
        factors = base.rope.get(key, list)
        if len(factors) != len(base.periods) or not all(
            isinstance(x, int | float) and 0 < x < math.inf for x in factors
        ):
            raise InputError(f"{key} in {base.rope.where} must list {len(base.periods)} positive numbers")
        return np.asarray(1 / (np.array(factors, np.float32) * base.periods))

    scale = math.sqrt(1 + math.log(max(base.stretch(), 1), max(base.original, 2)))
    return Rotary(
        frequencies("short_factor"),
        base.rope.positive("attention_factor", scale),
        long_frequencies=frequencies("long_factor"),
        long_after=base.original,
    )


def _proportional(base: _Base) -> Rotary:
    """Only the fastest pairs turn."""
    turning = int(base.rope.positive("partial_rotary_factor", 1.0) * len(base.periods))
    frequencies = 1 / base.periods / np.float32(base.rope.positive("factor", 1.0))
    frequencies[turning:] = 0
    return Rotary(frequencies)


_SCALINGS: dict[str, Callable[[_Base], Rotary]] = {
    "default": lambda base: Rotary(1 / base.periods),
    "linear": lambda base: Rotary(_blended(base, np.zeros_like(base.periods))),
    # It changes nothing up to max_position_embeddings, where the export's context ends.
    "dynamic": lambda base: Rotary(1 / base.periods),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
