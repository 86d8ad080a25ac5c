"""Refuses arguments of ``export_llm`` that do not fit each other or the checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep.export._checkpoint.matrices import Repacker

_PORTABLE_QUANTS = ("w4a8", "w8a8", "w4a16", "w8a16", "none")


def portable_quant(quant: str, kv_cache: str | None, paged: bool) -> str:
    if paged or kv_cache == "int8":
        raise InputError(
            f"a portable export has no {'pages' if paged else 'int8 cache'}; leave one option out"
        )
    # Stock ops have no rotated weights, which are the default.
    return (
        "w4a8" if quant == "rotated" else check_choice("a portable export's quant", quant, _PORTABLE_QUANTS)
    )


def refuse_for_encoder(name: str, given: Mapping[str, Any]) -> None:
    if unfit := [argument for argument, value in given.items() if value]:
        raise InputError(
            f"{name} is an encoder, which has no cache and no calibration, so it takes no {unfit[0]}"
        )


def check_repackable(repacker: Repacker, name: str, quant: str, size: Any, calibration: Any) -> None:
    intro = f"{name} is already quantized ({repacker.method}) and is not quantized again"
    if size is not None or calibration is not None:
        raise InputError(f"{intro}, so it takes neither a size nor calibration text")
    if quant == "w8a8-token" or ("fp" in quant and not repacker.holds_floats):
        raise InputError(f"{intro}, so it cannot become {quant}; choose w4a8, w8a8, w4a16, w8a16 or none")


def check_calibration_arguments(calibrated: bool, quant: str, size: Any, calibration: Any) -> None:
    if calibration is not None and not calibrated:
        raise InputError(
            "calibration text serves only the methods quick and gptq, with a quant other than none"
        )
    if size is None:
        return
    if isinstance(size, bool) or not isinstance(size, int | float) or not 0 < size < math.inf:
        raise InputError(f"size is {size!r}, but must be a positive number of MB")
    if not calibrated or quant not in ("rotated", "w4a8", "w4a16"):
        raise InputError(
            "size chooses the bits of each matrix, so it needs the quant rotated, w4a8 or w4a16, "
            "and the method quick or gptq"
        )
