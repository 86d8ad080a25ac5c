"""The values of the option ``method``."""

from dataclasses import dataclass

from catlass_ep._base.errors import check_choice


@dataclass(frozen=True)
class Method:
    sequences: int  # of calibration text
    candidates: int  # how many scales each block tries
    # Whether gradients set each token's importance, and each matrix corrects the errors of earlier ones.
    is_thorough: bool = False


# rtn does not calibrate: it rounds each weight to the nearest code.
_METHODS = {"quick": Method(48, 12), "gptq": Method(64, 32, is_thorough=True), "rtn": None}


def method_of(name: str) -> Method | None:
    return _METHODS[check_choice("method", name, _METHODS)]
