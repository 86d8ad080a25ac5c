"""What an export of a module mapped, and what it left."""

import ast
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from catlass_ep.custom_ops import DOMAIN

_NO_CONSTANT = "it is no plain product with a constant matrix"
_OTHER_FORM = "it has a form that our op does not take"
_REASONS = {
    "MatMul": _NO_CONSTANT,
    "Gemm": _NO_CONSTANT,
    "Attention": _OTHER_FORM,
    "RMSNormalization": _OTHER_FORM,
    "LayerNormalization": "this provider runs it as it is",
    "Conv": "the CPU provider's is faster than ours",
}


@dataclass(frozen=True)
class Entry:
    module: str  # its path in the exported one
    op: str
    reason: str = ""  # why a node that might have been mapped was left


@dataclass(frozen=True)
class ExportReport:
    """One entry for each node. ``mapping_errors`` are relative, by module, on the example."""

    mapped: list[Entry]
    left: list[Entry]
    mapping_errors: dict[str, float]

    def __str__(self) -> str:
        def counted(entries: Iterable[Entry]) -> str:
            return (
                ", ".join(f"{n} {op}" for op, n in Counter(e.op for e in entries).most_common()) or "nothing"
            )

        lines = [
            f"Mapped to {DOMAIN}: {counted(self.mapped)}",
            f"Left as standard ONNX: {counted(self.left)}",
        ]
        for (op, reason), count in Counter((e.op, e.reason) for e in self.left if e.reason).items():
            first = next(entry.module for entry in self.left if entry.op == op) or "the module itself"
            lines.append(f"  {op} in {first}{f' and {count - 1} more' * (count > 1)}: {reason}")
        if self.mapping_errors:
            name = max(self.mapping_errors, key=self.mapping_errors.__getitem__)
            lines.append(
                f"The largest error of your mappings is {self.mapping_errors[name]:.1e}, in '{name}'"
            )
        return "\n".join(lines)


def module_of(node: ir.Node) -> str:
    # torch lists the modules from the outermost in, and then the node's own name.
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    return str(scopes[-2]) if len(scopes) > 1 else ""


def report_on(graph: ir.Graph, mapping_errors: Mapping[str, float]) -> ExportReport:
    nodes = [node for node in graph.all_nodes() if node.op_type != "Constant"]
    return ExportReport(
        [Entry(module_of(node), node.op_type) for node in nodes if node.domain == DOMAIN],
        [
            Entry(module_of(node), node.op_type, _REASONS.get(node.op_type, ""))
            for node in nodes
            if node.domain != DOMAIN
        ],
        dict(mapping_errors),
    )
