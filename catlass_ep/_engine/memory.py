"""The memory of a KV cache, bound to a session so that each run updates it in place."""

import contextlib
import itertools
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime as ort

from catlass_ep._base.errors import InputError, plain_ort_errors
from catlass_ep._engine.interruptible import run_interruptibly
from catlass_ep._engine.runners import Runner, Span
from catlass_ep._engine.sampling import Logits
from catlass_ep._provider.gpu import empty_on_gpu
from catlass_ep._provider.session import is_on_gpu

# A run of so few tokens ends soon enough for Ctrl-C to wait for it.
_QUICK_TOKENS = 32
# Huge pages make attention faster, but the first token then touches the whole cache.
_HUGE_PAGE_CACHE_BYTES = 256 << 20
# Linux's MAP_NORESERVE, which Python names only from 3.13 on. Most of a long context is never touched.
_NO_RESERVE = 0x4000


class BoundMemory:
    """Each layer's part serves as both the graph's past input and its present output."""

    def __init__(self, runner: Runner, pages: int, tokens: int) -> None:
        self._runner = runner
        self._binding = runner.session.io_binding()
        shapes = runner.cache_shapes(pages, tokens)
        if is_on_gpu(runner.session):
            self._values = [empty_on_gpu(shape, runner.cache_type) for shape in shapes]
        else:
            self._values = _on_host(shapes, runner.cache_type)
        for (past, present), value in zip(runner.folder.cache_names, self._values, strict=True):
            self._binding.bind_ortvalue_input(past, value)
            self._binding.bind_ortvalue_output(present, value)

    def run(self, spans: Sequence[Span]) -> Logits:
        """Returns [positions, vocabulary]: the wanted logits of each span in turn."""
        binding, folder, feeds = self._binding, self._runner.folder, self._runner.feeds(spans)
        with plain_ort_errors(str(folder.model)):
            for name, array in feeds.items():
                binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
            binding.bind_output(folder.logits_name)
            if feeds[folder.ids_name].size > _QUICK_TOKENS:
                run_interruptibly(self._runner.session, binding)
            else:
                self._runner.session.run_with_iobinding(binding)
        # Outputs come in the order of their first binding, so the logits follow the cache.
        logits = binding.get_outputs_as_ortvaluevector()[len(folder.cache_names)].numpy()
        if logits.shape[-1] != folder.vocabulary:
            raise InputError(
                f"{folder.model} gives {logits.shape[-1]} logits, but its vocab_size is {folder.vocabulary}"
            )
        # Another tool's graph may give more positions than were asked for.
        rows = logits.reshape(-1, folder.vocabulary)
        return np.array(rows[len(rows) - sum(span.wanted for span in spans) :], np.float32)


def _on_host(shapes: list[tuple[int, ...]], dtype: np.dtype[Any]) -> list[ort.OrtValue]:
    ends = list(itertools.accumulate(map(math.prod, shapes)))
    arrays = np.split(_untouched(ends[-1] * dtype.itemsize).view(dtype), ends[:-1])
    return [
        ort.OrtValue.ortvalue_from_numpy(x.reshape(shape)) for x, shape in zip(arrays, shapes, strict=True)
    ]


def _untouched(size: int) -> npt.NDArray[np.uint8]:
    """Zeros that take memory only as they are written, unless they are few enough for huge pages."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError):
        raise InputError(
            f"there is no room for a cache of {size / 1e9:.1f} GB; ask for fewer tokens"
        ) from None
    if size <= _HUGE_PAGE_CACHE_BYTES:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
