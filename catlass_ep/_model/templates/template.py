"""A model's chat template, with the rewrites that it needs so that no part of a conversation gets lost.

Templates differ widely in what they accept, and many silently drop the rest. Each template is therefore tried
on small sample conversations first, and for each sample that fails, we adopt a rewrite that fixes it. A real
conversation goes through the adopted rewrites, and is then checked in the same way as the samples.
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
from catlass_ep._model.replies.detection import SAMPLE_CALL, SAMPLE_SCHEMA, SAMPLE_WORD, detect_format
from catlass_ep._model.replies.formats import BARE_JSON, HERMES, ReplyFormat
from catlass_ep._model.templates import rewrites
from catlass_ep._model.templates.rewrites import Rewrite, per_message
from catlass_ep._model.templates.sandbox import TooManyStepsError, compile_template, render
from catlass_ep._model.templates.tags import TAG, TaggedConversation

_SYSTEM = {"role": "system", "content": "Rule"}
_USER = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}
_FUNCTION = {"name": SAMPLE_CALL["name"], "description": "A tool", "parameters": SAMPLE_SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL_ID = "a00000001"  # nine letters or digits, as Mistral's templates demand
_LONGEST_MARKER = 32
_BRACKETED = re.compile(r"\[/?[A-Z_]+\]|<<?[|/]?\w+\|?>>?")


def _tool_exchange(*call_ids: str, text: str = "") -> list[Message]:
    """Sample messages: a question, the assistant's tool calls, and their results."""
    calls = [{"id": call_id, "type": "function", "function": SAMPLE_CALL} for call_id in call_ids]
    results = [{"role": "tool", "tool_call_id": call_id, "content": "Result"} for call_id in call_ids]
    return [_USER, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


class ChatTemplate:
    def __init__(
        self,
        source: str,
        where: object,
        named_tokens: Mapping[str, Any],
        added_tokens: Collection[str],
        response_template: Any = None,
        default_variables: Mapping[str, Any] | None = None,
    ) -> None:
        """``where`` names the model in errors. ``named_tokens`` are variables such as ``bos_token``."""
        self.source = source
        self._where = where
        self._named_tokens = named_tokens
        self._default_variables = {"documents": None, **(default_variables or {})}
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
            self._fit_tool_calls()

    def render(self, conversation: Conversation, add_generation_prompt: bool = True) -> str:
        try:
            for rewrite in self._rewrites:
                conversation = rewrite(conversation)
            variables = {**self._default_variables, **conversation.variables, **self._named_tokens}
            variables["tools"] = conversation.tools or variables.get("tools")
            variables["messages"] = conversation.messages
            variables["add_generation_prompt"] = add_generation_prompt
            prompt = render(self._compiled, variables)
        except MemoryError:
            raise
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template of {self._where} failed: {error}") from error
        if conversation.prefill and add_generation_prompt:
            prompt += self.reply_format.text_before_answer(prompt) + conversation.prefill
        return prompt

    def check(self, conversation: Conversation) -> None:
        """Refuses a conversation unless each of its messages, tool calls and tools reaches the prompt."""
        if conversation.tools and self._is_usable and not self.shows_tools:
            raise InputError(f"the chat template of {self._where} takes no tools")
        tagged = TaggedConversation(conversation)
        if missing := tagged.missing_from(self.render(tagged.conversation)):
            raise InputError(f"the chat template of {self._where} leaves out {missing[0]}")

    def check_usable(self) -> None:
        """Refuses a template that fails on the simplest conversation, or leaves out its message."""
        if not self._is_usable:
            self.check(Conversation([_USER]))
            raise InputError(f"the chat template of {self._where} cannot write a user's message")

    def generation_prompt(self, conversation: Conversation) -> str:
        """The end of the prompt, which opens the model's turn. The next turn's prompt can differ here."""
        first = conversation.messages[0]
        messages = [first, _USER] if first["role"] == "system" else [_USER]
        sample = replace(conversation, messages=messages)
        opened = self.render(sample)
        closed = self.render(sample, add_generation_prompt=False)
        # Some templates ignore add_generation_prompt, so also compare with the next turn's prompt.
        later = self._try_render(replace(sample, messages=[*messages, _ANSWER, _USER])) or closed
        return opened[len(os.path.commonprefix([opened, closed, later])) :]  # noqa: RUF071

    def opening(self) -> str:
        """The text that the template puts before a user's first words, often a default system message."""
        prompt = self._try_render(Conversation([_USER])) or ""
        # Leave out a trailing space, because the tokenizer merges it with the user's first word.
        return prompt.rpartition(_USER["content"])[0].rstrip(" ")

    @cached_property
    def plain_markers(self) -> set[str]:
        """The texts that the template puts between turns: "[INST]", "USER:", control tokens and so on."""
        messages = [{**message, "content": " "} for message in (_SYSTEM, _USER, _ANSWER, _USER)]
        tagged = TaggedConversation(Conversation(messages))
        prompt = (self._is_usable and self._try_render(tagged.conversation)) or ""
        # Skip the text before and after the system message, where templates add prose such as the date.
        lines = (line.strip() for gap in TAG.split(prompt)[2:] for line in gap.splitlines())
        markers = {*lines, *_BRACKETED.findall(prompt)}
        return {marker for marker in markers if len(marker) <= _LONGEST_MARKER and _is_markup(marker)}

    @cached_property
    def _needs_tools(self) -> bool:
        """Whether the template fails without tools, as one named tool_use may."""
        question = Conversation([_USER])
        return self._try_render(question) is None and self._passes(replace(question, tools=_TOOLS))

    def _sample(self, *messages: Message) -> Conversation:
        return Conversation(messages, _TOOLS if self._needs_tools else [])

    def _try_render(self, conversation: Conversation) -> str | None:
        try:
            return self.render(conversation)
        except InputError as error:
            # Each further sample would take as long to fail.
            if isinstance(error.__cause__, TooManyStepsError):
                raise
            return None

    def _passes(self, sample: Conversation) -> bool:
        """Whether every part of the sample reaches the prompt, with the rewrites adopted so far."""
        tagged = TaggedConversation(sample)
        prompt = self._try_render(tagged.conversation)
        # Given content as a list of parts, some templates print Python's repr of the list.
        prints_parts = prompt is not None and re.search("""text['"]: ['"]""", prompt)
        return prompt is not None and not prints_parts and not tagged.missing_from(prompt)

    def _adopt(self, sample: Conversation, *remedies: Sequence[Rewrite]) -> bool:
        """If the sample fails, adopts the first remedy that fixes it. Returns whether it now passes.

        A remedy is a list of rewrites. New rewrites run before those adopted earlier, so that if one adds a
        system message, for example, the rewrites for system messages still apply to it.
        """
        earlier = self._rewrites
        for remedy in ((), *remedies):
            self._rewrites = [*remedy, *earlier]
            if self._passes(sample):
                return True
        self._rewrites = earlier
        return False

    def _written_call(self) -> str | None:
        """How the template renders the sample tool call and what follows it, or None if it drops calls."""
        prompt = self._try_render(Conversation(_tool_exchange(_CALL_ID), _TOOLS)) or ""
        after_question = prompt.rpartition(_USER["content"])[2]
        return after_question if SAMPLE_WORD in after_question else None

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
        """Finds the roles whose content the template cannot take as a list of parts."""
        parts = [{"type": "text", "text": "Part"}] * 2
        for role in roles:
            sample = [
                {**message, "content": parts} if message["role"] == role else message for message in messages
            ]
            if not self._passes(self._sample(*sample)):
                self._rewrites.insert(0, per_message(partial(rewrites.parts_as_lines, role)))

    def _fit_tools(self) -> None:
        """Adopts the rewrites that get the definitions of tools into the prompt."""
        remedies: list[list[Rewrite]] = [[rewrites.tools_in_system_field]]
        if call_format := self.reply_format.calls:
            remedies.append([partial(rewrites.tools_in_system_text, call_format)])
        self.shows_tools = self._adopt(Conversation([_USER], _TOOLS), *remedies)
        if self.shows_tools and call_format is None and "tool_calls" not in self.source:
            # The template shows no format for calls. A model that was trained on none writes plain JSON.
            self.reply_format = replace(self.reply_format, calls=BARE_JSON)
        name_only = [{"function": {"name": SAMPLE_CALL["name"]}}] if self.shows_tools else []
        self._adopt(Conversation([_USER], name_only), [rewrites.complete_tools])

    def _calls_in_text(self, conversation: Conversation) -> Conversation:
        """Writes earlier tool calls into the assistant's text, as the model would have written them."""
        if not any("tool_calls" in message for message in conversation.messages):
            return conversation
        reply = self.reply_format
        opening = ""
        may_lack_thought = "reasoning_content" not in self.source
        # If its earlier turn has no thought, SmolLM3 often goes on with the user's turn or repeats the call.
        if (
            reply.reasoning_opening
            and may_lack_thought
            and not reply.closes_reasoning(self.generation_prompt(replace(conversation, prefill="")))
        ):
            opening = f"{reply.reasoning_opening.text}\n\n{reply.reasoning_closing.text}"
        # Even a model that cannot call tools may get a history with calls, written by another model.
        return per_message(partial(rewrites.calls_in_text, reply.calls or HERMES, opening))(conversation)

    def _fit_tool_calls(self) -> None:
        """Adopts the rewrites that get earlier tool calls and their results into the prompt."""

        def adopt(messages: list[Message], *remedies: Sequence[Rewrite]) -> None:
            self._adopt(Conversation(messages, _TOOLS if self.shows_tools else []), *remedies)

        next_turn = [_ANSWER, _USER]
        in_text = self._calls_in_text
        as_user = rewrites.results_as_user
        adopt([*_tool_exchange(_CALL_ID), *next_turn], [in_text], [as_user], [in_text, as_user])
        adopt([*_tool_exchange("call_1"), *next_turn], [rewrites.shorten_call_ids])
        adopt([*_tool_exchange(_CALL_ID, "a00000002"), *next_turn], [rewrites.one_call_at_a_time])
        with_text = _tool_exchange(_CALL_ID, text="Text")
        question, call, result = with_text
        call_with_reasoning = {**call, "reasoning_content": "Thought", "thinking": "Thought"}
        adopt(with_text, [rewrites.text_before_calls], [rewrites.text_in_result])
        adopt([question, call_with_reasoning, result], [rewrites.reasoning_in_text])
        adopt([*with_text, *next_turn], [rewrites.old_text_before_calls], [rewrites.text_in_result])
        adopt([*_tool_exchange(_CALL_ID), _USER], [rewrites.answer_after_results])
        self._fit_parts([*_tool_exchange(_CALL_ID), *next_turn], "tool")


def _is_markup(text: str) -> bool:
    """Whether the text has both letters and punctuation. A bare word such as "assistant" is no marker."""
    return bool(re.search(r"[^\w\s]", text) and re.search(r"\w", text))
