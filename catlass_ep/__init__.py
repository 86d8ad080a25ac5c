"""Fast quantized LLM kernels for onnxruntime, as an execution-provider plugin."""

import importlib
from typing import TYPE_CHECKING, Any

from catlass_ep._base.errors import InputError
from catlass_ep._encoder import Encoder
from catlass_ep._engine.runners import DEVICE_BINDERS
from catlass_ep._llm import LLM
from catlass_ep._provider.plugin import get_ep_name, get_ep_names, get_include, get_library_path
from catlass_ep._provider.session import BACKEND_CONNECTORS, create_session
from catlass_ep._provider.user_kernels import register_kernel
from catlass_ep._provider.version import __version__
from catlass_ep._tools.explain import explain

if TYPE_CHECKING:
    from catlass_ep._tools.compare.run import compare

__all__ = [
    "LLM",
    "Encoder",
    "InputError",
    "__version__",
    "compare",
    "create_session",
    "explain",
    "get_ep_name",
    "get_ep_names",
    "get_include",
    "get_library_path",
    "register_kernel",
]

_ASCEND = f"{__name__}.ascend._connection"
BACKEND_CONNECTORS["ascend"] = lambda: importlib.import_module(_ASCEND).connect_ascend()
DEVICE_BINDERS["ascend"] = lambda runner: importlib.import_module(_ASCEND).resident_binder(runner)


def __getattr__(name: str) -> Any:
    # These load onnx or torch, which running a model does not need.
    if name in ("ascend", "custom_ops", "export", "kernels", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "compare":
        return importlib.import_module(f"{__name__}._tools.compare.run").compare
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
