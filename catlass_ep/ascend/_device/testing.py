"""What scripts import from ``torch_npu.testing``."""

import unittest
from typing import Any

import numpy as np
import torch

from catlass_ep._base.arrays import as_array

_NARROW = ("float16", "bfloat16")


class TestCase(unittest.TestCase):
    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """``prec``, or ``prec16`` for 16-bit floats, bounds either the absolute or the relative differences.

        As in torch_npu, it is also the share of the elements that may pass that bound.
        """
        if isinstance(x, list | tuple) and isinstance(y, list | tuple):
            self.assertEqual(len(x), len(y), message)
            for first, second in zip(x, y, strict=True):
                self.assertRtolEqual(first, second, prec, prec16, auto_trans_dtype, message)
            return
        is_listed = isinstance(x, list | tuple) or isinstance(y, list | tuple)
        x, y = as_array(x), as_array(y)
        if not (auto_trans_dtype or is_listed):
            self.assertEqual(x.dtype, y.dtype, message)
        self.assertEqual(x.shape, y.shape, message)
        allowed = 0 if y.dtype == bool else prec16 if y.dtype.name in _NARROW else prec
        x, y = x.astype(np.float64), y.astype(np.float64)
        self.assertTrue(np.array_equal(np.isnan(x), np.isnan(y)), message or "the NaNs are in other places")
        with np.errstate(invalid="ignore"):
            distance = np.where((x == y) | np.isnan(x), 0, abs(x - y))
            bounds = allowed, allowed * np.nan_to_num(np.maximum(abs(x), abs(y)))
        if (off := min(np.count_nonzero(distance > bound) for bound in bounds)) > allowed * x.size:
            self.fail(message or f"{off} of {x.size} elements differ by more than {allowed}")

    def assertEqual(self, x: Any, y: Any, prec: Any = 1e-5, message: str | None = None) -> None:
        """Tensors and arrays may differ by ``prec``. unittest passes a message in its place."""
        if not isinstance(prec, int | float):
            prec, message = 1e-5, prec
        if isinstance(x, torch.Tensor | np.ndarray) or isinstance(y, torch.Tensor | np.ndarray):
            x, y = (as_array(side).astype(np.complex128) for side in (x, y))
            np.testing.assert_allclose(x, y, rtol=0, atol=prec, err_msg=message or "", strict=True)
        else:
            super().assertEqual(x, y, message)


def run_tests() -> None:
    unittest.main()


def create_common_tensor(item: Any, least: float, most: float, device: Any = "npu") -> tuple[Any, Any]:
    """The same random values on host and device. ``item`` is a NumPy type, a format and a shape."""
    host = torch.from_numpy(np.random.uniform(least, most, item[2]).astype(item[0]))
    return host, host.to(device)
