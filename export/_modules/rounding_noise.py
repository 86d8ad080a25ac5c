"""Measures how much of a mapping's error its own quantization explains.

Rounding moves a value by up to half a step, with a variance of a twelfth of the step's square. Moving one
code in twelve by a whole step has the same variance, and can be done without the original values.
"""

import re
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from catlass_ep._base.arrays import Array, as_array
from catlass_ep.custom_ops._formats.format import pack, unpack
from catlass_ep.custom_ops._formats.rotated import SUB_BLOCK, Rotated
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.torch._ops import tensor_of

# The arguments of our ops and of torch_npu's that may hold quantized codes.
_CODES = re.compile(r"weight(_\d)?|a|b|values|w|w_uv|w_o|x|x1|x2")
_SHARE = 1 / 12


class WithoutActivationRounding(TorchDispatchMode):
    """Our ops compute in fp32. With ``adds_noise``, their codes also move as a second rounding would."""

    def __init__(self, adds_noise: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._random = np.random.default_rng(0) if adds_noise else None
        self.has_moved_codes = False

    def __torch_dispatch__(self, op: Any, _: Any, positional: Any = (), named: Any = None) -> Any:
        if op.namespace not in ("catlass", "npu"):
            return op(*positional, **(named or {}))
        names = [argument.name for argument in op._schema.arguments]
        arguments = dict(zip(names, positional, strict=False)) | (named or {})
        if "compute" in arguments:
            arguments["compute"] = "fp32"
        for name in filter(_CODES.fullmatch, list(arguments) if self._random else []):
            given = arguments[name]
            if isinstance(given, list):
                arguments[name] = [self._moved(tensor, name, arguments) for tensor in given]
            elif given is not None:
                arguments[name] = self._moved(given, name, arguments)
        return op(**arguments)

    def _moved(self, tensor: torch.Tensor, name: str, arguments: dict[str, Any]) -> torch.Tensor:
        values = np.ascontiguousarray(as_array(tensor))
        if values.itemsize > 1 and values.dtype != np.int32:
            return tensor
        # Codes in a uint8 or an int32 are packed.
        bits = 4 if values.dtype in (np.uint8, np.int32) else 8
        if "block_size" in arguments and name.startswith("weight"):
            scales = as_array(arguments[name.replace("weight", "scales")])
            rows = values.reshape(-1, *values.shape[-2:])
            form = Weight(rows, scales).format(arguments["block_size"])
            if isinstance(form, Rotated):
                codes, sub_scales = form.codes(rows)
                levels = form.levels()[self._flipped(codes)].reshape(len(rows), -1, SUB_BLOCK)
                return tensor_of(form.store(levels, sub_scales).reshape(values.shape))
            bits = form.bits
        moved = pack(self._flipped(unpack(values.view(np.uint8), bits)), bits).view(values.dtype)
        # The neighbour of fp8's largest code is NaN.
        return tensor_of(np.where(np.isfinite(moved), moved, values))

    def _flipped(self, codes: Array) -> Array:
        """In every format, codes that differ in the lowest bit alone are neighbours."""
        assert self._random is not None
        self.has_moved_codes = True
        return np.asarray(codes ^ (self._random.random(codes.shape, np.float32) < _SHARE))
