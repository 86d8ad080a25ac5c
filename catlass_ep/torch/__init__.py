"""Every ``ai.catlass`` operator as a function on torch tensors, and the functions of ``torch_catlass``.

Each runs the custom op ``torch.ops.catlass.<name>``, which reads contiguous CPU tensors in place. They have
no gradients. ``catlass_ep.export.export`` turns each call into one ONNX node.
"""

from collections.abc import Callable
from typing import Any

from catlass_ep.torch._catlass import basic_matmul, conv_bias, grouped_matmul, optimized_matmul
from catlass_ep.torch._ops import FUNCTIONS

__all__ = ["basic_matmul", "conv_bias", "grouped_matmul", "optimized_matmul"]
__all__ += sorted(FUNCTIONS)
globals().update(FUNCTIONS)


def __getattr__(name: str) -> Callable[..., Any]:
    raise AttributeError(f"{__name__} has no {name!r}; it has {', '.join(__all__)}")
