"""``torch.npu.NPUGraph``: records the device's work, and repeats it on the same memory."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class _Capture(threading.local):
    graph: "NPUGraph | None" = None


CAPTURE = _Capture()


def refuse_in_capture(what: str) -> None:
    if CAPTURE.graph is not None:
        raise RuntimeError(f"{what} waits for the device, which is not allowed while a graph is captured")


@dataclass(frozen=True)
class _Temporary:
    """A view of memory that a recorded call allocates. The graph does not keep that memory alive."""

    number: int
    dtype: torch.dtype
    geometry: tuple[int, torch.Size, tuple[int, ...]]

    def within(self, memory: dict[int, torch.UntypedStorage]) -> Tensor:
        return torch.empty(0, dtype=self.dtype).set_(memory[self.number], *self.geometry)


@dataclass(frozen=True)
class _Call:
    op: Any
    arguments: Any
    made: dict[int, int]  # for each new result, its place among the results and its memory's number


class NPUGraph:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._calls: list[_Call] = []
        self._memory: list[weakref.ref[torch.UntypedStorage]] = []
        self._numbers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._last_use: dict[int, int] = {}

    def pool(self) -> None:
        """There is no pool to share."""

    def capture_begin(self, *_: Any, **__: Any) -> None:
        refuse_in_capture("starting another capture")
        self.reset()
        CAPTURE.graph = self

    def capture_end(self) -> None:
        CAPTURE.graph = None

    def record(self, op: Any, positional: Any, named: Any, written: list[Tensor]) -> Any:
        """A device does no work during a capture, so what was there before it must not change."""
        arguments = tree_map_only(Tensor, self._stand_in, (positional, named))
        if any(x.untyped_storage() not in self._numbers for x in written):
            self._calls.append(_Call(op, arguments, {}))
            return written[0] if op._schema.returns else None
        results, made = op(*positional, **named), {}
        given = {id(x.untyped_storage()) for x in tree_leaves((positional, named)) if isinstance(x, Tensor)}
        for place, result in enumerate(tree_leaves(results)):
            if isinstance(result, Tensor) and id(storage := result.untyped_storage()) not in given:
                made[place] = self._numbers[storage] = len(self._memory)
                self._last_use[made[place]] = len(self._calls)
                self._memory.append(weakref.ref(storage))
        if made or written:
            self._calls.append(_Call(op, arguments, made))
        return results

    def _stand_in(self, x: Tensor) -> Tensor | _Temporary:
        if (number := self._numbers.get(x.untyped_storage())) is None:
            return x
        self._last_use[number] = len(self._calls)
        return _Temporary(number, x.dtype, (int(x.storage_offset()), x.shape, x.stride()))

    def replay(self) -> None:
        refuse_in_capture("a replay")
        memory: dict[int, torch.UntypedStorage] = {}
        with torch.inference_mode():
            for index, call in enumerate(self._calls):
                positional, named = tree_map_only(_Temporary, lambda x: x.within(memory), call.arguments)
                results = tree_leaves(call.op(*positional, **named))
                for place, number in call.made.items():
                    fresh, kept = results[place].untyped_storage(), self._memory[number]()
                    memory[number] = fresh if kept is None else kept.copy_(fresh)
                for number in [number for number in memory if self._last_use[number] <= index]:
                    del memory[number]


@contextlib.contextmanager
def graph(npu_graph: NPUGraph, *_: Any, **__: Any) -> Iterator[None]:
    npu_graph.capture_begin()
    try:
        yield
    finally:
        npu_graph.capture_end()
