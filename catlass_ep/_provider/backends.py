"""Back ends that are written in Python. Each is registered in csrc/backends/backend.cpp, and only there."""

import functools
import importlib
from collections.abc import Mapping
from typing import Any, Protocol

from catlass_ep import _native
from catlass_ep._provider.native_call import BuiltKernel, NativeNode, native_builder
from catlass_ep._provider.plugin import describe


class Backend(Protocol):
    """What ``catlass_ep/<name>/_backend.py`` defines as ``BACKEND``."""

    def connect(self) -> None:
        """Runs before each session opens. Raises InputError if there is no device."""

    def build_kernel(self, node: NativeNode) -> BuiltKernel | None:
        """None leaves the node on the CPU."""

    def device_binder(self, runner: Any) -> Any:
        """The engine's DeviceBinder, which keeps the decoder on the device. None runs it node by node."""


def python_backend(options: Mapping[str, str]) -> Backend | None:
    """The back end that the options choose, unless that is a native one."""
    name = options.get("backend")
    return _load(name) if name in describe()["python_backends"] else None


@functools.cache
def _load(name: str) -> Backend:
    backend: Backend = importlib.import_module(f"catlass_ep.{name}._backend").BACKEND
    _native.register_backend(name, native_builder(backend.build_kernel))
    return backend
