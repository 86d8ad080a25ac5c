"""The formats in which model families write their reasoning, their tool calls and their answer."""

from dataclasses import dataclass, replace
from functools import cached_property

import regex


@dataclass(frozen=True)
class Marker:
    """A delimiter in a reply, such as <think>. We write and enforce ``text``, and parse with ``pattern``."""

    text: str = ""
    variants: str = ""  # a regular expression for all the ways in which models write this marker

    @cached_property
    def pattern(self) -> str:
        """``variants`` if given, and otherwise ``text`` with any white space allowed between its parts."""
        parts = regex.split(r"\s+|(?<=[>\],])(?=[\[{<])", self.text.strip())
        return self.variants or r"\s*".join(map(regex.escape, parts))

    @property
    def spellings(self) -> list[str]:
        """Texts in which to search for the special tokens that this marker may contain."""
        return [self.text, self.variants.replace("\\", "")]


@dataclass(frozen=True)
class Syntax:
    """How a tool call's arguments are written, such as {"a": 1, "b": 2} in JSON or (a=1, b=2) in Python.

    The form is: opening, members with separators between them, closing.
    Each member is: key_opening, key, key_closing, value, value_closing.
    """

    opening: str
    key_closing: str
    separator: str
    closing: str
    key_opening: str = ""
    value_closing: str = ""
    quote: str | None = None  # the quote around raw strings, which have no escapes; None for JSON strings
    string_end: str = ""  # a regular expression that finds the end of a raw string
    has_python_constants: bool = False  # writes True, False and None instead of true, false and null
    is_recursive: bool = False  # whether nested values use this syntax too, and not JSON
    sorts_keys: bool = False

    @property
    def nested(self) -> "Syntax":
        return self if self.is_recursive else JSON


JSON = Syntax("{", ": ", ", ", "}")
_PYTHON = Syntax("(", "=", ", ", ")", has_python_constants=True)
_GEMMA = Syntax(
    "{",
    ":",
    ",",
    "}",
    quote='<|"|>',
    string_end=r'<\|"\|>(?=\s*[,:}\]])',
    is_recursive=True,
    sorts_keys=True,
)
_TAGS = Syntax(  # Qwen's XML-like tags
    "",
    ">\n",
    "",
    "</function>",
    key_opening="<parameter=",
    value_closing="\n</parameter>\n",
    quote="",
    string_end=r"(?:\n</parameter>\s*|</parameter>\n?)(?=<parameter=|</function>)",
    has_python_constants=True,
)


def _unescaped_python(quote: str) -> Syntax:
    """Python calls with raw strings. A quote ends a string only if the next key or the call's end follows."""
    return replace(_PYTHON, quote=quote, string_end=quote + r"(?=, ?[^\s'\"=,()]+=|\)(?:\]|, ?[\w.-]+\())")


@dataclass(frozen=True)
class CallFormat:
    """How a reply's tool calls are written: opening, calls with separators between them, closing.

    Each call is the tool's name, ``after_name`` and the arguments. If ``arguments_key`` is set, each call is
    instead a JSON object such as {"name": ..., "arguments": ...}.
    """

    signature: str  # a token that identifies this format, for models whose template renders no calls
    opening: Marker  # in a bare format its text is empty, and its variants match the call's own start
    separator: Marker | None  # None if a reply has at most one call
    closing: Marker = Marker()
    after_name: Marker = Marker()
    syntax: Syntax = JSON
    arguments_key: str = ""

    @property
    def is_bare(self) -> bool:
        """Whether calls are plain JSON with no opening marker. They then count only at a reply's start."""
        return not self.opening.text

    @property
    def gap(self) -> str:
        """The white space between two calls, if each has a closing and an opening of its own."""
        if self.separator is None or not self.closing.text:
            return ""
        found = regex.match(rf"{regex.escape(self.closing.text)}(\s*)", self.separator.text)
        return found[1] if found else ""

    @property
    def markers(self) -> list[Marker]:
        quote = Marker(self.syntax.quote or "")
        return [self.opening, self.separator or Marker(), self.closing, self.after_name, quote]


def wrapped_calls(
    signature: str,
    opening: str,
    closing: str,
    between: str = "",
    *,
    after_name: Marker | None = None,
    syntax: Syntax = JSON,
    arguments_key: str = "",
) -> CallFormat:
    """A format that wraps each call, not the whole list, in the opening and the closing."""
    separator = Marker(closing + between + opening)
    if arguments_key:
        # SmolLM3 sometimes opens a further call with the closing marker.
        mistaken = rf"{Marker(closing).pattern}\s*{Marker(closing).pattern}(?=\s*\{{)"
        separator = replace(separator, variants=f"{separator.pattern}|{mistaken}")
    return CallFormat(
        signature, Marker(opening), separator, Marker(closing), after_name or Marker(), syntax, arguments_key
    )


def _json_list(signature: str, opening: str, closing: str = "") -> CallFormat:
    """A format whose calls form a JSON list. Parsing also accepts a single call without the brackets."""
    return CallFormat(
        signature,
        Marker(opening + "[", regex.escape(opening) + r"\s*\[?"),
        Marker(", "),
        Marker("]" + closing, r"\]?\s*" + regex.escape(closing) if closing else ""),
        arguments_key="arguments",
    )


def _lfm2(syntax: Syntax) -> CallFormat:
    return CallFormat(
        "<|tool_call_start|>",
        Marker("<|tool_call_start|>[", r"<\|tool_call_start\|>\s*\[?"),
        Marker(", "),
        Marker("]<|tool_call_end|>", r"\]?\s*<\|tool_call_end\|>"),
        syntax=syntax,
    )


def _deepseek(opening: str, after_name: str, closing: str, between: str) -> CallFormat:
    begin = _deepseek_token("tool call begin") + opening
    end = closing + _deepseek_token("tool call end")
    return CallFormat(
        _deepseek_token("tool calls begin"),
        Marker(_deepseek_token("tool calls begin") + begin),
        Marker(end + between + begin),
        Marker(end + _deepseek_token("tool calls end")),
        Marker(after_name),
    )


def _deepseek_token(words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{words}{bar}>".replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")


HERMES = wrapped_calls("<tool_call>", "<tool_call>\n", "\n</tool_call>", "\n", arguments_key="arguments")
BARE_JSON = CallFormat(
    "<|python_tag|>",
    Marker("", r'\{\s*"(?:name|type)"'),
    Marker("; ", r"[;\n]\s*(?=\{)"),
    arguments_key="parameters",
)
_HARMONY_CALLS = CallFormat(
    "<|channel|>",
    Marker(
        "<|channel|>commentary to=functions.", r"(?:<\|channel\|>(?:commentary|analysis) )?to=functions\."
    ),
    None,
    after_name=Marker(
        " <|constrain|>json<|message|>",
        r"(?:<\|channel\|>(?:commentary|analysis))?\s*(?:<\|constrain\|>)?\s*(?:json|code)?\s*<\|message\|>",
    ),
)
# Order matters: if several formats match a model, detection takes the first.
CALL_FORMATS = (
    HERMES,
    wrapped_calls(
        "<tool_call>",
        "<tool_call>\n<function=",
        "\n</tool_call>",
        "\n",
        after_name=Marker(">\n"),
        syntax=_TAGS,
    ),
    *map(_lfm2, [_PYTHON, _unescaped_python("'"), _unescaped_python('"')]),
    wrapped_calls("<tool_call|>", "<|tool_call>call:", "<tool_call|>", syntax=_GEMMA),
    _json_list("<|/tool_call|>", "<|tool_call|>", "<|/tool_call|>"),  # Phi-4
    _json_list("<|tool_call|>", "<|tool_call|>"),  # Granite 3
    wrapped_calls("[ARGS]", "[TOOL_CALLS]", "", after_name=Marker("[ARGS]", r"(?:\[CALL_ID\]\w*)?\[ARGS\]")),
    _json_list("[TOOL_CALLS]", "[TOOL_CALLS]"),  # Mistral, up to Nemo
    _HARMONY_CALLS,
    CallFormat(  # OLMo 3
        "<function_calls>",
        Marker("<function_calls>"),
        Marker("\n", r"\n(?=[^\s<])"),
        Marker("</function_calls>"),
        syntax=_PYTHON,
    ),
    _deepseek(f"function{_deepseek_token('tool sep')}", "\n```json\n", "\n```", "\n"),  # DeepSeek V3, R1
    _deepseek("", _deepseek_token("tool sep"), "", ""),  # DeepSeek V3.1
    _json_list("<TOOLCALL>", "<TOOLCALL>", "</TOOLCALL>"),  # Nemotron
    BARE_JSON,  # Llama 3
)


@dataclass(frozen=True)
class ReplyFormat:
    """How a whole reply is written: optional reasoning, and then an answer, tool calls, or both."""

    signature: str = ""  # identifies this format if it occurs in a model's template or added tokens
    reasoning_opening: Marker | None = None
    reasoning_closing: Marker = Marker()
    answer_opening: str = ""
    framing: Marker | None = None  # markup between the reply's parts, which is dropped from the answer
    calls: CallFormat | None = None

    @property
    def markers(self) -> list[Marker]:
        markers = [self.reasoning_opening, self.reasoning_closing, self.framing]
        return [marker for marker in markers if marker]

    def opens_reasoning(self, prompt: str) -> bool:
        return self.reasoning_opening is not None and prompt.rstrip().endswith(self.reasoning_opening.text)

    def text_before_answer(self, prompt: str) -> str:
        """The text to append to a prompt so that the model skips reasoning and starts its answer."""
        closing = f"\n{self.reasoning_closing.text}\n\n" if self.opens_reasoning(prompt) else ""
        return closing + self.answer_opening

    def closes_reasoning(self, prompt: str) -> bool:
        return self.reasoning_opening is not None and prompt.rstrip().endswith(self.reasoning_closing.text)


REPLY_FORMATS = (
    ReplyFormat(  # gpt-oss
        "<|channel|>",
        Marker("<|channel|>analysis<|message|>"),
        Marker("<|end|><|start|>assistant", r"<\|end\|>"),
        "<|channel|>final<|message|>",
        Marker(
            "",
            r"<\|end\|>|<\|start\|>assistant|"
            r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|> ?\w+)?<\|message\|>",
        ),
    ),
    ReplyFormat(  # Granite 3
        "<response></response>", Marker("<think>"), Marker("</think>"), framing=Marker("", "</?response>")
    ),
    ReplyFormat("</think>", Marker("<think>"), Marker("</think>")),
    ReplyFormat("[THINK]", Marker("[THINK]"), Marker("[/THINK]")),
    ReplyFormat("<channel|>", Marker("<|channel>thought"), Marker("<channel|>")),  # Gemma 4
)
