"""Tensors in the GPU's memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import extra_number
from catlass_ep._base.errors import plain_ort_errors
from catlass_ep._provider.plugin import ep_device

_NVIDIA = 0x10DE


def empty_on_gpu(shape: Sequence[int], dtype: Any) -> ort.OrtValue:
    ep_device(on_gpu=True)
    element = extra_number(np.dtype(dtype)) or dtype
    with plain_ort_errors(f"a tensor of shape {list(shape)}"):
        return ort.OrtValue.ortvalue_from_shape_and_type(list(shape), element, "gpu", 0, _NVIDIA)
