"""A tensor on the emulated device wraps one on the host, and each op runs on those."""

import copy
import functools
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from catlass_ep.ascend._device.graph import CAPTURE, refuse_in_capture
from catlass_ep.ascend._device.ledger import LEDGER
from catlass_ep.ascend._limits import check_call

aten = torch.ops.aten
_HOST = torch.device("cpu")
_TAKE_HOST_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NEED_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_BASE_DATA: Any = torch._C.TensorBase.data


def checked_device(device: Any) -> torch.device:
    found = torch.device("npu", device) if isinstance(device, int) else torch.device(device or "npu")
    if found.type != "npu" or found.index:
        raise RuntimeError(f"there is no device {found}; the emulation has one, npu:0")
    return torch.device("npu", 0)


class NpuTensor(Tensor):
    host: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, host: Tensor) -> Self:
        self = Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=torch.device("npu", 0),
        )
        self.host = host
        LEDGER.hold(host.untyped_storage())
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, positional: Any = (), named: Any = None) -> Any:
        return _run(op, positional, named or {})

    # With these two, Module.npu() converts parameters in place, so that tied ones stay tied.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: Any) -> "NpuTensor":
        return NpuTensor(inner["host"])

    @property
    def data(self) -> Tensor:
        return _BASE_DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, other: Tensor) -> None:
        _BASE_DATA.__set__(self, other)
        self.host = other.host  # type: ignore[attr-defined]

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.host.untyped_storage()

    def __deepcopy__(self, memo: dict[int, Any]) -> "NpuTensor":
        twin = NpuTensor(copy.deepcopy(self.host, memo))
        vars(twin).update(vars(self) | {"host": twin.host})
        twin.requires_grad = self.requires_grad
        return twin

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.detach().cpu().numpy() if force else _no_array()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.host!r}"[:-1] + ", device='npu:0')"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __reduce_ex__(self, _: Any) -> Any:
        """As torch stores a device's tensor, so that the file loads without this package."""
        rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
        return rebuild, (self.detach().cpu(), self.dtype, "npu:0", self.requires_grad)


class LoadedStorage(torch.UntypedStorage):
    """What torch.load gets for the device, which has no allocator. It only hands the bytes to a tensor."""

    device = property(lambda _: torch.device("npu", 0))
    host: torch.UntypedStorage

    @classmethod
    def restored(cls, storage: Any, location: str) -> Self | None:
        if not location.startswith("npu"):
            return None
        checked_device(location)
        LEDGER.transferred += storage.nbytes()
        self = cls()
        self.host = storage
        return self


def _no_array() -> None:
    raise TypeError("can't convert npu:0 device type tensor to numpy. Use Tensor.cpu() first.")


@functools.cache
def _traits(op: Any) -> tuple[bool, bool, list[tuple[int, str]]]:
    """Whether it is made of other ops, whether its result's shape needs values, and what it writes to."""
    schema = op._schema
    written = [(i, a.name) for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]
    is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return is_composite and op.namespace == "aten", not _NEED_VALUES.isdisjoint(op.tags), written


def _crosses(op: Any, positional: Any, named: dict[str, Any]) -> bool:
    """Counts what the call moves between host and device, and refuses any other mix of the two."""
    if op.overloadpacket in (aten.copy_, aten._to_copy):
        is_copy = op.overloadpacket is aten.copy_
        source, target = positional[is_copy], named.get("device") or positional[0].device
        moved = [source] if source.device.type != target.type else []
    else:
        tensors = (x for x in tree_leaves((positional, named)) if isinstance(x, Tensor))
        # A single number may stay on the host.
        moved = [x for x in tensors if not isinstance(x, NpuTensor) and x.dim() > 0]
        indices = positional[1] if op.overloadpacket in _TAKE_HOST_INDICES else ()
        if any(all(x is not index for index in indices) for x in moved):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"npu:0 and cpu! (in {op})"
            )
    LEDGER.transferred += sum(x.numel() * x.itemsize for x in moved)
    return bool(moved)


def _run(op: Any, positional: Any, named: dict[str, Any]) -> Any:
    is_composite, needs_values, places = _traits(op)
    if is_composite:
        return op.decompose(*positional, **named)
    if op is aten.index.Tensor:
        needs_values = any(x is not None and x.dtype == torch.bool for x in positional[1])
    if _crosses(op, positional, named) or needs_values:
        refuse_in_capture(str(op))
    if op.namespace == "npu":
        check_call(op, positional, named)
    stays = (device := named.get("device")) is None or device.type == "npu"
    if device is not None and stays:
        checked_device(device)
        named = named | {"device": _HOST}
    given = (positional[i] if i < len(positional) else named.get(name) for i, name in places)
    written = [x for x in tree_leaves(list(given)) if x is not None]
    hosts, named_hosts = tree_map_only((NpuTensor, LoadedStorage), lambda x: x.host, (positional, named))
    if CAPTURE.graph is None:
        results = op(*hosts, **named_hosts)
    else:
        results = CAPTURE.graph.record(op, hosts, named_hosts, list(map(_host_of, written)))
    for x in written:
        if isinstance(x, NpuTensor) and (x.shape, x.stride()) != (x.host.shape, x.host.stride()):
            x.data = NpuTensor(x.host)
    same = {id(_host_of(x)): x for x in written}
    wrapped = lambda host: same[id(host)] if id(host) in same else NpuTensor(host)  # noqa: E731
    return tree_map_only(Tensor, wrapped, results) if stays else results


def _host_of(x: Tensor) -> Tensor:
    return x.host if isinstance(x, NpuTensor) else x


def factories() -> torch.library.Library:
    """The kernels that torch reaches before there is a tensor to ask. All other factories build on them."""
    library = torch.library.Library("aten", "IMPL")
    for op in (aten.empty.memory_format, aten.empty_strided.default):
        library.impl(op, lambda *positional, op=op, **named: _run(op, positional, named), "PrivateUse1")
    library.impl(
        "_copy_from", lambda source, target, *_: _run(aten.copy_.default, (target, source), {}), "PrivateUse1"
    )
    return library
