"""Exports any torch module."""

import copy
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep.custom_ops._definition import IR_VERSION, OPSETS, Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE
from catlass_ep.export._graph.weights import weights_of
from catlass_ep.export._modules.passes import mapping_passes
from catlass_ep.export._modules.report import ExportReport, module_of, report_on
from catlass_ep.export._modules.user_mappings import Mappings, UserMappings, arrays_in
from catlass_ep.export._output.staging import staged
from catlass_ep.export._output.store import ModelStore
from catlass_ep.export._quantize.passes import quantize_weights
from catlass_ep.export._quantize.schemes import scheme_of
from catlass_ep.export._verify.verifier import Pass, Verifier


def export(
    module: Any,
    example_args: Any,
    path: str | os.PathLike[str],
    quant: str = "w4a8",
    dynamic_shapes: Any = None,
    *,
    mappings: Mappings | None = None,
    report: Callable[[ExportReport], object] | None = None,
    verify_options: Mapping[str, Any] | None = None,
) -> Path:
    """Exports a torch module to ``path``, with its weights in ``path.data``, and returns the path.

    Linear layers, RMS norms, ``scaled_dot_product_attention`` and gated activations become ``ai.catlass``
    operators; the rest stays standard ONNX. ``example_args`` and ``dynamic_shapes`` are ``torch.export``'s,
    and ``verify_options`` are those of ``set_verify_options``.

    ``mappings`` gives module classes functions ``(module, *inputs)`` that call ``catlass_ep.torch`` in their
    place. What was mapped and left goes to stderr, or to the function ``report``.
    """
    scheme, verifier = scheme_of(quant), Verifier(verify_options)
    arguments = tuple(example_args) if isinstance(example_args, tuple | list) else (example_args,)
    _require_module(module)
    user = UserMappings(module, mappings)
    model, outputs = _trace(module, user, arguments, dynamic_shapes, verifier.enabled)
    model.ir_version = max(model.ir_version, IR_VERSION)
    feeds = {}
    if verifier.enabled:
        feeds = {str(v.name): x for v, x in zip(model.graph.inputs, arrays_in(arguments), strict=True)}
    path = Path(path)
    with staged(path.parent, path.name) as work, ModelStore(work / path.name) as store:
        passes = mapping_passes(model.graph)
        if scheme:
            # A module that calls our ops itself has chosen their formats, unless a mapping made the call.
            kept = {w for node in model.graph if not _takes_scheme(node, user) for w in weights_of(node)}
            passes.append(
                Pass("quantize", lambda m: quantize_weights(m, store, scheme, kept=kept), weight_slack=0)
            )
        verifier.run(model, passes, feeds, work, outputs)
        store.save(model)
    (report or (lambda found: note(str(found))))(report_on(model.graph, user.errors))
    return path


def _takes_scheme(node: ir.Node, user: UserMappings) -> bool:
    return user.covers(module_of(node)) and node.attributes.get_int("block_size", BLOCK_SIZE) == BLOCK_SIZE


def _require_module(module: Any) -> None:
    try:
        import onnxscript  # noqa: F401
        import torch
    except ImportError as error:
        raise InputError(f"exporting a torch module needs {error.name}: install catlass-ep[export]") from None
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"the module is a {type(module).__name__}, but must be a torch.nn.Module")


def _called(program: Any) -> set[Any]:
    return {node.target for graph in program.graph_module.modules() for node in graph.graph.nodes}


def _custom_op_forms(program: Any) -> dict[Any, Any]:
    """The ONNX form of each of our custom ops that the program calls."""
    known = getattr(sys.modules.get("catlass_ep.torch._ops"), "ONNX_FORMS", {})
    return {op: known[op] for op in _called(program) if op in known}


def _trace(
    module: Any, user: UserMappings, arguments: tuple[Any, ...], dynamic_shapes: Any, with_outputs: bool
) -> tuple[ir.Model, list[Array] | None]:
    """The graph and, if asked for, the module's own outputs, unless halves or our own kernels round them."""
    import torch

    tensors = [*module.parameters(), *arguments]
    is_half = any(getattr(tensor, "dtype", None) in (torch.float16, torch.bfloat16) for tensor in tensors)
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            user.check(arguments)
            with user.applied():
                program = torch.export.export(module, arguments, dynamic_shapes=dynamic_shapes)
            if npu_ops := [op for op in _called(program) if getattr(op, "namespace", "") == "npu"]:
                from catlass_ep.ascend._inbound import exporting

                program = exporting.lowered(program, npu_ops, arguments)
            forms = _custom_op_forms(program)
            is_exact = not is_half and not forms
            outputs = arrays_in(module(*copy.deepcopy(arguments))) if with_outputs and is_exact else None
        program = program.run_decompositions(forms) if forms else program
        exported = torch.onnx.export(
            program, dynamic_shapes=dynamic_shapes, opset_version=OPSETS[""], verbose=False
        )
    finally:
        for part, training in modes.items():
            part.training = training
    assert exported is not None
    if npu_ops:
        exporting.name_assertions(exported.model.graph)
    return exported.model, outputs
