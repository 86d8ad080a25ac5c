"""The back end: runs the provider's matmul, attention and norm nodes through torch_npu."""

import json
import re
from typing import Any

import torch

from catlass_ep import _native
from catlass_ep._base.errors import InputError
from catlass_ep._provider.native_call import NativeCall, RawTensor, array_of
from catlass_ep.ascend._outbound.builders import BUILDERS
from catlass_ep.ascend._outbound.node import Node, Refused, SessionRun
from catlass_ep.ascend._outbound.npu import Npu

# Any other node is no work for a matrix unit, and may stay on the CPU.
_BELONGS_ON_DEVICE = re.compile("Mat[Mm]ul|Gemm|Linear|Attention|Mla|Norm|MoE")


def connect() -> None:
    """Offers the device to the sessions that are created from now on, or says what is missing."""
    npu = Npu.found()

    def build(name: str, attributes: str, inputs: list[RawTensor]) -> tuple[object, str, str, int] | None:
        op_type = name.rpartition(".")[2]
        arrays = list(map(array_of, inputs))
        node = Node(op_type, json.loads(attributes), [dtype for dtype, _, _ in inputs], arrays)
        try:
            if name not in BUILDERS:
                raise Refused("it has no kernel for this op")
            kernel = BUILDERS[name](npu, node)
        except Refused as reason:
            if not _BELONGS_ON_DEVICE.search(op_type):
                return None
            raise InputError(
                f"the Ascend back end cannot run this node, since {reason}. "
                f"A rule such as kernel.op.{op_type}=<kernel> keeps it on the CPU"
            ) from None
        moved = dict.fromkeys(index for index, array in enumerate(arrays) if array is not None)
        # The constants' memory is onnxruntime's, and goes after this call.
        arrays.clear()

        def run(*call: Any) -> None:
            try:
                with torch.no_grad(), npu.as_current():
                    kernel(SessionRun(npu, NativeCall(*call), moved))
            except (ValueError, IndexError, RuntimeError) as error:
                raise InputError(str(error)) from None

        return run, npu.name, node.compute, sum(1 << index for index in node.taken)

    _native.register_ascend(build)
