"""Turns a tool's JSON schema into a grammar for its arguments, in the model's syntax.

We build the rules for the parts that are not JSON, and leave the JSON parts to llguidance.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import regex

from catlass_ep._base.errors import InputError
from catlass_ep._model.replies.enforceable import STANDARD_FORMATS
from catlass_ep._model.replies.formats import JSON, Syntax
from catlass_ep._model.replies.rules import Rules, lark_regex, without
from catlass_ep._model.replies.schemas import UNIONS, as_list, resolve
from catlass_ep._model.replies.writer import write_key, write_value

Json = Mapping[str, Any]

_TYPES = ("string", "number", "boolean", "null", "array", "object")
# Keywords that put no constraint on a value.
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$schema", "$id"}
# In a JSON schema's pattern these classes match only ASCII, but in llguidance they match all of Unicode.
_ASCII_CLASSES = {r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]", r"\d": "[0-9]", r"\D": "[^0-9]"}
# Finds each local $ref that points elsewhere than into the definitions.
_OTHER_REFERENCE = regex.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')
# Models differ in whether they write a space after a comma and a colon.
_JSON_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}


class ArgumentGrammar:
    """The grammar of a tool's arguments, with keys in order. llguidance must have validated the schema."""

    def __init__(self, rules: Rules, syntax: Syntax, schema: Json) -> None:
        self._rules = rules
        # A raw string in single quotes could not hold code such as f('a'), so demand JSON strings instead.
        self._syntax = replace(syntax, quote=None) if syntax.quote == "'" else syntax
        self._root = schema
        self._rule_names: dict[str, str] = {}  # schema as JSON -> its rule's name, so that recursion ends

    def arguments(self) -> str:
        if self._syntax is JSON:
            return self._rules.json({**self._root, **_JSON_STYLE})
        return self._object(self._root)

    def _object(self, schema: Json) -> str:
        if branches := self._branches(schema):
            return self._rules.rule(" | ".join(map(self._object, branches)))
        _refuse_keywords(schema, "patternProperties", "minProperties", "maxProperties", "enum", "const")
        syntax = self._syntax
        literal = self._rules.literal
        members = self._listed_members(schema) or self._any_members(schema.get("additionalProperties", True))
        return self._rules.rule(f"{literal(syntax.opening)} {members} {literal(syntax.closing)}")

    def _listed_members(self, schema: Json) -> str:
        rules = self._rules
        required = schema.get("required", [])
        schemas = dict(schema.get("properties", {}))
        for name in required:
            schemas.setdefault(name, schema.get("additionalProperties", True))
        names = [name for name in schemas if schemas[name] is not False]
        if self._syntax.sorts_keys:
            names.sort(key=str.lower)
        # Build the rules from the last member to the first. Both rules match the remaining members:
        # after_one if a member was written before, so that a separator is due, and after_none if not.
        after_one = after_none = '""'
        for name in reversed(names):
            member = f"{rules.literal(write_key(self._syntax, name))} {self._value(schemas[name])}"
            from_here = rules.rule(f"{member} {after_one}")
            separated = f"{rules.literal(self._syntax.separator)} {from_here}"
            after_none = from_here if name in required else rules.rule(f"{from_here} | {after_none}")
            after_one = rules.rule(separated if name in required else f"{separated} | {after_one}")
        return after_none if names else ""

    def _any_members(self, schema: Json | bool) -> str:
        """Members with any keys, whose values follow ``schema``."""
        if schema is False:
            return ""
        syntax = self._syntax
        literal = self._rules.literal
        ends = regex.escape(syntax.key_closing.strip() + syntax.closing[0])
        name = lark_regex(rf"""[^\s,'"<{ends}][^\n<{ends}]{{0,127}}""")
        key = f"{literal(syntax.key_opening)} {name} {literal(syntax.key_closing)}"
        member = self._rules.rule(f"{key} {self._value(schema)}")
        return f"({member} ({literal(syntax.separator)} {member})*)?"

    def _value(self, given: Json | bool) -> str:
        schema = given if isinstance(given, Mapping) else {}
        key = json.dumps(schema, sort_keys=True)
        if key not in self._rule_names:
            self._rule_names[key] = self._rules.new_name()
            self._rules.define(self._rule_names[key], " | ".join(self._alternatives(schema)))
        return self._rule_names[key]

    def _alternatives(self, schema: Json) -> list[str]:
        if branches := self._branches(schema):
            return [self._value(branch) for branch in branches]
        if "const" in schema or "enum" in schema:
            return self._literals([schema["const"]] if "const" in schema else schema["enum"])
        types = as_list(schema.get("type")) or _TYPES
        return [alternative for name in types for alternative in self._of_type(name, schema)]

    def _branches(self, schema: Json) -> list[Json]:
        """The target of a $ref or the branches of a union, each merged with the schema's other keywords."""
        keyword = next((keyword for keyword in ("$ref", *UNIONS) if keyword in schema), None)
        if keyword is None:
            return []
        branches = [resolve(self._root, schema["$ref"])] if keyword == "$ref" else schema[keyword]
        if None in branches or (keyword == "allOf" and len(branches) > 1):
            _refuse_keywords(schema, keyword)
        siblings = {
            name: rule for name, rule in schema.items() if name != keyword and name not in _ANNOTATIONS
        }
        schemas: list[Any] = [{} if branch is True else branch for branch in branches if branch is not False]
        if any(siblings.get(name, rule) != rule for branch in schemas for name, rule in branch.items()):
            _refuse_keywords(schema, keyword)
        return [siblings | branch for branch in schemas]

    def _literals(self, values: list[Any]) -> list[str]:
        syntax = self._syntax
        return [self._rules.literal(write_value(syntax, value) + syntax.value_closing) for value in values]

    def _of_type(self, name: str, schema: Json) -> list[str]:
        syntax = self._syntax
        closing = self._rules.literal(syntax.value_closing)
        if name in ("boolean", "null"):
            values: list[Any] = [None] if name == "null" else [True, False]
            return self._literals(values) + [f'"{json.dumps(value)}" {closing}' for value in values]
        if name == "string" and syntax.quote is not None:
            return [self._raw_string(schema, syntax.quote)]
        if name in ("object", "array") and syntax.is_recursive:
            return [self._object(schema) if name == "object" else self._array(schema)]
        return [f"{self._json({**schema, 'type': name})} {closing}"]

    def _json(self, schema: Json) -> str:
        if '"$ref"' in json.dumps(schema):
            # llguidance sees only this subschema, so embed the tool's whole schema and redirect $refs to it.
            definitions = {**self._root.get("$defs", {}), "whole-tool": self._root}
            embedded = {**schema, "$defs": definitions, "definitions": self._root.get("definitions", {})}
            schema = json.loads(_OTHER_REFERENCE.sub(r"\g<0>/$defs/whole-tool", json.dumps(embedded)))
        return self._rules.json({**schema, **_JSON_STYLE})

    def _array(self, schema: Json) -> str:
        separator = self._rules.literal(self._syntax.separator)
        fewest = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if "prefixItems" in schema or most == 0:
            items = schema.get("prefixItems", [])[:most]
            if len(items) < fewest:
                _refuse_keywords(schema, "prefixItems")
            return f'"[" {f" {separator} ".join(map(self._value, items))} "]"'
        item = self._value(schema.get("items", True))
        repeats = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        body = item if most == 1 else f"{item} ({separator} {item}){repeats}"
        return f'"[" ({body}){"" if fewest else "?"} "]"'

    def _raw_string(self, schema: Json, quote: str) -> str:
        syntax = self._syntax
        patterns = [schema["pattern"]] if "pattern" in schema else []
        if "format" in schema:
            if schema["format"] not in STANDARD_FORMATS:
                _refuse_keywords(schema, "format")
            patterns.append(STANDARD_FORMATS[schema["format"]])
        conditions = [lark_regex(_full_match(pattern)) for pattern in patterns]
        fewest = schema.get("minLength", 0)
        most = schema.get("maxLength")
        rules = self._rules
        end = quote or syntax.value_closing.strip()
        if most is not None and len(quote) < 2:
            # llguidance cannot combine a large maxLength with a forbidden substring. Instead, end the string
            # at the first closing, and keep only its first minLength characters from starting that closing.
            early_end = f"(?s:.*){regex.escape(end[:2])}(?s:.*)|(?s:.*)\\n<?"
            needed = rules.terminal(f"/(?s:.{{{fewest}}})/ & ~{lark_regex(early_end)}")
            conditions.append(f"({needed} /(?s:.{{0,{most - fewest}}})/)")
            value = rules.terminal(" & ".join(conditions)) + ("" if quote else r" /\n?/")
            ended = rules.followed_by(value, end, is_lazy=True)
            return f"{rules.literal(quote)} {ended} {rules.literal(syntax.value_closing.partition(end)[2])}"
        conditions.append(f"/(?s:.{{{fewest},{'' if most is None else most}}})/")
        # A one-character quote may occur inside the string, except before "," or ")", where it would end it.
        forbidden = regex.escape(end) + ("[,)]" if len(quote) == 1 else "")
        value = rules.terminal(" & ".join(conditions) + without(forbidden))
        return f"{rules.literal(quote)} {rules.followed_by(value, quote + syntax.value_closing)}"


def _full_match(pattern: str) -> str:
    """Converts a schema's pattern, which may match anywhere unless anchored, to match a whole string."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = regex.sub(r"\\.", lambda found: _ASCII_CLASSES.get(found[0], found[0]), pattern.removeprefix("^"))
    return f"{before}(?:{inner[:-1]})" if is_anchored else f"{before}(?:{inner})(?s:.*)"


def _refuse_keywords(schema: Json, *keywords: str) -> None:
    for keyword in keywords:
        if keyword in schema:
            found = f"{keyword} ({schema[keyword]!r:.60})"
            raise InputError(f"{found} cannot be enforced in this model's form of a call")
