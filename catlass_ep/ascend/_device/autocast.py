"""``torch.autocast("npu")``: products run in the narrow type, and all else in its operands' own."""

from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_KEY = "AutocastPrivateUse1"
_PRODUCTS = "addmm baddbmm bmm conv1d conv2d conv3d linear matmul mm scaled_dot_product_attention"


def _narrow(x: torch.Tensor) -> torch.Tensor:
    is_eligible = x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype("npu")) if is_eligible else x


def _narrowed(op: Any, *positional: Any, **named: Any) -> Any:
    with torch.autocast("npu", enabled=False):
        positional, named = tree_map_only(torch.Tensor, _narrow, (positional, named))
        return op(*positional, **named)


def libraries() -> list[torch.library.Library]:
    products, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    for name in _PRODUCTS.split():
        products.impl(name, partial(_narrowed, getattr(torch.ops.aten, name).default), _KEY)
    return [products, others]
