"""The grammar of a whole reply: free reasoning, and then an answer or calls in the model's own form."""

import json
import re
from collections.abc import Mapping
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark, is_lark_syntax

from catlass_ep._base.errors import InputError
from catlass_ep._model.replies.argument_grammar import ArgumentGrammar
from catlass_ep._model.replies.enforceable import enforceable
from catlass_ep._model.replies.formats import CallFormat
from catlass_ep._model.replies.plan import ReplyPlan, Tool
from catlass_ep._model.replies.rules import ANY_TEXT, Rules, expression, without
from catlass_ep._model.replies.writer import call_frame, call_start

# llguidance's defaults refuse an object with 500 optional properties. These allow 4,000.
LIMITS = llguidance.LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
# With free white space, a small model may write nothing else.
_ANSWER_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


def reply_grammar(plan: ReplyPlan, special_ids: Mapping[str, int]) -> str:
    """In llguidance's form. ``special_ids`` is as for ``Rules``."""
    rules = Rules(special_ids)
    start = f"{_reasoning(plan, rules)} ({' | '.join(_endings(plan, rules))})"
    grammars = [{"lark_grammar": rules.text(start)}]
    if plan.has_structured_answer:
        grammars.append({"name": "answer", **_answer_grammar(plan)})
    return json.dumps({"grammars": grammars})


def explained(error: str) -> str:
    """llguidance's message, without the state of its parser or a listing of the grammar."""
    return " ".join(re.split(r"<non-verbose/>|\n *\d+ \| ", error)[0].split())[:400]


def _reasoning(plan: ReplyPlan, rules: Rules) -> str:
    opening = plan.format.reasoning_opening
    closing = plan.format.reasoning_closing
    if opening is None or not plan.may_reason:
        return ""
    thought = rules.followed_by(
        rules.terminal(ANY_TEXT + without(closing.pattern)), closing.text, is_lazy=True
    )
    blank_lines = "" if plan.format.answer_opening else r"/\n{1,2}/?"
    if plan.starts_in_reasoning:
        return f"{thought} {blank_lines}"
    return f"({rules.ahead_of_text(opening.text)} {thought} {blank_lines})?"


def _endings(plan: ReplyPlan, rules: Rules) -> list[str]:
    """What may follow the reasoning."""
    answer_opening = rules.literal(plan.format.answer_opening)
    text = rules.terminal(ANY_TEXT + _without_calls(plan))
    answer = f"{answer_opening} {'@answer' if plan.has_structured_answer else text}"
    if plan.calls is None:
        return [answer]
    may_follow_text = not (plan.must_call or plan.has_structured_answer or plan.format.answer_opening)
    calls = _calls(plan, plan.calls, rules, text if may_follow_text else "")
    return [calls] if plan.must_call else [answer, calls]


def _without_calls(plan: ReplyPlan) -> str:
    """Text must not spell the start of a call, or the reader would find one that no rule has checked."""
    calls = plan.format.calls
    if calls is None or not calls.is_bare:
        return without(calls.opening.pattern) if calls else ""
    bare_call = rf'\s*(?:{calls.opening.pattern})(?s:.*)"(?:parameters|arguments)"(?s:.*)'
    return f" & ~{expression(bare_call)}" if plan.tools else ""


def _calls(plan: ReplyPlan, calls: CallFormat, rules: Rules, text: str) -> str:
    """``text`` is the terminal of free text, if the model may write that in place of a call."""
    start = call_start(calls)
    firsts = []
    others = []
    for name, tool in plan.tools.items():
        head, tail = call_frame(calls, name)
        rest = rules.rule(f"{_arguments(name, tool, calls, rules)} {rules.literal(tail)}")
        others.append(f"{rules.literal(head.removeprefix(start))} {rest}")
        if calls.is_bare:
            # The lexer takes the longest match, and must not commit to a call while this may be an answer.
            firsts.append(f"{rules.ahead_of_text(head) if text else rules.json_literal(head)} {rest}")
    call = rules.rule(" | ".join(others))
    if calls.is_bare:
        first = rules.rule(" | ".join(firsts))
    elif text:
        first = f"{rules.followed_by(text, calls.opening.text + start, is_lazy=True)} {call}"
    else:
        first = f"{rules.literal(calls.opening.text + start)} {call}"
    closing = rules.literal(calls.closing.text)
    if calls.separator is None or not plan.is_parallel:
        return f"{first} {closing}"
    return f"{first} ({rules.literal(calls.separator.text + start)} {call})* {closing}"


def _arguments(name: str, tool: Tool, calls: CallFormat, rules: Rules) -> str:
    try:
        schema = _checked({"type": "object", **tool.schema} if tool.is_strict else {"type": "object"})
        return ArgumentGrammar(rules, calls.syntax, schema).arguments()
    except (InputError, RecursionError) as error:
        raise InputError(f"the parameters of the tool {name!r} cannot be enforced: {error}") from None


def _answer_grammar(plan: ReplyPlan) -> dict[str, Any]:
    try:
        if plan.json_schema is not None:
            return {"json_schema": _checked(plan.json_schema) | _ANSWER_STYLE}
        return {"lark_grammar": _as_lark(plan.grammar or "")}
    except Exception as error:  # llguidance's reader of GBNF raises nothing narrower
        what = "grammar" if plan.json_schema is None else "json_schema"
        raise InputError(f"{what} cannot be used: {explained(str(error))}") from None


def _checked(schema: Mapping[str, Any]) -> dict[str, Any]:
    restated = enforceable(schema)
    try:
        grammar = json.dumps({"grammars": [{"json_schema": restated}]}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    if error_text := llguidance.LLMatcher.validate_grammar(grammar, limits=LIMITS):
        raise InputError(explained(error_text))
    return restated


def _as_lark(grammar: str) -> str:
    if is_lark_syntax(grammar):
        return grammar

    # llguidance's converter spoils these escapes by dropping their leading zeros.
    def character(found: re.Match[str]) -> str:
        digits = found[1] or found[2]
        if digits is None:
            return found[0]
        code = int(digits, 16)
        return rf"\x{code:02x}" if code < 0x80 else chr(code)

    return any_to_lark(re.sub(r"\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})|\\.", character, grammar))
