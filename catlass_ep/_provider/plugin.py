"""The plugin library: where it is, and what it holds."""

import functools
import json
import threading
from pathlib import Path
from typing import Any

import onnxruntime as ort

from catlass_ep import _native
from catlass_ep._base.errors import InputError

_OLDEST_ORT = (1, 25)
_registration_lock = threading.Lock()


def get_library_path() -> str:
    """The shared library, for ``register_execution_provider_library`` or ``register_custom_ops_library``."""
    return str(Path(_native.__file__).with_name("libcatlass_ep.so"))


def get_ep_name() -> str:
    return "CatlassExecutionProvider"


def get_ep_names() -> list[str]:
    return [get_ep_name()]


@functools.cache
def describe() -> dict[str, Any]:
    """The library's version, instruction sets, options, and ops with their kernels."""
    description: dict[str, Any] = json.loads(_native.describe())
    return description


def ep_device() -> Any:
    """Registers the library unless someone has. It is never unregistered, which would crash live sessions."""
    if tuple(int(part) for part in ort.__version__.split(".")[:2]) < _OLDEST_ORT:
        raise InputError(f"this is onnxruntime {ort.__version__}, but catlass_ep needs 1.25 or later")

    def devices() -> list[Any]:
        return [device for device in ort.get_ep_devices() if device.ep_name == get_ep_name()]

    with _registration_lock:
        if not devices():
            ort.register_execution_provider_library(get_ep_name(), get_library_path())
        return devices()[0]
