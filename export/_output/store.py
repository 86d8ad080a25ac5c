"""Writes a model's files, streaming the weights out as they are made."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import xxhash

from catlass_ep._base.data_hash import DATA_HASH_KEY, DATA_HEADER, describe_data
from catlass_ep._model.folder import PORTABLE_PRODUCER, PRODUCER
from catlass_ep._provider.version import FORMAT_KEY, FORMAT_VERSION, __version__
from catlass_ep.custom_ops import attach_bodies

# Smaller tensors stay in the graph, where onnxruntime's shape inference can read them.
_EXTERNAL_BYTES = 1024
# onnxruntime maps each tensor, so each starts where a vector load is aligned.
_ALIGNMENT = 64


class _Stored(ir.ExternalTensor):
    def numpy(self) -> npt.NDArray[Any]:
        """A copy, since Windows neither moves nor deletes a file while an array maps it."""
        array = super().numpy().copy()
        self.release()
        return array


class ModelStore:
    """``path`` and, beside it, ``path.data``. The graph names that from ``root``, or from its own folder."""

    def __init__(self, path: Path, root: Path | None = None) -> None:
        self._path = path
        self._root = root or path.parent
        self._data = path.with_name(f"{path.name}.data")
        self._location = self._data.relative_to(self._root).as_posix()
        self._data.write_bytes(DATA_HEADER)
        self._digest = xxhash.xxh3_64(DATA_HEADER)
        self._tensors: list[ir.ExternalTensor] = []
        # Several graphs may share a constant, which is written only once.
        self._written: dict[ir.TensorProtocol, ir.TensorProtocol] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        for tensor in self._tensors:
            tensor.release()

    def tensor(self, name: str, array: npt.NDArray[Any]) -> ir.TensorProtocol:
        tensor = ir.Tensor(np.asarray(array, order="C"), name=name)
        if array.nbytes < _EXTERNAL_BYTES:
            return tensor
        # Open only for now, since on Windows onnxruntime cannot read a file that is open for writing.
        with self._data.open("ab") as file:
            padding = bytes(-file.tell() % _ALIGNMENT)
            offset = file.tell() + len(padding)
            for part in (padding, tensor.numpy().reshape(-1).view(np.uint8).data):
                file.write(part)
                self._digest.update(part)
        stored = _Stored(
            self._location,
            offset,
            array.nbytes,
            tensor.dtype,
            shape=tensor.shape,
            name=name,
            base_dir=self._root,
        )
        self._tensors.append(stored)
        return stored

    def store_constants(self, model: ir.Model) -> None:
        for graph in model.graphs():
            for name, value in graph.initializers.items():
                constant = value.const_value
                assert constant is not None
                if not self._holds(constant):
                    if constant not in self._written:
                        self._written[constant] = self.tensor(name, constant.numpy())
                    value.const_value = self._written[constant]

    def save(self, model: ir.Model, file: str = "", *, portable: bool = False) -> None:
        """With a ``file``, as a further graph beside the first, on the same data."""
        self.store_constants(model)
        attach_bodies(model)
        model.producer_name = PORTABLE_PRODUCER if portable else PRODUCER
        model.producer_version = __version__
        model.metadata_props[FORMAT_KEY] = str(FORMAT_VERSION)
        model.metadata_props[DATA_HASH_KEY] = describe_data(
            self._data.name, self._data.stat().st_size, self._digest.hexdigest()
        )
        self._path.with_name(file or self._path.name).write_bytes(ir.to_proto(model).SerializeToString())

    def _holds(self, tensor: ir.TensorProtocol) -> bool:
        return isinstance(tensor, ir.ExternalTensor) and Path(tensor.path) == self._data


def stored_bytes(size: int) -> int:
    """What a tensor takes in the data file."""
    return size + -size % _ALIGNMENT if size >= _EXTERNAL_BYTES else 0


def add_initializer(graph: ir.Graph, tensor: ir.TensorProtocol) -> ir.Value:
    value = ir.val(tensor.name, const_value=tensor)
    graph.register_initializer(value)
    return value
