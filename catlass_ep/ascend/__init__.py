"""Huawei Ascend: torch_npu calls on our kernels, and our nodes on torch_npu. See docs/ascend.md.

Importing this package loads neither torch nor torch_npu.
"""

from catlass_ep.ascend._emulation import emulate

__all__ = ["emulate"]
