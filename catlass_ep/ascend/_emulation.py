"""Lets torch_npu's ops run on CPU tensors."""

import functools
import importlib.machinery
import operator
import os
import sys
import types
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep.ascend._schemas import SCHEMAS, TYPE_NUMBERS
from catlass_ep.ascend._table import TABLE

# torch removes a library's kernels when the library is collected.
_libraries: list[Any] = []


def emulate() -> None:
    """Runs the torch_npu ops that docs/ascend.md lists on CPU tensors, through our kernels.

    Where the real torch_npu does not load, ``import torch_npu`` then gives a stand-in. Sessions with
    ``backend=ascend`` that are created later run on the CPU too. It lasts for the process.
    """
    if _libraries:
        return
    torch = import_torch()
    missing = import_torch_npu()
    from catlass_ep.ascend._inbound import lowering_of

    library = torch.library.Library("npu", "FRAGMENT")
    for name, schema in SCHEMAS.items():
        if missing:
            library.define(name + schema)
        lowering = lowering_of(operator.attrgetter(name if "." in name else f"{name}.default")(torch.ops.npu))
        library.impl(name, lowering, "CPU")
        if missing:
            torch.library.register_fake(f"npu::{name}", lowering, lib=library)
    _libraries.append(library)
    if missing:
        sys.modules["torch_npu"] = _stand_in(torch)
    note(
        f"catlass_ep: emulating {len(TABLE)} torch_npu ops on the CPU"
        + f". `import torch_npu` gives a stand-in, since {missing}" * bool(missing)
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


def _stand_in(torch: Any) -> types.ModuleType:
    def refuse(name: str) -> None:
        raise AttributeError(f"catlass_ep's stand-in for torch_npu has no {name}; it has {', '.join(TABLE)}")

    module = types.ModuleType("torch_npu", "catlass_ep's stand-in, whose ops run on the CPU.")
    module.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)
    vars(module).update({name: getattr(torch.ops.npu, name) for name in TABLE}, **TYPE_NUMBERS)
    vars(module)["__getattr__"] = refuse
    return module
