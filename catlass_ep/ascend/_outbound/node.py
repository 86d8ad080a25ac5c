"""A node as its kernel's builder sees it, and one run of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from catlass_ep._base.arrays import Array, as_array
from catlass_ep._provider.native_call import NativeCall
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.custom_ops import OPS


class Refused(Exception):
    """Why the back end cannot run a node."""


@dataclass
class Node:
    op_type: str
    attributes: dict[str, Any]
    types: list[int]  # ONNX's numbers, and 0 for an input that is left out
    constants: list[Array | None]
    taken: set[int] = field(default_factory=set)  # the inputs that onnxruntime may release
    compute: str = "fp16"

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def has(self, index: int) -> bool:
        return index < len(self.types) and self.types[index] != 0

    def take(self, index: int) -> Any:
        """A constant's array, which lasts only while the kernel is built. None if it is left out."""
        if not self.has(index):
            return None
        if self.constants[index] is None:
            raise Refused(f"its input {index} is a weight, but no constant")
        self.taken.add(index)
        return self.constants[index]

    def refuse_all_but(self, inputs: str, attributes: str) -> None:
        """For our own ops: any other input must be left out, and any other attribute at its default."""
        op = OPS[self.op_type]
        for index, port in enumerate(op.inputs):
            if self.has(index) and port.name not in inputs.split():
                raise Refused(f"it has the input {port.name}")
        for attribute in op.attributes:
            value = self[attribute.name]
            is_default = (tuple(value) if isinstance(value, list) else value) == attribute.default
            if not is_default and attribute.name not in (*attributes.split(), "variant"):
                raise Refused(f"its {attribute.name} is {value!r}")


class Run(ABC):
    """A kernel's inputs and outputs, which are either in a session's memory or on the device."""

    @abstractmethod
    def array(self, index: int) -> Any:
        """None if the input is left out, or if only the device has it."""

    @abstractmethod
    def tensor(self, index: int) -> Any: ...

    @abstractmethod
    def give(self, *results: Any) -> None:
        """None skips an output."""

    def output(self, index: int, shape: Sequence[int]) -> Array:
        """Memory on the host, for the kernels that never run resident."""
        raise NotImplementedError

    def expect_indices(self, index: int, name: str, count: int) -> None:
        """A device does not check them. Those that only it has come from our own kernels."""
        if (
            (found := self.array(index)) is not None
            and found.size
            and not 0 <= found.min() <= found.max() < count
        ):
            raise ValueError(f"{name} run from {found.min()} to {found.max()}, but there are {count}")


class SessionRun(Run):
    """Copies inputs to the device, and results back."""

    def __init__(self, npu: Npu, call: NativeCall, moved: dict[int, Any]) -> None:
        """``moved`` has a key for each constant, and keeps its copy on the device between runs."""
        self._npu, self._call, self._moved = npu, call, moved

    def array(self, index: int) -> Any:
        return self._call.inputs[index] if index < len(self._call.inputs) else None

    def tensor(self, index: int) -> Any:
        if (array := self.array(index)) is None or index not in self._moved:
            return None if array is None else self._npu.put(array)
        if self._moved[index] is None:
            self._moved[index] = self._npu.constant(array)
        return self._moved[index]

    def output(self, index: int, shape: Sequence[int]) -> Array:
        return self._call.output(index, shape)

    def give(self, *results: Any) -> None:
        for index, result in enumerate(results):
            if result is not None and self._call.wants(index):
                self.output(index, result.shape)[...] = as_array(result)


Kernel = Callable[[Run], None]


def expect_shape(name: str, found: Sequence[int], needed: Sequence[int]) -> None:
    """torch would broadcast many a wrong shape."""
    if list(found) != list(needed):
        raise ValueError(f"{name} has shape {list(found)}, but needs {list(needed)}")
