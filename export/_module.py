"""Exports any torch module."""

import os
from pathlib import Path
from typing import Any

import onnx_ir as ir

from catlass_ep._errors import InputError
from catlass_ep.custom_ops._definition import IR_VERSION, OPSETS
from catlass_ep.export._passes import map_to_our_ops
from catlass_ep.export._quantize import weight_bits
from catlass_ep.export._staging import staged
from catlass_ep.export._store import ModelStore


def export(
    module: Any,
    example_args: Any,
    path: str | os.PathLike[str],
    quant: str = "w4a8",
    dynamic_shapes: Any = None,
) -> Path:
    """Exports a torch module to ``path``, with its weights in ``path.data``, and returns the path.

    Linear layers, RMS norms, ``scaled_dot_product_attention`` and gated activations become ``ai.catlass``
    operators; the rest stays standard ONNX. ``example_args`` and ``dynamic_shapes`` are ``torch.export``'s.
    """
    bits = weight_bits(quant)
    model = _trace(module, example_args, dynamic_shapes)
    map_to_our_ops(model, bits)
    model.ir_version = max(model.ir_version, IR_VERSION)
    path = Path(path)
    with staged(path.parent, path.name) as work, ModelStore(work / path.name) as store:
        for graph in model.graphs():
            for name, value in graph.initializers.items():
                assert value.const_value is not None
                value.const_value = store.tensor(name, value.const_value.numpy())
        store.save(model)
    return path


def _trace(module: Any, example_args: Any, dynamic_shapes: Any) -> ir.Model:
    try:
        import onnxscript  # noqa: F401
        import torch
    except ImportError as error:
        raise InputError(f"exporting a torch module needs {error.name}: install catlass-ep[export]") from None
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"the module is a {type(module).__name__}, but must be a torch.nn.Module")
    arguments = tuple(example_args) if isinstance(example_args, tuple | list) else (example_args,)
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            program = torch.export.export(module, arguments, dynamic_shapes=dynamic_shapes)
        exported = torch.onnx.export(
            program, dynamic_shapes=dynamic_shapes, opset_version=OPSETS[""], verbose=False
        )
    finally:
        for part, training in modes.items():
            part.training = training
    assert exported is not None
    return exported.model
