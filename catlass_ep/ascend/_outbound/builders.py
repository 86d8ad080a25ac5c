"""Every op that the back end has a kernel for, and how a session's node gets its kernel."""

import re

import onnx_ir as ir
import torch

from catlass_ep._base.errors import InputError
from catlass_ep._provider.native_call import BuiltKernel, NativeCall, NativeNode
from catlass_ep.ascend._outbound import attention, linear, norms, paged, products
from catlass_ep.ascend._outbound.node import Node, Refused, SessionRun
from catlass_ep.ascend._outbound.npu import Npu

# These kernels never wait for a value from the device, so a step made of them can be captured.
RESIDENT = linear.BUILDERS | products.BUILDERS | paged.BUILDERS | norms.BUILDERS
BUILDERS = RESIDENT | attention.BUILDERS

# Other nodes have no work for a matrix unit, and may stay on the CPU.
_BELONGS_ON_DEVICE = re.compile("Mat[Mm]ul|Gemm|Linear|Attention|Mla|Norm|MoE")
_KEEP_BF16 = ("Attention", "AttentionPost", "GroupQueryAttention", "Matmul")


def _rounding(node: Node) -> str:
    """What the node's record shows as ``compute``. `compare` takes its tolerance from that."""
    if node.is_int8_by_token:
        return "int8_token+fp16"
    return "bf16" if node.op_type in _KEEP_BF16 and node.types[0] == ir.DataType.BFLOAT16 else "fp16"


def session_kernel(native: NativeNode) -> BuiltKernel | None:
    npu = Npu.found()
    node = Node(**vars(native))
    try:
        if node.full_name not in BUILDERS:
            raise Refused("it has no kernel for this op")
        kernel = BUILDERS[node.full_name](npu, node)
    except Refused as reason:
        if not _BELONGS_ON_DEVICE.search(node.op_type):
            return None
        raise InputError(
            f"the Ascend back end cannot run this node, since {reason}. "
            f"A rule such as kernel.op.{node.op_type}=<kernel> keeps it on the CPU"
        ) from None
    constants = {index for index, array in enumerate(node.constants) if array is not None}
    on_device = [None] * len(node.constants)
    # The constants are views of onnxruntime's memory, which may be freed after this call.
    node.constants.clear()

    def run(call: NativeCall) -> None:
        try:
            with torch.no_grad(), npu.as_current():
                kernel(SessionRun(call.inputs, on_device, npu, call, constants))
        except (ValueError, IndexError, RuntimeError) as error:
            raise InputError(str(error)) from None

    return BuiltKernel(run, _rounding(node), npu.name, sorted(node.taken))
