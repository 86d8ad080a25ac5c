"""A model's chat template, and what must be done so that a whole conversation gets through it.

Templates differ widely in what they accept, and many drop the rest in silence. So a template is first tried
on small sample conversations, and each that fails selects a rewrite which mends it. A real conversation is
rewritten likewise, and then checked itself.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jinja2

from catlass_ep._base.errors import InputError
from catlass_ep._model.messages import Conversation, Message
from catlass_ep._model.replies.detection import SAMPLE_CALL, SAMPLE_SCHEMA, detect_format
from catlass_ep._model.replies.formats import BARE_JSON, HERMES, ReplyFormat
from catlass_ep._model.templates import rewrites
from catlass_ep._model.templates.rewrites import Rewrite
from catlass_ep._model.templates.sandbox import compile_template, render
from catlass_ep._model.templates.tags import TAG, TaggedConversation

_SYSTEM = {"role": "system", "content": "Rule"}
_USER = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}
_TOOL = {"function": {"name": SAMPLE_CALL["name"], "description": "A tool", "parameters": SAMPLE_SCHEMA}}
_TOOLS = [{"type": "function", **_TOOL}]
_LONGEST_MARKER = 32
_BRACKETED = re.compile(r"\[/?[A-Z_]+\]|<<?[|/]?\w+\|?>>?")


def _tool_turn(*call_ids: str, text: str = "") -> list[Message]:
    calls = [{"id": call_id, "type": "function", "function": SAMPLE_CALL} for call_id in call_ids]
    results = [{"role": "tool", "tool_call_id": call_id, "content": "Result"} for call_id in call_ids]
    return [_USER, {"role": "assistant", "content": text, "tool_calls": calls}, *results, _ANSWER, _USER]


class ChatTemplate:
    def __init__(
        self,
        source: str,
        where: object,
        named_tokens: Mapping[str, Any],
        added_tokens: Collection[str],
        response_template: Any = None,
    ) -> None:
        """``where`` names the model in messages. ``named_tokens`` are variables such as ``bos_token``."""
        self.source = source
        self._where = where
        self._named_tokens = named_tokens
        self._rewrites: list[Rewrite] = []
        try:
            self._compiled = compile_template(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise InputError(f"the chat template of {where} failed: {error}") from None
        self._is_usable = self._adopt(self._sample(_USER), [rewrites.texts_as_parts])
        written_call = self._written_call() if self._is_usable else None
        self.reply_format: ReplyFormat = detect_format(source, added_tokens, response_template, written_call)
        self.shows_tools = False
        if self._is_usable:
            self._fit_messages()
            self._fit_tools()

    def render(self, conversation: Conversation, add_generation_prompt: bool = True) -> str:
        try:
            for rewrite in self._rewrites:
                conversation = rewrite(conversation)
            variables = {"documents": None, **conversation.variables, **self._named_tokens}
            variables["tools"] = conversation.tools or variables.get("tools")
            variables["messages"] = conversation.messages
            variables["add_generation_prompt"] = add_generation_prompt
            return render(self._compiled, variables)
        except MemoryError:
            raise
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template of {self._where} failed: {error}") from None

    def check(self, conversation: Conversation) -> None:
        """Refuses a conversation unless every message, call and tool of it reaches the prompt."""
        if conversation.tools and self._is_usable and not self.shows_tools:
            raise InputError(f"the chat template of {self._where} takes no tools")
        tagged = TaggedConversation(conversation)
        if missing := tagged.missing_from(self.render(tagged.conversation)):
            raise InputError(f"the chat template of {self._where} leaves out {missing[0]}")

    def generation_prompt(self, conversation: Conversation) -> str:
        """The prompt's end, which opens the model's turn. The next prompt may spell it otherwise."""
        first = conversation.messages[0]
        messages = [first, _USER] if first["role"] == "system" else [_USER]
        sample = replace(conversation, messages=messages)
        opened = self.render(sample)
        closed = self.render(sample, add_generation_prompt=False)
        # Some templates open the turn whether they are asked to or not.
        later = self._attempt(replace(sample, messages=[*messages, _ANSWER, _USER])) or closed
        return opened[len(os.path.commonprefix([opened, closed, later])) :]  # noqa: RUF071

    def opening(self) -> str:
        """What it writes before a user's first words, which is often a system message of its own."""
        prompt = self._attempt(Conversation([_USER])) or ""
        # A last space joins the next word's token.
        return prompt.rpartition(_USER["content"])[0].rstrip(" ")

    @cached_property
    def plain_markers(self) -> set[str]:
        """The texts that set turns apart, such as "[INST]" or "USER:". Some may be control tokens."""
        messages = [{**message, "content": " "} for message in (_SYSTEM, _USER, _ANSWER, _USER)]
        tagged = TaggedConversation(Conversation(messages))
        prompt = (self._is_usable and self._attempt(tagged.conversation)) or ""
        # Around the system message, a template may also write prose of its own.
        lines = (line.strip() for gap in TAG.split(prompt)[2:] for line in gap.splitlines())
        markers = {*lines, *_BRACKETED.findall(prompt)}
        return {marker for marker in markers if len(marker) <= _LONGEST_MARKER and _is_markup(marker)}

    @cached_property
    def _needs_tools(self) -> bool:
        """A template named tool_use may fail without any."""
        question = Conversation([_USER])
        return self._attempt(question) is None and self._passes(replace(question, tools=_TOOLS))

    def _sample(self, *messages: Message) -> Conversation:
        return Conversation(messages, _TOOLS if self._needs_tools else [])

    def _attempt(self, conversation: Conversation) -> str | None:
        try:
            return self.render(conversation)
        except InputError:
            return None

    def _passes(self, sample: Conversation) -> bool:
        tagged = TaggedConversation(sample)
        prompt = self._attempt(tagged.conversation)
        # A template that knows no parts may print the list of them.
        prints_parts = prompt is not None and re.search("""text['"]: ['"]""", prompt)
        return prompt is not None and not prints_parts and not tagged.missing_from(prompt)

    def _adopt(self, sample: Conversation, *remedies: Sequence[Rewrite]) -> bool:
        """Takes the first remedy that makes the sample pass, if it needs one. Returns whether it passes.

        New rewrites go to the front of the list. If one adds a system message, say, those that were adopted
        for system messages then still see it.
        """
        earlier = self._rewrites
        for remedy in ((), *remedies):
            self._rewrites = [*remedy, *earlier]
            if self._passes(sample):
                return True
        self._rewrites = earlier
        return False

    def _written_call(self) -> str | None:
        """The prompt from a sample call on, or None if the template leaves calls out."""
        prompt = self._attempt(Conversation(_tool_turn("a00000001")[:3], _TOOLS)) or ""
        after_question = prompt.rpartition(_USER["content"])[2]
        return after_question if "notes" in after_question else None

    def _fit_messages(self) -> None:
        sample = self._sample
        self._adopt(sample(_USER, _USER), [rewrites.merge_neighbours])
        self._adopt(sample(_ANSWER, _USER), [rewrites.question_before_greeting])
        self._adopt(sample(_SYSTEM, _USER), [rewrites.system_as_user])
        self._adopt(
            sample(_SYSTEM, _SYSTEM, _USER, _ANSWER, _SYSTEM, _USER), [rewrites.merge_system_messages]
        )
        self._fit_parts([_SYSTEM, _USER, _ANSWER, _USER], "system", "user", "assistant")

    def _fit_parts(self, messages: Sequence[Message], *roles: str) -> None:
        parts = [{"type": "text", "text": "Part"}] * 2
        for role in roles:
            sample = [
                {**message, "content": parts} if message["role"] == role else message for message in messages
            ]
            if not self._passes(self._sample(*sample)):
                self._rewrites.insert(0, partial(rewrites.parts_as_lines, role))

    def _fit_tools(self) -> None:
        calls = self.reply_format.calls
        describing = [[partial(rewrites.tools_in_system_text, calls)]] if calls else []
        self.shows_tools = self._adopt(
            Conversation([_USER], _TOOLS), [rewrites.tools_in_system_field], *describing
        )
        if self.shows_tools and calls is None and "tool_calls" not in self.source:
            # The template says nothing of calls, and a model that was taught no form writes plain JSON.
            calls = BARE_JSON
            self.reply_format = replace(self.reply_format, calls=calls)
        tools = _TOOLS * self.shows_tools
        bare_tools = [{"function": {"name": SAMPLE_CALL["name"]}}] * self.shows_tools
        self._adopt(Conversation([_USER], bare_tools), [rewrites.complete_tools])
        # The history may come from another model, even if this one calls no tools.
        in_text = partial(rewrites.calls_in_text, calls or HERMES)
        as_user = rewrites.results_as_user
        self._adopt(Conversation(_tool_turn("a00000001"), tools), [in_text], [as_user], [in_text, as_user])
        self._adopt(Conversation(_tool_turn("call_1"), tools), [rewrites.shorten_call_ids])
        self._adopt(Conversation(_tool_turn("a00000001", "a00000002"), tools), [rewrites.one_call_at_a_time])
        question, with_text, result, *later = _tool_turn("a00000001", text="Text")
        with_reasoning = {**with_text, "reasoning_content": "Thought", "thinking": "Thought"}
        moves = [rewrites.text_before_calls], [rewrites.text_in_result]
        self._adopt(Conversation([question, with_text, result], tools), *moves)
        self._adopt(Conversation([question, with_reasoning, result], tools), [rewrites.reasoning_in_text])
        self._adopt(
            Conversation([question, with_text, result, *later], tools),
            [rewrites.old_text_before_calls],
            moves[1],
        )
        self._adopt(
            Conversation([*_tool_turn("a00000001")[:3], _USER], tools), [rewrites.answer_after_results]
        )
        self._fit_parts(_tool_turn("a00000001"), "tool")


def _is_markup(text: str) -> bool:
    """A bare word, such as "assistant", only names a role."""
    return bool(re.search(r"[^\w\s]", text) and re.search(r"\w", text))
