"""Prints the operator reference, docs/operators.md."""

from collections.abc import Iterable

from catlass_ep.custom_ops._definition import DOMAIN, OPS, Op, Port

_INTRODUCTION = f"""\
# Operators

<!-- Generated from custom_ops/ by `make docs`. -->

These are the operators of the domain `{DOMAIN}`, version 1. Inputs are listed in order, and `?` marks an
optional input or output. Each has a NumPy reference in `catlass_ep.custom_ops`, named in snake case, and a
[function](calling.md) of that name for arrays and for tensors. A tensor may have up to 8 axes, and a matrix
up to 2^30 rows and columns. [Formats](formats.md) describes the number formats, layouts and groups.
"""


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def _ports(title: str, ports: list[Port]) -> str:
    rows = (
        [f"`{p.name}`{'?' * p.optional}", ", ".join(p.types), p.shape.replace("*", "\\*"), p.doc]
        for p in ports
    )
    return _table([title, "Type", "Shape", "Meaning"], rows)


def _default(value: object) -> str:
    return "required" if value is None else "empty" if value in ("", ()) else f"`{value}`"


def _section(op: Op) -> str:
    attributes = (
        [f"`{a.name}`", "ints" if a.type is tuple else a.type.__name__, _default(a.default), a.doc]
        for a in op.attributes
    )
    tables = [
        _ports("Input", op.inputs),
        _ports("Output", op.outputs),
        _table(["Attribute", "Type", "Default", "Meaning"], attributes),
    ]
    return f"## {op.name}\n\n{op.doc}\n\n" + "\n".join(tables)


def reference_page() -> str:
    return "\n".join([_INTRODUCTION, *(_section(OPS[name]) for name in sorted(OPS))])


if __name__ == "__main__":
    print(reference_page(), end="")
