"""What a caller asks of per-pass verification."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from catlass_ep._base.errors import InputError, check_choice

# In the order in which they run. Each exporter has some of them.
PASS_NAMES = (
    "map_linear",
    "map_rms_norm",
    "map_attention",
    "map_gated_activation",
    "remove_unused",
    "smooth",
    "quantize",
    "choose_kernels",
)


@dataclasses.dataclass(frozen=True)
class VerifyOptions:
    enable_pass_verify: bool = False
    pass_verify_save_tensor: bool = False
    pass_verify_save_tensor_dir: str | os.PathLike[str] | None = None
    pass_verify_pass_filter: str | Sequence[str] | None = None
    pass_verify_error_tol: Sequence[float] = (1e-3, 1e-3)

    def changed(self, changes: Mapping[str, Any]) -> "VerifyOptions":
        for key in changes:
            check_choice("a verify option", key, [field.name for field in dataclasses.fields(self)])
        options = dataclasses.replace(self, **changes)
        options.selected_passes()
        for key in ("enable_pass_verify", "pass_verify_save_tensor"):
            if getattr(options, key) not in (True, False):
                raise InputError(f"{key} is {getattr(options, key)!r}, but must be True or False")
        tolerances = options.pass_verify_error_tol
        is_pair = isinstance(tolerances, Sequence) and len(tolerances) == 2
        if not is_pair or not all(isinstance(t, int | float) and 0 <= t < math.inf for t in tolerances):
            raise InputError(f"pass_verify_error_tol is {tolerances!r}, but must be [rtol, atol], 0 or more")
        return options

    def selected_passes(self) -> set[str]:
        chosen = self.pass_verify_pass_filter
        if chosen is None:
            return set(PASS_NAMES) - {"remove_unused"}
        names = list(chosen) if isinstance(chosen, list | tuple) else [str(chosen)]
        for name in names:
            check_choice("a name in pass_verify_pass_filter", name, ("all", *PASS_NAMES))
        return set(PASS_NAMES if "all" in names else names)


_options = VerifyOptions()
_goldens: list[Any] | None = None


def set_verify_options(**options: Any) -> None:
    """Sets per-pass verification for all later exports. An export's own ``verify_options`` come first.

    ``enable_pass_verify`` turns it on. ``pass_verify_pass_filter`` lists the passes to check, or is ``all``.
    ``pass_verify_error_tol`` is [rtol, atol]. ``pass_verify_save_tensor`` saves every tensor after each pass,
    with a report, in ``pass_verify_save_tensor_dir``.
    """
    global _options
    _options = _options.changed(options)


def set_verify_golden_data(goldens: Sequence[Any]) -> None:
    """Gives the next verified export its expected values: an array or None for each input and output."""
    global _goldens
    if not isinstance(goldens, list | tuple):
        raise InputError(f"goldens is a {type(goldens).__name__}, but must be a list")
    _goldens = list(goldens)


def options_with(changes: Mapping[str, Any] | None) -> VerifyOptions:
    return _options.changed(changes or {})


def take_goldens() -> list[Any] | None:
    global _goldens
    goldens, _goldens = _goldens, None
    return goldens
