"""A store that leaves weights in the files that they came from."""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from catlass_ep._base.arrays import Array
from catlass_ep.export._output.store import ModelStore


class LinkingStore(ModelStore):
    """An array that lies in one of the ``mapped`` files is only referred to. All others are stored as usual.

    onnxruntime takes no absolute names of files, so they start from ``root``, which must contain ``path``.
    """

    def __init__(self, path: Path, root: Path, mapped: Mapping[Path, Array]) -> None:
        super().__init__(path, root)
        self._mapped = {file.resolve(): content for file, content in mapped.items()}

    def can_link(self, file: Path) -> bool:
        """Not a file on another of Windows' drives, or with a name that is no text."""
        return file.resolve().is_relative_to(self._root) and str(file.resolve()).isprintable()

    def tensor(self, name: str, array: Array) -> ir.TensorProtocol:
        for file, content in self._mapped.items():
            offset = array.ctypes.data - content.ctypes.data
            if 0 <= offset < content.nbytes and array.flags.c_contiguous and self.can_link(file):
                location = file.relative_to(self._root).as_posix()
                dtype = ir.DataType.from_numpy(array.dtype)
                shape = ir.Shape(array.shape)
                return ir.ExternalTensor(
                    location, offset, array.nbytes, dtype, shape=shape, name=name, base_dir=self._root
                )
        return super().tensor(name, array)

    def _holds(self, tensor: ir.TensorProtocol) -> bool:
        return isinstance(tensor, ir.ExternalTensor)
