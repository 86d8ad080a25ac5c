"""CatlassExecutionProvider for onnxruntime: finds the plugin library, and registers it."""

# This file is also the whole Python code of onnxruntime-ep-catlass, so it imports nothing from catlass_ep.
from __future__ import annotations

import ctypes
import importlib.util
import os
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

__all__ = ["get_ep_name", "get_ep_names", "get_library_path", "register_provider"]

FATAL_ONLY = 4  # a log severity
_FULL_PACKAGE = "catlass_ep"
_THIN_PACKAGE = "onnxruntime_ep_catlass"
_OWN_PACKAGE = __name__.partition(".")[0]
_FILE_NAMES = {"win32": "catlass_ep.dll", "darwin": "libcatlass_ep.dylib"}
_OLDEST_ONNXRUNTIME = (1, 25)
# An ONNX model without nodes, whose input x is also its output.
_EMPTY_MODEL = bytes.fromhex("0808 3a19 120167 5a090a017812040a020801 62090a017812040a020801 42021011")
_registration_lock = threading.Lock()


def get_ep_name() -> str:
    return "CatlassExecutionProvider"


def get_ep_names() -> list[str]:
    return [get_ep_name()]


def get_library_path() -> str:
    """The shared library, for ``register_execution_provider_library`` or ``register_custom_ops_library``."""
    library = _library_of(_OWN_PACKAGE)
    if library is None:
        raise FileNotFoundError(f"the package {_OWN_PACKAGE} has lost its library; install it again")
    if _OWN_PACKAGE == _THIN_PACKAGE and _version_of(_FULL_PACKAGE) == _version_of(_THIN_PACKAGE):
        # A process must load only one copy, since catlass_ep reads the state of the one that runs.
        library = _library_of(_FULL_PACKAGE) or library
    return _loadable_name(library)


def register_provider(options: Mapping[str, object] | None = None) -> tuple[str, dict[str, str]]:
    """Registers the library, checks the options, and returns an entry for onnxruntime's ``providers``.

    onnxruntime answers a wrong option by moving to the CPU provider. Here it is an error.
    """
    import onnxruntime as ort

    registered_devices()
    provider = (get_ep_name(), option_values(options))
    sess_options = ort.SessionOptions()
    sess_options.intra_op_num_threads = 1
    sess_options.log_severity_level = FATAL_ONLY
    ort.InferenceSession(_EMPTY_MODEL, sess_options, [provider], enable_fallback=False)
    return provider


def option_values(options: Mapping[str, object] | None) -> dict[str, str]:
    """The options as the library reads them: all text, with 1 and 0 for True and False."""
    return {
        key: str(int(value) if isinstance(value, bool) else value) for key, value in (options or {}).items()
    }


def registered_devices() -> list[Any]:
    """Registers the library unless someone has. It is never unregistered, which would crash live sessions."""
    import onnxruntime as ort

    if tuple(int(part) for part in ort.__version__.split(".")[:2]) < _OLDEST_ONNXRUNTIME:
        raise RuntimeError(f"this is onnxruntime {ort.__version__}, but catlass_ep needs 1.25 or later")
    with _registration_lock:
        if all(device.ep_name != get_ep_name() for device in ort.get_ep_devices()):
            ort.register_execution_provider_library(get_ep_name(), get_library_path())
    return list(ort.get_ep_devices())


def _library_of(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    # An editable install has two folders: one with the sources, and one with what was built.
    folders = (spec and spec.submodule_search_locations) or []
    paths = (Path(folder, _FILE_NAMES.get(sys.platform, "libcatlass_ep.so")) for folder in folders)
    return next(filter(Path.is_file, paths), None)


def _loadable_name(library: Path) -> str:
    """On Windows, onnxruntime cannot load a path with letters outside the system's code page."""
    if sys.platform == "win32" and not str(library).isascii():
        short_folder = ctypes.create_unicode_buffer(32768)
        if ctypes.windll.kernel32.GetShortPathNameW(str(library.parent), short_folder, len(short_folder)):
            return os.path.join(short_folder.value, library.name)
    return str(library)


def _version_of(package: str) -> str | None:
    from importlib import metadata

    return next((found.version for found in metadata.distributions(name=package)), None)


def _refuse_two_versions() -> None:
    """The system would link catlass_ep to whichever library it has loaded first, whatever its version."""
    if _FULL_PACKAGE not in sys.modules or _THIN_PACKAGE not in sys.modules:
        return
    full = _version_of(_FULL_PACKAGE)
    thin = _version_of(_THIN_PACKAGE)
    if full != thin:
        raise ImportError(
            f"catlass-ep {full} and onnxruntime-ep-catlass {thin} cannot be used in one process; "
            "install the same version of both"
        )


_refuse_two_versions()
