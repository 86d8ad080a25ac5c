"""Every node that the back end has a kernel for."""

from collections.abc import Callable

from catlass_ep.ascend._outbound import attention, linear, norms, paged, products
from catlass_ep.ascend._outbound.node import Kernel, Node
from catlass_ep.ascend._outbound.npu import Npu

Builders = dict[str, Callable[[Npu, Node], Kernel]]

# Their kernels need no value that only the device has, so a step of them can be captured.
RESIDENT: Builders = linear.BUILDERS | products.BUILDERS | paged.BUILDERS | norms.BUILDERS
BUILDERS: Builders = RESIDENT | attention.BUILDERS
