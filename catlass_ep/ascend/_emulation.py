"""Turns on the emulation: an ``npu`` device, and torch_npu's ops on our CPU kernels."""

import functools
import operator
import os
import sys
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep.ascend._schemas import SCHEMAS

# torch removes a library's kernels when the library is collected.
_libraries: list[Any] = []


def emulate() -> None:
    """Gives torch an ``npu`` device that runs on the CPU, with stand-ins for torch_npu and torch_catlass.

    Sessions with ``backend=ascend`` that are created later use it too. It lasts for the process. If the real
    torch_npu is already imported, it keeps the device, and only its ops get kernels for CPU tensors.
    """
    if _libraries:
        return
    torch = import_torch()
    from catlass_ep.ascend import _device, _stand_in
    from catlass_ep.ascend._inbound import lowering_of

    is_free = "torch_npu" not in sys.modules
    _libraries.append(library := torch.library.Library("npu", "FRAGMENT"))
    for name, schema in SCHEMAS.items():
        if is_free:
            library.define(name + schema)
        lowering = lowering_of(operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.npu))
        library.impl(name, lowering, "CPU")
        # The real package lacks a Meta kernel for packing, without which no export could trace it.
        if is_free or not torch._C._dispatch_has_kernel_for_dispatch_key(f"npu::{name}", "Meta"):
            torch.library.register_fake(f"npu::{name}", lowering, lib=library)
    _stand_in.provide_torch_catlass()
    if is_free:
        runtime, libraries = _device.install()
        _libraries.extend(libraries)
        _stand_in.provide_torch_npu(runtime)
        note("catlass_ep: the device npu and torch_npu are emulated on the CPU")
    else:
        note(
            "catlass_ep: torch_npu's ops are emulated for CPU tensors. "
            "To emulate the device too, call emulate() before torch and torch_npu are imported"
        )


def is_emulating() -> bool:
    return bool(_libraries)


def import_torch() -> Any:
    # torch loads an installed torch_npu by itself, and fails along with it.
    key = "TORCH_DEVICE_BACKEND_AUTOLOAD"
    is_ours = key not in os.environ
    os.environ.setdefault(key, "0")
    try:
        import torch
    except ImportError as error:
        raise InputError(f"Ascend support needs {error.name}: install catlass-ep[ascend]") from None
    finally:
        if is_ours:
            del os.environ[key]
    return torch


@functools.cache
def import_torch_npu() -> str:
    """Returns what keeps the real one from loading, or nothing."""
    try:
        import torch_npu  # noqa: F401
    except Exception as error:
        for name in [name for name in sys.modules if name.partition(".")[0] == "torch_npu"]:
            del sys.modules[name]
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            return "torch_npu is not installed"
        return f"torch_npu does not load without Huawei's CANN toolkit ({str(error).partition(chr(10))[0]})"
    return ""
