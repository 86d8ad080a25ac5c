"""The plugin library: where it is, and what it holds."""

import functools
import json
import os
import threading
from pathlib import Path
from typing import Any

import onnxruntime as ort

from catlass_ep import _native
from catlass_ep._base.errors import InputError

_OLDEST_ORT = (1, 25)
GPU_EP_NAME = "CatlassCudaExecutionProvider"
_registration_lock = threading.Lock()


def get_library_path() -> str:
    """The shared library, for ``register_execution_provider_library`` or ``register_custom_ops_library``."""
    return os.fsdecode(_native.own_library())


def get_include() -> str:
    """The folder of ``catlass_kernel.h``, for a compiler's ``-I``."""
    return str(Path(_native.__file__).with_name("include"))


def get_ep_name() -> str:
    return "CatlassExecutionProvider"


def get_ep_names() -> list[str]:
    """With the GPU's provider last, where the CUDA library is built."""
    return [get_ep_name(), GPU_EP_NAME] if _native.has_cuda_library() else [get_ep_name()]


@functools.cache
def describe() -> dict[str, Any]:
    """The library's version, instruction sets, options, and ops with their kernels."""
    description: dict[str, Any] = json.loads(_native.describe())
    return description


def describe_gpu() -> dict[str, Any]:
    """The GPU's name, memory and counts of work, and its ops with their kernels."""
    try:
        description: dict[str, Any] = json.loads(_native.describe_gpu())
    except ValueError as error:
        raise InputError(str(error)) from None
    return description


def check_onnxruntime() -> None:
    if tuple(int(part) for part in ort.__version__.split(".")[:2]) < _OLDEST_ORT:
        raise InputError(f"this is onnxruntime {ort.__version__}, but catlass_ep needs 1.25 or later")


def ep_device(on_gpu: bool = False) -> Any:
    """Registers the library unless someone has. It is never unregistered, which would crash live sessions."""
    check_onnxruntime()

    def devices(name: str = get_ep_name()) -> list[Any]:
        return [device for device in ort.get_ep_devices() if device.ep_name == name]

    with _registration_lock:
        if not devices():
            ort.register_execution_provider_library(get_ep_name(), get_library_path())
    if not on_gpu:
        return devices()[0]
    if not devices(GPU_EP_NAME):
        describe_gpu()  # which says what is missing
        raise InputError("the CUDA library was not there when the plugin was registered; start Python again")
    return devices(GPU_EP_NAME)[0]
