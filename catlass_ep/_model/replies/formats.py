"""The ways in which models mark their reasoning, their calls of tools and their answer."""

from dataclasses import dataclass, replace
from functools import cached_property

import regex


@dataclass(frozen=True)
class Marker:
    """A fixed part of a reply. We write and enforce its ``text``, and also read its variants."""

    text: str = ""
    variants: str = ""  # a regular expression; by default, the text with any white space between its parts

    @cached_property
    def pattern(self) -> str:
        parts = regex.split(r"\s+|(?<=[>\],])(?=[\[{<])", self.text.strip())
        return self.variants or r"\s*".join(map(regex.escape, parts))

    @property
    def spellings(self) -> list[str]:
        """Texts that hold each special token of this marker."""
        return [self.text, self.variants.replace("\\", "")]


@dataclass(frozen=True)
class Syntax:
    """How a call's arguments are written. Nested values are JSON, unless ``is_recursive``."""

    opening: str
    key_closing: str
    separator: str
    closing: str
    key_opening: str = ""
    value_closing: str = ""
    quote: str | None = None  # stands around a string that has no escapes; None for JSON's strings
    string_end: str = ""  # a regular expression for the end of such a string
    has_python_constants: bool = False  # True, False and None
    is_recursive: bool = False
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
_TAGS = Syntax(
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
    """Some templates put a string between quotes as it is. Only what follows a quote shows the end."""
    return replace(_PYTHON, quote=quote, string_end=quote + r"(?=, ?[^\s'\"=,()]+=|\)(?:\]|, ?[\w.-]+\())")


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are: opening, call, (separator, call)..., closing.

    A call is its tool's name, ``after_name`` and the arguments. With an ``arguments_key``, it is instead a
    JSON object with the name and the arguments.
    """

    signature: str  # for a template that writes no calls: a model has this format if it knows this token
    opening: Marker  # if its text is empty, its variants are the start of the call itself
    separator: Marker | None  # None if a reply has at most one call
    closing: Marker = Marker()
    after_name: Marker = Marker()
    syntax: Syntax = JSON
    arguments_key: str = ""

    @property
    def is_bare(self) -> bool:
        """Such a call has no opening. It can only start a reply, since any text may hold JSON."""
        return not self.opening.text

    @property
    def markers(self) -> list[Marker]:
        quote = Marker(self.syntax.quote or "")
        return [self.opening, self.separator or Marker(), self.closing, self.after_name, quote]


def each_call(
    signature: str,
    opening: str,
    closing: str,
    between: str = "",
    *,
    after_name: Marker | None = None,
    syntax: Syntax = JSON,
    arguments_key: str = "",
) -> CallFormat:
    """A format in which every call has an opening and a closing of its own."""
    separator = Marker(closing + between + opening)
    return CallFormat(
        signature, Marker(opening), separator, Marker(closing), after_name or Marker(), syntax, arguments_key
    )


def _json_list(signature: str, opening: str, closing: str = "") -> CallFormat:
    """Models sometimes leave out the brackets around a single call."""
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


HERMES = each_call("<tool_call>", "<tool_call>\n", "\n</tool_call>", "\n", arguments_key="arguments")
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
# Of formats with the same signature, the first is the usual one.
CALL_FORMATS = (
    HERMES,
    each_call(
        "<tool_call>",
        "<tool_call>\n<function=",
        "\n</tool_call>",
        "\n",
        after_name=Marker(">\n"),
        syntax=_TAGS,
    ),
    *map(_lfm2, [_PYTHON, _unescaped_python("'"), _unescaped_python('"')]),
    each_call("<tool_call|>", "<|tool_call>call:", "<tool_call|>", syntax=_GEMMA),
    _json_list("<|/tool_call|>", "<|tool_call|>", "<|/tool_call|>"),  # Phi-4
    _json_list("<|tool_call|>", "<|tool_call|>"),  # Granite 3
    each_call("[ARGS]", "[TOOL_CALLS]", "", after_name=Marker("[ARGS]", r"(?:\[CALL_ID\]\w*)?\[ARGS\]")),
    _json_list("[TOOL_CALLS]", "[TOOL_CALLS]"),  # Mistral, up to Nemo
    _HARMONY_CALLS,
    CallFormat(  # OLMo 3
        "<function_calls>",
        Marker("<function_calls>"),
        Marker("\n", r"\n(?=[^\s<])"),
        Marker("</function_calls>"),
        syntax=_PYTHON,
    ),
    _deepseek(f"function{_deepseek_token('tool sep')}", "\n```json\n", "\n```", "\n"),  # V3 and R1
    _deepseek("", _deepseek_token("tool sep"), "", ""),  # V3.1
    _json_list("<TOOLCALL>", "<TOOLCALL>", "</TOOLCALL>"),  # Nemotron
    BARE_JSON,  # Llama 3
)


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is optional reasoning, and then an answer, calls of tools, or text and calls."""

    signature: str = ""  # a model has this format if its template or its tokens spell this
    reasoning_opening: Marker | None = None
    reasoning_closing: Marker = Marker()
    answer_opening: str = ""
    framing: Marker | None = None  # stands between the parts, and is left out of the text
    calls: CallFormat | None = None

    @property
    def markers(self) -> list[Marker]:
        markers = [self.reasoning_opening, self.reasoning_closing, self.framing]
        return [marker for marker in markers if marker]

    def opens_reasoning(self, prompt: str) -> bool:
        return self.reasoning_opening is not None and prompt.rstrip().endswith(self.reasoning_opening.text)

    def text_before_answer(self, prompt: str) -> str:
        """What must follow a prompt, so that the model's next token is the first of its answer."""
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
