"""Where a back end that is written in Python enters itself, under its name."""

from collections.abc import Callable
from typing import Any

# What hands its kernels to the plugin, before a session opens.
BACKEND_CONNECTORS: dict[str, Callable[[], None]] = {}
# What gives a Runner the DeviceBinder that keeps its decoder on the device, or None.
DEVICE_BINDERS: dict[str, Callable[[Any], Any]] = {}
