"""Builds a grammar in llguidance's dialect of Lark, rule by rule."""

import json
from collections.abc import Mapping
from typing import Any

import regex

ANY_TEXT = "/(?s:.*)/"


class Rules:
    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """``special_ids`` are the tokens that a grammar names by their ids, since no text matches them."""
        self._special_ids = special_ids
        longest_first = sorted(special_ids, key=len, reverse=True)
        self._special = regex.compile(f"({'|'.join(map(regex.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._count += 1
        return f"rule{self._count}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str) -> str:
        return self.define(self.new_name(), body)

    def terminal(self, body: str) -> str:
        """A terminal is one regular expression, which matches as much as it can."""
        return self.define(self.new_name().upper(), body)

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def literal(self, text: str) -> str:
        parts = filter(None, self._special.split(text))
        ids = self._special_ids
        return " ".join(f"<[{ids[part]}]>" if part in ids else _quoted(part) for part in parts) or '""'

    def json_literal(self, text: str) -> str:
        """Cut where llguidance cuts an answer in JSON, so that the two can begin alike."""
        return " ".join(map(self.literal, regex.findall(r'"(?:\\.|[^"\\])*"|[,:] |.', text)))

    def ahead_of_text(self, text: str) -> str:
        """A literal that wins over free text which begins with it."""
        return self.followed_by("", text, is_lazy=True)

    def followed_by(self, terminal: str, ending: str, is_lazy: bool = False) -> str:
        """The lexer never goes back, so plain text in the ending must join the terminal before it."""
        plain = self._special.split(ending)[0]
        if not plain:
            return f"{terminal} {self.literal(ending)}"
        body = f"{terminal} {_quoted(plain)}"
        name = self.new_name()
        self.define(f"{name}[lazy]" if is_lazy else name, self.terminal(body))
        return f"{name} {self.literal(ending.removeprefix(plain))}"


def expression(pattern: str) -> str:
    escaped = regex.sub(
        r"(?s)\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern
    )
    return f"/{escaped}/"


def without(pattern: str) -> str:
    """To go after a terminal's body, which then matches no text that holds the pattern."""
    return " & ~" + expression(f"(?s:.*)(?:{pattern})(?s:.*)")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
