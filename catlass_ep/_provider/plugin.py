"""The plugin library: what it holds, and its device."""

import functools
import json
import os
from pathlib import Path
from typing import Any

from catlass_ep import _native
from catlass_ep._base.errors import InputError, plain_ort_errors
from catlass_ep._provider import library
from catlass_ep._provider.library import get_ep_name
from catlass_ep._provider.options import Options, checked_options


def get_include() -> str:
    """The folder of ``catlass_kernel.h``, for a compiler's ``-I``."""
    return str(Path(_native.__file__).with_name("include"))


@functools.cache
def describe() -> dict[str, Any]:
    """The library's version, instruction sets, options, and ops with their kernels."""
    description: dict[str, Any] = json.loads(_native.describe())
    return description


def register_provider(options: Options | None = None) -> tuple[str, dict[str, str]]:
    """Registers the library, checks the options, and returns an entry for onnxruntime's ``providers``."""
    with plain_ort_errors(get_ep_name()):
        return library.register_provider(checked_options(options))


def ep_device() -> Any:
    with plain_ort_errors(get_ep_name()):
        device = next(each for each in library.registered_devices() if each.ep_name == get_ep_name())
        _check_is_linked(device)
    return device


def _check_is_linked(device: Any) -> None:
    """Another copy of the library would keep its records and users' kernels apart from ours."""
    registered = Path(device.ep_metadata["library_path"])
    linked = Path(os.fsdecode(_native.own_library()))
    if registered.resolve() != linked.resolve():
        raise InputError(
            f"onnxruntime has {device.ep_name} from {registered}, but catlass_ep has loaded {linked}; "
            "register catlass_ep.get_library_path()"
        )
