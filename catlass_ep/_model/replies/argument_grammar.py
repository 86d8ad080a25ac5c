"""The grammar of a call's arguments, in the model's own syntax. llguidance compiles the JSON in it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import regex

from catlass_ep._base.errors import InputError
from catlass_ep._model.replies.enforceable import STANDARD_FORMATS
from catlass_ep._model.replies.formats import JSON, Syntax
from catlass_ep._model.replies.rules import Rules, expression, without
from catlass_ep._model.replies.schemas import UNIONS, listed, resolve
from catlass_ep._model.replies.writer import write_key, write_value

Json = Mapping[str, Any]

_TYPES = ("string", "number", "boolean", "null", "array", "object")
# These describe a schema, and hold no value to anything.
_ANNOTATIONS = {"title", "description", "default", "examples", "$defs", "definitions", "$schema", "$id"}
# In a schema's pattern, as in JavaScript, these hold only ASCII.
_ASCII_CLASSES = {r"\w": "[0-9a-zA-Z_]", r"\W": "[^0-9a-zA-Z_]", r"\d": "[0-9]", r"\D": "[^0-9]"}
_OTHER_REFERENCE = regex.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')
# Models differ in whether they write a space after a comma and a colon.
_JSON_STYLE = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}}


class ArgumentGrammar:
    """Keys come in the schema's order. The schema has passed llguidance's own checks."""

    def __init__(self, rules: Rules, syntax: Syntax, schema: Json) -> None:
        self._rules = rules
        # Between apostrophes, no grammar could allow code such as f('a'). JSON's quotes are read as well.
        self._syntax = replace(syntax, quote=None) if syntax.quote == "'" else syntax
        self._root = schema
        self._values: dict[str, str] = {}  # the rule of each schema, which may refer to itself

    def arguments(self) -> str:
        if self._syntax is JSON:
            return self._rules.json({**self._root, **_JSON_STYLE})
        return self._object(self._root)

    def _object(self, schema: Json) -> str:
        if branches := self._branches(schema):
            return self._rules.rule(" | ".join(map(self._object, branches)))
        _refuse(schema, "patternProperties", "minProperties", "maxProperties", "enum", "const")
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
        # From the last member backwards: what may follow when a member came before, and when none did.
        after_one = after_none = '""'
        for name in reversed(names):
            member = f"{rules.literal(write_key(self._syntax, name))} {self._value(schemas[name])}"
            from_here = rules.rule(f"{member} {after_one}")
            separated = f"{rules.literal(self._syntax.separator)} {from_here}"
            after_none = from_here if name in required else rules.rule(f"{from_here} | {after_none}")
            after_one = rules.rule(separated if name in required else f"{separated} | {after_one}")
        return after_none if names else ""

    def _any_members(self, schema: Json | bool) -> str:
        if schema is False:
            return ""
        syntax = self._syntax
        literal = self._rules.literal
        ends = regex.escape(syntax.key_closing.strip() + syntax.closing[0])
        name = expression(rf"""[^\s,'"<{ends}][^\n<{ends}]{{0,127}}""")
        key = f"{literal(syntax.key_opening)} {name} {literal(syntax.key_closing)}"
        member = self._rules.rule(f"{key} {self._value(schema)}")
        return f"({member} ({literal(syntax.separator)} {member})*)?"

    def _value(self, given: Json | bool) -> str:
        schema = given if isinstance(given, Mapping) else {}
        key = json.dumps(schema, sort_keys=True)
        if key not in self._values:
            self._values[key] = self._rules.new_name()
            self._rules.define(self._values[key], " | ".join(self._alternatives(schema)))
        return self._values[key]

    def _alternatives(self, schema: Json) -> list[str]:
        if branches := self._branches(schema):
            return [self._value(branch) for branch in branches]
        if "const" in schema or "enum" in schema:
            return self._literals([schema["const"]] if "const" in schema else schema["enum"])
        types = listed(schema.get("type")) or _TYPES
        return [alternative for name in types for alternative in self._of_type(name, schema)]

    def _branches(self, schema: Json) -> list[Json]:
        """Those of a reference or a union, each with the keywords that stand beside it."""
        keyword = next((keyword for keyword in ("$ref", *UNIONS) if keyword in schema), None)
        if keyword is None:
            return []
        branches = [resolve(self._root, schema["$ref"])] if keyword == "$ref" else schema[keyword]
        if None in branches or (keyword == "allOf" and len(branches) > 1):
            _refuse(schema, keyword)
        beside = {name: rule for name, rule in schema.items() if name != keyword and name not in _ANNOTATIONS}
        schemas: list[dict[str, Any]] = [
            {} if branch is True else branch for branch in branches if branch is not False
        ]
        if any(beside.get(name, rule) != rule for branch in schemas for name, rule in branch.items()):
            _refuse(schema, keyword)
        return [beside | branch for branch in schemas]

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
            return [self._unescaped_string(schema, syntax.quote)]
        if name in ("object", "array") and syntax.is_recursive:
            return [self._object(schema) if name == "object" else self._array(schema)]
        return [f"{self._json({**schema, 'type': name})} {closing}"]

    def _json(self, schema: Json) -> str:
        if '"$ref"' in json.dumps(schema):
            # A reference is relative to the tool's schema, so that goes along as one more definition.
            definitions = {**self._root.get("$defs", {}), "whole-tool": self._root}
            text = json.dumps(
                {**schema, "$defs": definitions, "definitions": self._root.get("definitions", {})}
            )
            schema = json.loads(_OTHER_REFERENCE.sub(r"\g<0>/$defs/whole-tool", text))
        return self._rules.json({**schema, **_JSON_STYLE})

    def _array(self, schema: Json) -> str:
        separator = self._rules.literal(self._syntax.separator)
        fewest = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if "prefixItems" in schema or most == 0:
            items = schema.get("prefixItems", [])[:most]
            if len(items) < fewest:
                _refuse(schema, "prefixItems")
            return f'"[" {f" {separator} ".join(map(self._value, items))} "]"'
        item = self._value(schema.get("items", True))
        further = f"{{{max(fewest - 1, 0)},{'' if most is None else most - 1}}}"
        body = item if most == 1 else f"{item} ({separator} {item}){further}"
        return f'"[" ({body}){"" if fewest else "?"} "]"'

    def _unescaped_string(self, schema: Json, quote: str) -> str:
        syntax = self._syntax
        patterns = [schema["pattern"]] if "pattern" in schema else []
        if "format" in schema:
            if schema["format"] not in STANDARD_FORMATS:
                _refuse(schema, "format")
            patterns.append(STANDARD_FORMATS[schema["format"]])
        conditions = [expression(_whole(pattern)) for pattern in patterns]
        fewest = schema.get("minLength", 0)
        most = schema.get("maxLength")
        rules = self._rules
        end = quote or syntax.value_closing.strip()
        if most is not None and len(quote) < 2:
            # llguidance gives up on a long limit together with a forbidden text. Here the first end counts,
            # and only the characters that must be there are kept from beginning it.
            early_end = f"(?s:.*){regex.escape(end[:2])}(?s:.*)|(?s:.*)\\n<?"
            needed = rules.terminal(f"/(?s:.{{{fewest}}})/ & ~{expression(early_end)}")
            conditions.append(f"({needed} /(?s:.{{0,{most - fewest}}})/)")
            value = rules.terminal(" & ".join(conditions)) + ("" if quote else r" /\n?/")
            ended = rules.followed_by(value, end, is_lazy=True)
            return f"{rules.literal(quote)} {ended} {rules.literal(syntax.value_closing.partition(end)[2])}"
        conditions.append(f"/(?s:.{{{fewest},{'' if most is None else most}}})/")
        # A quote of one character may also be part of the text, unless the arguments could go on after it.
        value = rules.terminal(
            " & ".join(conditions) + without(regex.escape(end) + "[,)]" * (len(quote) == 1))
        )
        return f"{rules.literal(quote)} {rules.followed_by(value, quote + syntax.value_closing)}"


def _whole(pattern: str) -> str:
    """A schema's pattern may match anywhere in the text, unless it has anchors."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    is_anchored = pattern.endswith("$") and not pattern.endswith(r"\$")
    inner = regex.sub(r"\\.", lambda found: _ASCII_CLASSES.get(found[0], found[0]), pattern.removeprefix("^"))
    return f"{before}(?:{inner[:-1]})" if is_anchored else f"{before}(?:{inner})(?s:.*)"


def _refuse(schema: Json, *keywords: str) -> None:
    for keyword in keywords:
        if keyword in schema:
            raise InputError(
                f"{keyword} ({schema[keyword]!r:.60}) cannot be enforced in this model's form of a call"
            )
