"""What a caller asks of per-pass verification."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SkipValidation

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._base.validation import check_fields, must_be, number

# The passes, in the order in which they run. Each exporter has some of them.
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
# 0, 1 and NumPy's bools count as True or False too.
_Flag = Annotated[bool, BeforeValidator(lambda x: bool(x) if x in (0, 1) else x), must_be("True or False")]
_Tolerances = Annotated[
    Sequence[Annotated[float, number(0)]],
    Field(min_length=2, max_length=2),
    must_be("[rtol, atol], 0 or more"),
]


@dataclasses.dataclass(frozen=True)
class VerifyOptions:
    enable_pass_verify: _Flag = False
    pass_verify_save_tensor: _Flag = False
    pass_verify_save_tensor_dir: SkipValidation[str | os.PathLike[str] | None] = None
    pass_verify_pass_filter: SkipValidation[str | Sequence[str] | None] = None  # selected_passes checks it
    pass_verify_error_tol: _Tolerances = (1e-3, 1e-3)

    def __post_init__(self) -> None:
        check_fields(self)
        self.selected_passes()

    def changed(self, changes: Mapping[str, Any]) -> "VerifyOptions":
        for key in changes:
            check_choice("a verify option", key, [field.name for field in dataclasses.fields(self)])
        return dataclasses.replace(self, **changes)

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
    """Sets per-pass verification for all later exports. An export's ``verify_options`` override these.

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
    goldens = _goldens
    _goldens = None
    return goldens
