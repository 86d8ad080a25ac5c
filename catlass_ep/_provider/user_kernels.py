"""Python functions as kernels."""

import copy
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from catlass_ep import _native
from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._provider.native_call import BuiltKernel, NativeCall, native_builder
from catlass_ep._provider.plugin import describe


def register_kernel(op: str, name: str, function: Callable[..., Any]) -> None:
    """Makes ``function`` a kernel that the options ``kernel.op.*`` and ``kernel.node.*`` can select.

    It is called as ``function(*inputs, **attributes)``: NumPy copies of the node's inputs, with None
    for those left out, and every attribute, defaults included. It returns an array, or a tuple of them, which
    are cast to the node's output types. Registering a name again affects only later sessions.
    """
    built_in = {entry["type"]: [kernel["name"] for kernel in entry["kernels"]] for entry in describe()["ops"]}
    check_choice("op", op, built_in)
    if not re.fullmatch(r"\w+", name, re.ASCII):
        raise InputError(f"the kernel's name is {name!r}, but may hold only letters, digits and underscores")
    if name in (*built_in[op], "cpu_ep"):
        raise InputError(f"'{name}' is a built-in kernel of {op}; choose another name")
    if not callable(function):
        raise InputError(f"the kernel '{name}' is a {type(function).__name__}, but must be a function")

    def run(attributes: dict[str, Any], call: NativeCall) -> None:
        # Copies, so that a kernel which keeps one cannot later read memory that onnxruntime has freed.
        inputs = [None if x is None else x.copy() for x in call.inputs]
        result = function(*inputs, **copy.deepcopy(attributes))
        results = result if isinstance(result, tuple | list) else [result]
        for index in filter(call.wants, range(len(call.output_types))):
            if index >= len(results) or not isinstance(results[index], np.ndarray | np.generic):
                raise TypeError(f"the kernel '{name}' returned no array for output {index}")
            call.output(index, results[index].shape)[...] = results[index]

    builder = native_builder(lambda node: BuiltKernel(partial(run, node.attributes), "user"))
    _native.register_kernel(op, name, builder)
