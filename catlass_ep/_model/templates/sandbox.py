"""Renders a chat template, which is untrusted code, in Jinja's sandbox with limits on time and memory."""

import itertools
import json
from collections.abc import Sized
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MOST_STEPS = 1_000_000
# The name of the step counter and of the filter that increments it. The space hides both from templates.
_STEP = "one step"
_MOST_ITEMS = 64 << 20
_MOST_BITS = 1 << 16


class TooManyStepsError(jinja2.TemplateError):
    pass


class _Sandbox(ImmutableSandboxedEnvironment):
    # A single such operation, as in 9 ** 9 ** 9, could take hours or all memory, so check its size first.
    intercepted_binops = frozenset(["*", "**", "+"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            is_large = bits > _MOST_BITS
        else:
            items = _size(left) * _size(right) if operator == "*" else _size(left) + _size(right)
            is_large = items > _MOST_ITEMS
        if is_large:
            _refuse(f"the result of a {operator} is too large")
        return super().call_binop(context, operator, left, right)


def _size(operand: Any) -> int:
    return operand if isinstance(operand, int) else len(operand) if isinstance(operand, Sized) else 0


class _Generation(Extension):
    """transformers' ``{% generation %}`` block marks the assistant's text for training. We just render it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def compile_template(source: str) -> jinja2.Template:
    """Compiles with the same Jinja settings, filters and functions as transformers does."""
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    environment.filters["tojson"] = lambda value, **style: json.dumps(
        value, **{"ensure_ascii": False, **style}
    )
    environment.globals.update(
        raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    environment.filters[_STEP] = _count_step
    # Jinja's sandbox has no time limit, so make every loop and macro count its runs.
    tree = environment.parse(source)
    step = nodes.Filter(nodes.Const(True), _STEP, [], [], None, None)
    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block))):
        node.body.insert(0, nodes.ExprStmt(step))  # type: ignore[attr-defined]
        if isinstance(node, nodes.For) and node.test:
            node.test = nodes.And(step, node.test)
    return environment.from_string(tree.set_environment(environment).set_lineno(1))  # type: ignore[arg-type]


@jinja2.pass_context
def _count_step(context: Any, value: bool) -> bool:
    if next(context[_STEP]) > _MOST_STEPS:
        raise TooManyStepsError(f"it has not ended after {_MOST_STEPS:,} steps")
    return value


def render(template: jinja2.Template, variables: dict[str, Any]) -> str:
    return template.render(variables | {_STEP: itertools.count()})


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
