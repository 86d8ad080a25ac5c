"""The ways to choose a weight's codes."""

from dataclasses import dataclass

from catlass_ep._base.errors import check_choice


@dataclass(frozen=True)
class Method:
    sequences: int  # of calibration text
    candidates: int  # scales that a block tries
    # Whether gradients weigh every token, and each matrix undoes the errors that arrive from earlier ones.
    is_thorough: bool = False


# None rounds each weight to the nearest code.
_METHODS = {"quick": Method(24, 12), "gptq": Method(64, 32, is_thorough=True), "rtn": None}


def method_of(name: str) -> Method | None:
    return _METHODS[check_choice("method", name, _METHODS)]
