"""Fast quantized LLM kernels for onnxruntime, as an execution-provider plugin."""

import importlib
from typing import TYPE_CHECKING, Any

from catlass_ep._base.errors import InputError
from catlass_ep._provider.library import get_ep_name, get_ep_names, get_library_path

if TYPE_CHECKING:
    from catlass_ep._encoder import Encoder
    from catlass_ep._llm import LLM
    from catlass_ep._provider.plugin import get_include, register_provider
    from catlass_ep._provider.session import create_session
    from catlass_ep._provider.user_kernels import register_kernel
    from catlass_ep._provider.version import __version__
    from catlass_ep._tools.compare.run import compare
    from catlass_ep._tools.explain import explain
    from catlass_ep._tools.tune.precisions import tune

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
    "register_provider",
    "tune",
]

# Each other name is imported on first use. Our commands must turn onnxruntime's telemetry off before it is
# imported, and some modules load onnx or torch, which running a model does not need.
_SUBMODULES = ("ascend", "custom_ops", "export", "kernels", "torch")
_HOMES = {
    "LLM": "_llm",
    "Encoder": "_encoder",
    "__version__": "_provider.version",
    "compare": "_tools.compare.run",
    "create_session": "_provider.session",
    "explain": "_tools.explain",
    "get_include": "_provider.plugin",
    "register_kernel": "_provider.user_kernels",
    "register_provider": "_provider.plugin",
    "tune": "_tools.tune.precisions",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
