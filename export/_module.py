"""Exports any torch module."""

import copy
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from catlass_ep._arrays import as_array
from catlass_ep._errors import InputError
from catlass_ep.custom_ops._definition import IR_VERSION, OPSETS, Array
from catlass_ep.export._passes import mapping_passes
from catlass_ep.export._quantize import scheme_of
from catlass_ep.export._staging import staged
from catlass_ep.export._store import ModelStore
from catlass_ep.export._verify import Pass, Verifier
from catlass_ep.export._weights import all_weights, quantize_weights


def export(
    module: Any,
    example_args: Any,
    path: str | os.PathLike[str],
    quant: str = "w4a8",
    dynamic_shapes: Any = None,
    *,
    verify_options: Mapping[str, Any] | None = None,
) -> Path:
    """Exports a torch module to ``path``, with its weights in ``path.data``, and returns the path.

    Linear layers, RMS norms, ``scaled_dot_product_attention`` and gated activations become ``ai.catlass``
    operators; the rest stays standard ONNX. ``example_args`` and ``dynamic_shapes`` are ``torch.export``'s,
    and ``verify_options`` are those of ``set_verify_options``.
    """
    scheme, verifier = scheme_of(quant), Verifier(verify_options)
    arguments = tuple(example_args) if isinstance(example_args, tuple | list) else (example_args,)
    model, outputs = _trace(module, arguments, dynamic_shapes, verifier.enabled)
    model.ir_version = max(model.ir_version, IR_VERSION)
    feeds = {}
    if verifier.enabled:
        feeds = {str(v.name): x for v, x in zip(model.graph.inputs, _arrays_in(arguments), strict=True)}
    path = Path(path)
    with staged(path.parent, path.name) as work, ModelStore(work / path.name) as store:
        passes = mapping_passes(model.graph)
        if scheme:
            # A module that calls our ops itself has chosen their formats.
            kept = all_weights(model.graph)
            passes.append(
                Pass("quantize", lambda m: quantize_weights(m, store, scheme, kept=kept), weight_slack=0)
            )
        verifier.run(model, passes, feeds, work, outputs)
        store.save(model)
    return path


def _arrays_in(nested: Any) -> list[Array]:
    import torch
    from torch.utils._pytree import tree_leaves

    return [as_array(leaf) for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def _custom_op_forms(program: Any) -> dict[Any, Any]:
    """The ONNX form of each of our custom ops that the program calls."""
    known = getattr(sys.modules.get("catlass_ep.torch._ops"), "ONNX_FORMS", {})
    called = {node.target for graph in program.graph_module.modules() for node in graph.graph.nodes}
    return {op: form for op, form in known.items() if op in called}


def _trace(
    module: Any, arguments: tuple[Any, ...], dynamic_shapes: Any, with_outputs: bool
) -> tuple[ir.Model, list[Array] | None]:
    """The graph and, if asked for, the module's own outputs, unless halves or our own kernels round them."""
    try:
        import onnxscript  # noqa: F401
        import torch
    except ImportError as error:
        raise InputError(f"exporting a torch module needs {error.name}: install catlass-ep[export]") from None
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"the module is a {type(module).__name__}, but must be a torch.nn.Module")
    tensors = [*module.parameters(), *arguments]
    is_half = any(getattr(tensor, "dtype", None) in (torch.float16, torch.bfloat16) for tensor in tensors)
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            program = torch.export.export(module, arguments, dynamic_shapes=dynamic_shapes)
            forms = _custom_op_forms(program)
            is_exact = not is_half and not forms
            outputs = _arrays_in(module(*copy.deepcopy(arguments))) if with_outputs and is_exact else None
        program = program.run_decompositions(forms) if forms else program
        exported = torch.onnx.export(
            program, dynamic_shapes=dynamic_shapes, opset_version=OPSETS[""], verbose=False
        )
    finally:
        for part, training in modes.items():
            part.training = training
    assert exported is not None
    return exported.model, outputs
