"""Builds a grammar in llguidance's dialect of Lark, rule by rule."""

import json
from collections.abc import Mapping
from typing import Any

import regex

ANY_TEXT = "/(?s:.*)/"


class Rules:
    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """``special_ids`` maps special tokens to their ids. llguidance matches such tokens only by id."""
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
        """Defines a terminal, which the lexer matches greedily as one regex, and returns its name."""
        return self.define(self.new_name().upper(), body)

    def json(self, schema: Mapping[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema)}")

    def literal(self, text: str) -> str:
        parts = filter(None, self._special.split(text))
        ids = self._special_ids
        return " ".join(f"<[{ids[part]}]>" if part in ids else _quoted(part) for part in parts) or '""'

    def json_literal(self, text: str) -> str:
        """A literal split into lexemes as llguidance splits JSON, so a JSON answer may begin the same way."""
        return " ".join(map(self.literal, regex.findall(r'"(?:\\.|[^"\\])*"|[,:] |.', text)))

    def preferred_literal(self, text: str) -> str:
        """A literal that the lexer prefers to free text with the same beginning."""
        return self.followed_by("", text, is_lazy=True)

    def followed_by(self, terminal: str, ending: str, is_lazy: bool = False) -> str:
        """Matches ``terminal`` and then ``ending``. With ``is_lazy``, it stops at the first ``ending``.

        The lexer never backtracks, so free text would swallow the ending, unless both form one terminal.
        """
        plain = self._special.split(ending)[0]
        if not plain:
            return f"{terminal} {self.literal(ending)}"
        body = f"{terminal} {_quoted(plain)}"
        name = self.new_name()
        self.define(f"{name}[lazy]" if is_lazy else name, self.terminal(body))
        return f"{name} {self.literal(ending.removeprefix(plain))}"


def lark_regex(pattern: str) -> str:
    """A regular expression as Lark writes it, between slashes."""
    escaped = regex.sub(
        r"(?s)\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern
    )
    return f"/{escaped}/"


def without(pattern: str) -> str:
    """A suffix for a terminal's body, which excludes every text that contains the pattern."""
    return " & ~" + lark_regex(f"(?s:.*)(?:{pattern})(?s:.*)")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
