"""``torch.npu`` for the emulated device. Work is done when its call returns, so nothing ever waits."""

import contextlib
import functools
import time
from types import SimpleNamespace
from typing import Any, Self

import torch

from catlass_ep._provider.machine import memory_bytes
from catlass_ep.ascend._device.graph import CAPTURE, NPUGraph, graph, refuse_in_capture
from catlass_ep.ascend._device.ledger import LEDGER
from catlass_ep.ascend._device.tensor import checked_device

__all__ = ["NPUGraph", "graph"]

_NAME = "catlass_ep emulated NPU"


def _nothing(*_: Any, **__: Any) -> None:
    """For what only steers a real device's speed."""


init = _lazy_init = empty_cache = set_compile_mode = set_option = graph_pool_handle = set_stream = _nothing
config = SimpleNamespace(allow_internal_format=False)
matmul, conv = SimpleNamespace(allow_hf32=False), SimpleNamespace(allow_hf32=False)
amp = SimpleNamespace(
    autocast=functools.partial(torch.autocast, "npu"),
    GradScaler=functools.partial(torch.amp.GradScaler, "npu"),
)


def is_available() -> bool:
    return True


is_initialized = is_bf16_supported = is_available


def _is_in_bad_fork() -> bool:
    return False


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    checked_device(device)


def device(device: Any) -> contextlib.nullcontext[None]:
    checked_device(device)
    return contextlib.nullcontext()


def get_device_name(device: Any = None) -> str:
    checked_device(device)
    return _NAME


def get_device_properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(name=get_device_name(device), total_memory=memory_bytes())


def synchronize(device: Any = None) -> None:
    refuse_in_capture("synchronize")


def is_current_stream_capturing() -> bool:
    return CAPTURE.graph is not None


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all, initial_seed = manual_seed, torch.initial_seed


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: Any = None) -> None:
    torch.set_rng_state(state)


def memory_allocated(device: Any = None) -> int:
    return LEDGER.allocated


def max_memory_allocated(device: Any = None) -> int:
    return LEDGER.peak


def reset_peak_memory_stats(device: Any = None) -> None:
    LEDGER.peak = LEDGER.allocated


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated
reset_max_memory_allocated = reset_peak_memory_stats


def mem_get_info(device: Any = None) -> tuple[int, int]:
    return max(memory_bytes() - LEDGER.allocated, 0), memory_bytes()


def transferred_bytes() -> int:
    """All that has crossed between host and device. A real torch.npu has no such function."""
    return LEDGER.transferred


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end: Self) -> float:
        """In milliseconds of the CPU's time."""
        if self._seconds is None or end._seconds is None:
            raise RuntimeError("both events must be recorded before their elapsed time is asked for")
        return 1e3 * (end._seconds - self._seconds)

    query, synchronize, wait = staticmethod(is_available), staticmethod(synchronize), _nothing


class Stream:
    __init__ = wait_stream = wait_event = _nothing
    query, synchronize = staticmethod(is_available), staticmethod(synchronize)

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record()
        return event


_STREAM: Stream = Stream()


def current_stream(device: Any = None) -> Stream:
    return _STREAM


default_stream = current_stream


def stream(stream: Stream | None) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def __getattr__(name: str) -> Any:
    raise AttributeError(f"the emulated torch.npu has no {name}")
