"""The modules ``torch_npu`` and ``torch_catlass``, as emulation provides them."""

import importlib.machinery
import sys
from types import ModuleType
from typing import Any

import torch

from catlass_ep._base.errors import InputError
from catlass_ep.ascend._device import testing
from catlass_ep.ascend._schemas import TYPE_NUMBERS
from catlass_ep.ascend._table import TABLE
from catlass_ep.torch import basic_matmul, conv_bias, grouped_matmul, optimized_matmul


def _provide(name: str, **members: Any) -> ModuleType:
    def missing(member: str) -> Any:
        message = f"catlass_ep's stand-in for {name} has no {member}; it has {', '.join(members)}"

        def refuse(*_: Any, **__: Any) -> None:
            raise InputError(message)

        # Libraries such as transformers import ops that they may never call.
        if member.startswith("npu_"):
            return refuse
        raise AttributeError(message)

    module = sys.modules[name] = ModuleType(name, f"catlass_ep's stand-in for {name}, which runs on the CPU.")
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
    vars(module).update(members, __getattr__=missing, __path__=[])
    return module


def provide_torch_npu(runtime: ModuleType) -> None:
    cases = {"TestCase": testing.TestCase, "run_tests": testing.run_tests}
    tests = _provide(
        "torch_npu.testing",
        testcase=_provide("torch_npu.testing.testcase", **cases),
        common_utils=_provide(
            "torch_npu.testing.common_utils", create_common_tensor=testing.create_common_tensor
        ),
        **cases,
    )
    ops = {name: getattr(torch.ops.npu, name) for name in TABLE}
    _provide("torch_npu", **ops, **TYPE_NUMBERS, npu=runtime, testing=tests, __version__="2.13.0")
    sys.modules["torch_npu.npu"] = runtime


def provide_torch_catlass() -> None:
    functions = (basic_matmul, optimized_matmul, grouped_matmul, conv_bias)
    _provide("torch_catlass", **{function.__name__: function for function in functions})
