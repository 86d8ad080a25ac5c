"""Every ``ai.catlass`` operator as a function on NumPy arrays, run by the native kernels.

A function takes the operator's inputs and attributes by the names in docs/operators.md, and ``options`` such
as ``{"isa": "avx2", "threads": 1}``. Contiguous inputs are read in place. bfloat16 and fp8 are ml_dtypes'
types.
"""

import inspect
from collections.abc import Callable
from typing import Any

from catlass_ep._provider.direct import bind, call
from catlass_ep._provider.options import Options
from catlass_ep.custom_ops import OPS
from catlass_ep.custom_ops._definition import Op


def _function(op: Op) -> Callable[..., Any]:
    def function(*inputs: Any, options: Options | None = None, **named: Any) -> Any:
        outputs = call(op, *bind(op, inputs, named), options)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    options = inspect.Parameter("options", inspect.Parameter.KEYWORD_ONLY, default=None)
    return op.describe(function, options)


__all__ = sorted(op.function_name for op in OPS.values())
globals().update({op.function_name: _function(op) for op in OPS.values()})


def __getattr__(name: str) -> Callable[..., Any]:
    raise AttributeError(f"{__name__} has no {name!r}; it has {', '.join(__all__)}")
