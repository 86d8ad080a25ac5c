"""A node as its kernel's builder sees it, and one run of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from catlass_ep._base.arrays import Array, as_array
from catlass_ep._provider.native_call import NativeCall, NativeNode
from catlass_ep.ascend._outbound.npu import Npu
from catlass_ep.custom_ops import OPS


class Refused(Exception):
    """Why the back end cannot run a node."""


@dataclass
class Node(NativeNode):
    taken: set[int] = field(default_factory=set)  # the inputs that onnxruntime may release

    @property
    def full_name(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def is_int8_by_token(self) -> bool:
        return self.attributes.get("compute") == "int8_token"

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def has(self, index: int) -> bool:
        return index < len(self.types) and self.types[index] != 0

    def take(self, index: int) -> Any:
        """A constant input's array, valid only while the kernel is built. None if the input is left out."""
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


@dataclass
class Run:
    """A kernel's inputs and results in a step that stays on the device."""

    arrays: list[Array | None]
    tensors: list[Any]
    results: Sequence[Any] = field(default=(), init=False)

    def array(self, index: int) -> Any:
        """An input on the host. None if it is left out, or if only the device has it."""
        return self.arrays[index] if index < len(self.arrays) else None

    def tensor(self, index: int) -> Any:
        """An input on the device. None if it is left out."""
        return self.tensors[index] if index < len(self.tensors) else None

    def give(self, *results: Any) -> None:
        """Sets the outputs in order. None skips one."""
        self.results = results

    def output(self, index: int, shape: Sequence[int]) -> Array:
        raise AssertionError("only a session's outputs are on the host")

    def expect_indices(self, index: int, name: str, count: int) -> None:
        """A device does not check indices. Those on the device come from our kernels, and need no check."""
        found = self.array(index)
        if found is not None and found.size and not 0 <= found.min() <= found.max() < count:
            raise ValueError(f"{name} run from {found.min()} to {found.max()}, but there are {count}")


@dataclass
class SessionRun(Run):
    """Copies inputs to the device, and results back. ``tensors`` keeps the constants between runs."""

    _npu: Npu
    _call: NativeCall
    _constants: set[int]

    def tensor(self, index: int) -> Any:
        array = self.array(index)
        if array is None or index not in self._constants:
            return None if array is None else self._npu.put(array)
        if self.tensors[index] is None:
            self.tensors[index] = self._npu.constant(array)
        return self.tensors[index]

    def output(self, index: int, shape: Sequence[int]) -> Array:
        return self._call.output(index, shape)

    def give(self, *results: Any) -> None:
        for index, result in enumerate(results):
            if result is not None and self._call.wants(index):
                self.output(index, result.shape)[...] = as_array(result)


Kernel = Callable[[Run], None]


def plain_kernel(function: Callable[..., None], **settings: Any) -> Callable[[Npu, Node], Kernel]:
    """The builder of a kernel that prepares nothing. Each run calls ``function(npu, node, run)``."""
    return lambda npu, node: partial(function, npu, node, **settings)


def expect_shape(name: str, found: Sequence[int], needed: Sequence[int]) -> None:
    """torch would broadcast many wrong shapes without an error."""
    if list(found) != list(needed):
        raise ValueError(f"{name} has shape {list(found)}, but needs {list(needed)}")
