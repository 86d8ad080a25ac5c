"""The back end ``ascend``. Its methods import what they need, because torch must be loaded with care."""

from catlass_ep._engine.runners import DeviceBinder, Runner
from catlass_ep._provider.native_call import BuiltKernel, NativeNode
from catlass_ep.ascend._emulation import import_torch


class Ascend:
    def connect(self) -> None:
        import_torch()
        from catlass_ep.ascend._outbound.npu import Npu

        Npu.found()

    def build_kernel(self, node: NativeNode) -> BuiltKernel | None:
        from catlass_ep.ascend._outbound.builders import session_kernel

        return session_kernel(node)

    def device_binder(self, runner: Runner) -> DeviceBinder | None:
        from catlass_ep.ascend._outbound.resident import binder_for

        return binder_for(runner)


BACKEND = Ascend()
