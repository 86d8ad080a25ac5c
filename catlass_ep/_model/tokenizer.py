"""Text to tokens and back, with the model's chat template."""

import datetime
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from catlass_ep._base.errors import ContextLengthError, InputError
from catlass_ep._base.progress import note
from catlass_ep._model.messages import Conversation, text_of
from catlass_ep._model.templates.choice import TemplateChoice, has_thinking_switch
from catlass_ep._model.templates.control_tokens import ControlTokens, FillIn
from catlass_ep._model.templates.template import ChatTemplate
from catlass_ep._model.tokenizer_files import TokenizerFiles, parse_tokenizer, read_tokenizer_files

# This many tokens at a prompt's end cover any marker such as <think>, even if each byte is a token.
_ENDING_TOKENS = 48


def check_unicode(what: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid Unicode: it holds {text[error.start]!r}") from None


class Tokenizer:
    """A model's tokenizer and chat template. Its files are read at once, so they may be replaced later.

    An error in those files is raised only on first use, because a model can also run on token ids alone.
    """

    def __init__(self, folder: Path, context: int = 0) -> None:
        """``context`` is the model's context length. It lets us refuse a huge text without encoding it."""
        self._folder = folder
        self._context = context
        self.template_choice = TemplateChoice()
        self._templates: dict[str, ChatTemplate] = {}
        self._control_tokens: dict[ChatTemplate, ControlTokens] = {}
        self._opening_of_day: tuple[datetime.date | None, list[int]] = (None, [])
        self._files_or_error: TokenizerFiles | str
        try:
            self._files_or_error = read_tokenizer_files(folder)
        except InputError as error:
            self._files_or_error = str(error)

    @cached_property
    def added_ids(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self._tokenizer.get_added_tokens_decoder().items()}

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The id of the tokenizer's ``eos_token``, which some models' configs omit from their stop tokens."""
        end = self._files.named_tokens.get("eos_token")
        return frozenset(id_ for id_, text in self._special.items() if text == end)

    def special_tokens_in(self, texts: Collection[str]) -> frozenset[str]:
        return frozenset(token for token in self._special.values() if any(token in text for text in texts))

    def encode(
        self,
        prompt: str,
        use_template: bool = True,
        system: str | None = None,
        skip_reasoning: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Wraps the prompt as a user's turn, if the model has a chat template.

        ``skip_reasoning`` closes any reasoning that the template opens, so that the answer comes next.
        ``variables`` go to the template.
        """
        if not isinstance(prompt, str):
            hint = "give a message's content" if isinstance(prompt, dict) else "stream takes token ids"
            raise InputError(f"a prompt is a {type(prompt).__name__}, but must be text; {hint}")
        if not isinstance(system, str | None):
            raise InputError(f"system is a {type(system).__name__}, but must be text")
        if use_template and self.template_sources:
            turns = [("system", system), ("user", prompt)]
            messages = [{"role": role, "content": text} for role, text in turns if text is not None]
            ids = self.encode_chat(Conversation(messages, variables=dict(variables or {})))
            if skip_reasoning:
                before_answer = self.template().reply_format.text_before_answer(self.ending(ids))
                ids += self.encode_continuation(before_answer)
            return ids
        if system is not None:
            raise InputError("a system message needs the chat template, and none is in use")
        return self._checked_ids(prompt, add_special_tokens=True)

    def encode_chat(self, conversation: Conversation, fill_in: FillIn | None = None) -> list[int]:
        """Renders and encodes a conversation. A control token that a message spells stays ordinary text."""
        template = self.template(bool(conversation.tools))
        try:
            # Add no special tokens here, because the template writes the start token itself.
            return self._control_tokens_of(template).encode(conversation, self.encode_continuation, fill_in)
        except MemoryError:
            for message in conversation.messages:
                self._refuse_far_too_long(text_of(message))
            raise InputError(f"there is no memory left for the chat template of {self._folder}") from None
        except RecursionError:
            raise InputError("the messages or the tools are nested too deeply") from None

    def encode_continuation(self, text: str) -> list[int]:
        return self._checked_ids(text, add_special_tokens=False)

    def ending(self, ids: list[int]) -> str:
        """The text of a prompt's last few tokens, special tokens included."""
        return self.decode(ids[-_ENDING_TOKENS:], self.added_ids)

    def opening_length(self, ids: list[int]) -> int:
        """The length in tokens of ``ChatTemplate.opening`` if the prompt starts with it, and otherwise 0."""
        # Encode the opening again each day, because some templates write the date into it.
        today = datetime.date.today()
        if self._opening_of_day[0] != today:
            try:
                self._opening_of_day = today, self.encode_continuation(self.template().opening())
            except InputError:  # a missing or broken template matters only to chat prompts, which report it
                self._opening_of_day = today, []
        opening = self._opening_of_day[1]
        return len(opening) if ids[: len(opening)] == opening else 0

    def token_starts(self, text: str) -> list[int]:
        """For each token of ``encode(text, False)``, the index of its first character in the text."""
        starts = []
        previous_end = 0
        for start, end in self._tokenizer.encode_batch([text])[0].offsets:
            # Some tokenizers leave a token's leading space out of its span, and an added token has no span.
            starts.append(min(start, previous_end) if end else previous_end)
            previous_end = max(previous_end, end)
        return starts

    @property
    def backend(self) -> tokenizers.Tokenizer:
        """The tokenizers library's object, which knows no template and no limit."""
        return self._tokenizer

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())

    def decode(self, tokens: list[int], shown: Collection[str] = ()) -> str:
        """Returns the tokens' text without special tokens, except for those listed in ``shown``."""
        kept = [token for token in tokens if token not in self._special or self._special[token] in shown]
        return str(self._tokenizer.decode(kept, skip_special_tokens=False))

    def template(self, has_tools: bool = False) -> ChatTemplate:
        """The model's chat template. If it has several, this picks the same one as transformers."""
        sources = self.template_sources
        name = "tool_use" if has_tools and "tool_use" in sources else "default"
        if name not in sources:
            which = " named 'default'" if sources else ""
            raise InputError(f"{self._folder} has no chat template{which}, which a conversation needs")
        if name not in self._templates:
            response_template = self._files.config.get("response_template")
            choice = self.template_choice
            where = choice.file or self._folder
            self._templates[name] = ChatTemplate(
                sources[name],
                where,
                self._files.named_tokens,
                self.added_ids,
                response_template,
                choice.variables,
            )
        return self._templates[name]

    def choose_template(self, choice: TemplateChoice) -> None:
        """Applies a user's choice to all later prompts. Call this before the first request."""
        self.template_choice = choice
        self._templates.clear()
        if choice.file:
            self.template().check_usable()
        if choice.thinking is not None and not (
            self.template_sources and has_thinking_switch(self.template())
        ):
            note(f"Thinking stays as it is, since {choice.file or self._folder} has no switch for it.")

    def prepare(self) -> None:
        """Builds everything that is otherwise built on first use, which would stall a running server."""
        self.encode("", False)
        if "default" in self.template_sources:
            for has_tools in (False, True):
                self._control_tokens_of(self.template(has_tools)).prepare()

    def _control_tokens_of(self, template: ChatTemplate) -> ControlTokens:
        if template not in self._control_tokens:
            self._control_tokens[template] = ControlTokens(self._tokenizer, template)
        return self._control_tokens[template]

    @property
    def template_sources(self) -> Mapping[str, str]:
        choice = self.template_choice
        return {"default": choice.source} if choice.file else self._files.templates

    @property
    def _files(self) -> TokenizerFiles:
        if isinstance(self._files_or_error, str):
            raise InputError(self._files_or_error)
        return self._files_or_error

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        return parse_tokenizer(self._folder, self._files.tokenizer_json)

    @cached_property
    def _special(self) -> dict[int, str]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {id_: token.content for id_, token in added.items() if token.special}

    def _checked_ids(self, text: str, add_special_tokens: bool) -> list[int]:
        check_unicode("the prompt", text)
        self._refuse_far_too_long(text)
        return self._encoded(text, add_special_tokens)

    def _refuse_far_too_long(self, text: str) -> None:
        """Encodes ever longer prefixes, since encoding all of a huge text would take much time and memory."""
        length = 16 * self._context
        while 0 < length < len(text):
            count = len(self._encoded(text[:length], False))
            if count > 2 * self._context:  # a wide margin, since the cut may change the last few tokens
                raise ContextLengthError(
                    f"the prompt has over {count} tokens, but the model's context holds {self._context}"
                )
            length *= 2

    def _encoded(self, text: str, add_special_tokens: bool) -> list[int]:
        tokenizer = self._tokenizer
        try:
            # The batch call releases the GIL, which `encode` does not.
            return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise InputError(f"the tokenizer of {self._folder} failed: {error}") from None
