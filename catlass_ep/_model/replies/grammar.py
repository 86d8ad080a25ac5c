"""Builds the grammar of a whole reply: free reasoning, then an answer or tool calls in the model's format."""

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
from catlass_ep._model.replies.rules import ANY_TEXT, Rules, lark_regex, without
from catlass_ep._model.replies.writer import call_frame, call_start

# llguidance's default limits refuse an object with 500 optional properties. These limits allow 4,000.
LIMITS = llguidance.LLParserLimits(max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False)
# Allow no extra white space in JSON answers, or a small model may write blanks without end.
_ANSWER_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


def reply_grammar(plan: ReplyPlan, special_ids: Mapping[str, int]) -> str:
    """Returns the grammar as JSON text for llguidance. ``special_ids`` maps special tokens to their ids."""
    rules = Rules(special_ids)
    start = f"{_reasoning(plan, rules)} ({' | '.join(_endings(plan, rules))})"
    grammars = [{"lark_grammar": rules.text(start)}]
    if plan.has_structured_answer:
        grammars.append({"name": "answer", **_answer_grammar(plan)})
    return json.dumps({"grammars": grammars})


def short_error(error: str) -> str:
    """Shortens an error of llguidance, by dropping the parser's state and the listing of the grammar."""
    return " ".join(re.split(r"<non-verbose/>|\n *\d+ \| ", error)[0].split())[:400]


def _reasoning(plan: ReplyPlan, rules: Rules) -> str:
    opening = plan.format.reasoning_opening
    closing = plan.format.reasoning_closing
    if opening is None or not plan.may_reason:
        return ""
    free_text = rules.terminal(ANY_TEXT + without(closing.pattern))
    thought = rules.followed_by(free_text, closing.text, is_lazy=True)
    blank_lines = "" if plan.format.answer_opening else r"/\n{1,2}/?"
    if plan.starts_in_reasoning:
        return f"{thought} {blank_lines}"
    return f"({rules.preferred_literal(opening.text)} {thought} {blank_lines})?"


def _endings(plan: ReplyPlan, rules: Rules) -> list[str]:
    """The alternatives for what follows the reasoning: an answer, tool calls, or either."""
    answer_opening = rules.literal(plan.format.answer_opening)
    text = rules.terminal(ANY_TEXT + _without_calls(plan))
    answer = f"{answer_opening} {'@answer' if plan.has_structured_answer else text}"
    if plan.calls is None:
        return [answer]
    may_follow_text = not (plan.must_call or plan.has_structured_answer or plan.format.answer_opening)
    calls = _calls(plan, plan.calls, rules, text if may_follow_text else "")
    return [calls] if plan.must_call else [answer, calls]


def _without_calls(plan: ReplyPlan) -> str:
    """Keeps free text from containing a call's opening, which would start a call that no rule constrains."""
    calls = plan.format.calls
    if calls is None or not calls.is_bare:
        return without(calls.opening.pattern) if calls else ""
    bare_call = rf'\s*(?:{calls.opening.pattern})(?s:.*)"(?:parameters|arguments)"(?s:.*)'
    return f" & ~{lark_regex(bare_call)}" if plan.tools else ""


def _calls(plan: ReplyPlan, calls: CallFormat, rules: Rules, text: str) -> str:
    """The rule for a reply's tool calls. ``text`` is the terminal for free text, if any is allowed."""
    start = call_start(calls)
    bare_first_calls = []
    named_calls = []
    for name, tool in plan.tools.items():
        head, tail = call_frame(calls, name)
        rest = rules.rule(f"{_arguments(name, tool, calls, rules)} {rules.literal(tail)}")
        named_calls.append(f"{rules.literal(head.removeprefix(start))} {rest}")
        if calls.is_bare:
            # A bare call and an answer can start with the same text, so the lexer must keep both possible.
            bare_head = rules.preferred_literal(head) if text else rules.json_literal(head)
            bare_first_calls.append(f"{bare_head} {rest}")
    call = rules.rule(" | ".join(named_calls))
    if calls.is_bare:
        first = rules.rule(" | ".join(bare_first_calls))
    elif text:
        first = f"{rules.followed_by(text, calls.opening.text + start, is_lazy=True)} {call}"
    else:
        first = f"{rules.literal(calls.opening.text + start)} {call}"
    closing = rules.literal(calls.closing.text)
    if calls.separator is None or not plan.is_parallel:
        return f"{first} {closing}"
    if calls.gap:
        # A model that has only begun a new line must not be forced into a further call.
        closing = f"({closing} | {rules.literal(calls.closing.text + calls.gap)})"
    return f"{first} ({rules.literal(calls.separator.text + start)} {call})* {closing}"


def _arguments(name: str, tool: Tool, calls: CallFormat, rules: Rules) -> str:
    try:
        schema = _checked_schema({"type": "object", **tool.schema} if tool.is_strict else {"type": "object"})
        return ArgumentGrammar(rules, calls.syntax, schema).arguments()
    except (InputError, RecursionError) as error:
        raise InputError(f"the parameters of the tool {name!r} cannot be enforced: {error}") from None


def _answer_grammar(plan: ReplyPlan) -> dict[str, Any]:
    try:
        if plan.json_schema is not None:
            return {"json_schema": _checked_schema(plan.json_schema) | _ANSWER_STYLE}
        return {"lark_grammar": _as_lark(plan.grammar or "")}
    except Exception as error:  # llguidance's GBNF parser raises plain Exception
        what = "grammar" if plan.json_schema is None else "json_schema"
        raise InputError(f"{what} cannot be used: {short_error(str(error))}") from None


def _checked_schema(schema: Mapping[str, Any]) -> dict[str, Any]:
    restated = enforceable(schema)
    try:
        grammar = json.dumps({"grammars": [{"json_schema": restated}]}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from None
    if error_text := llguidance.LLMatcher.validate_grammar(grammar, limits=LIMITS):
        raise InputError(short_error(error_text))
    return restated


def _as_lark(grammar: str) -> str:
    if is_lark_syntax(grammar):
        return grammar

    # Resolve \u and \U escapes first, because llguidance's GBNF converter drops their leading zeros.
    def character(found: re.Match[str]) -> str:
        digits = found[1] or found[2]
        if digits is None:
            return found[0]
        code = int(digits, 16)
        return rf"\x{code:02x}" if code < 0x80 else chr(code)

    return any_to_lark(re.sub(r"\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})|\\.", character, grammar))
