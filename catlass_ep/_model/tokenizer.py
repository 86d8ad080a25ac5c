"""Text to tokens and back, with the model's chat template."""

import datetime
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import tokenizers

from catlass_ep._base.errors import ContextLengthError, InputError
from catlass_ep._model.messages import Conversation, text_of
from catlass_ep._model.templates.control_tokens import ControlTokens
from catlass_ep._model.templates.template import ChatTemplate
from catlass_ep._model.tokenizer_files import TokenizerFiles, parse_tokenizer, read_tokenizer_files

# Enough for any marker that opens or closes reasoning, even if it is spelled byte by byte.
_ENDING_TOKENS = 48


def check_unicode(what: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{what} is not valid Unicode: it holds {text[error.start]!r}") from None


class Tokenizer:
    """It reads its files at once, so that they may change afterwards.

    A fault in them is raised only at its first use, since a model can also run on token ids alone.
    """

    def __init__(self, folder: Path, context: int = 0) -> None:
        """With a ``context``, a text that is far too long for it is refused from its start alone."""
        self._folder = folder
        self._context = context
        self._templates: dict[str, ChatTemplate] = {}
        self._control_tokens: dict[ChatTemplate, ControlTokens] = {}
        self._opening: tuple[datetime.date | None, list[int]] = None, []
        self._files_or_fault: TokenizerFiles | str
        try:
            self._files_or_fault = read_tokenizer_files(folder)
        except InputError as error:
            self._files_or_fault = str(error)

    @cached_property
    def added_ids(self) -> dict[str, int]:
        return {token.content: id_ for id_, token in self._tokenizer.get_added_tokens_decoder().items()}

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokenizer's own end token, which a model's config may fail to name."""
        end = self._named_tokens.get("eos_token")
        return frozenset(id_ for id_, text in self._special.items() if text == end)

    def special_tokens_in(self, texts: Collection[str]) -> frozenset[str]:
        return frozenset(token for token in self._special.values() if any(token in text for text in texts))

    def encode(
        self, prompt: str, use_template: bool = True, system: str | None = None, skip_reasoning: bool = False
    ) -> list[int]:
        """Wraps the prompt as a user's turn, if the model has a chat template.

        With ``skip_reasoning``, the model's next token is the first of its answer.
        """
        if not isinstance(prompt, str):
            hint = "give a message's content" if isinstance(prompt, dict) else "stream takes token ids"
            raise InputError(f"a prompt is a {type(prompt).__name__}, but must be text; {hint}")
        if not isinstance(system, str | None):
            raise InputError(f"system is a {type(system).__name__}, but must be text")
        if use_template and self._files.templates:
            turns = [("system", system), ("user", prompt)]
            conversation = Conversation(
                [{"role": role, "content": text} for role, text in turns if text is not None]
            )
            ids = self.encode_chat(conversation)
            if skip_reasoning:
                ids += self.encode_continuation(
                    self.template().reply_format.text_before_answer(self.ending(ids))
                )
            return ids
        if system is not None:
            raise InputError("a system message needs the chat template, and none is in use")
        return self._ids(prompt, add_special_tokens=True)

    def encode_chat(self, conversation: Conversation) -> list[int]:
        """All of the conversation reaches the prompt, and stays text even where it spells a control token."""
        template = self.template(bool(conversation.tools))
        try:
            # A template writes its own start token.
            return self._control_tokens_of(template).encode(conversation, self.encode_continuation)
        except MemoryError:
            for message in conversation.messages:
                self._refuse_far_too_long(text_of(message))
            raise InputError(f"there is no memory left for the chat template of {self._folder}") from None
        except RecursionError:
            raise InputError("the messages or the tools are nested too deeply") from None

    def encode_continuation(self, text: str) -> list[int]:
        return self._ids(text, add_special_tokens=False)

    def ending(self, ids: list[int]) -> str:
        """The last few tokens of a prompt, with the special ones."""
        return self.decode(ids[-_ENDING_TOKENS:], self.added_ids)

    def opening_length(self, ids: list[int]) -> int:
        """The number of tokens in the template's own opening, if the prompt starts with that, or else 0."""
        # An opening may hold the date.
        today = datetime.date.today()
        if self._opening[0] != today:
            try:
                self._opening = today, self.encode_continuation(self.template().opening())
            except InputError:  # a prompt that needs the template gets this error
                self._opening = today, []
        opening = self._opening[1]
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

    def description(self) -> str:
        return str(self._tokenizer.to_str())

    def decode(self, tokens: list[int], shown: Collection[str] = ()) -> str:
        """Leaves out special tokens, except those that are ``shown``."""
        kept = [token for token in tokens if token not in self._special or self._special[token] in shown]
        return str(self._tokenizer.decode(kept, skip_special_tokens=False))

    def template(self, has_tools: bool = False) -> ChatTemplate:
        """Of several templates, the one that transformers would take."""
        sources = self._files.templates
        name = "tool_use" if has_tools and "tool_use" in sources else "default"
        if name not in sources:
            which = " named 'default'" if sources else ""
            raise InputError(f"{self._folder} has no chat template{which}, which a conversation needs")
        if name not in self._templates:
            description = self._files.config.get("response_template")
            self._templates[name] = ChatTemplate(
                sources[name], self._folder, self._named_tokens, self.added_ids, description
            )
        return self._templates[name]

    def prepare(self) -> None:
        """Does the slow work of first uses, which would hold up a server's other requests."""
        self.encode("", False)
        if "default" in self._files.templates:
            for has_tools in (False, True):
                self._control_tokens_of(self.template(has_tools)).prepare()

    def _control_tokens_of(self, template: ChatTemplate) -> ControlTokens:
        if template not in self._control_tokens:
            self._control_tokens[template] = ControlTokens(self._tokenizer, template)
        return self._control_tokens[template]

    @property
    def _files(self) -> TokenizerFiles:
        if isinstance(self._files_or_fault, str):
            raise InputError(self._files_or_fault)
        return self._files_or_fault

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        return parse_tokenizer(self._folder, self._files.description)

    @cached_property
    def _special(self) -> dict[int, str]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {id_: token.content for id_, token in added.items() if token.special}

    @cached_property
    def _named_tokens(self) -> dict[str, str | None]:
        return {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in self._files.config.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        check_unicode("the prompt", text)
        self._refuse_far_too_long(text)
        return self._encoded(text, add_special_tokens)

    def _refuse_far_too_long(self, text: str) -> None:
        length = 16 * self._context
        while 0 < length < len(text):
            # Cutting a text changes only its last few tokens.
            if (count := len(self._encoded(text[:length], False))) > 2 * self._context:
                raise ContextLengthError(
                    f"the prompt has over {count} tokens, but the model's context holds {self._context}"
                )
            length *= 2

    def _encoded(self, text: str, add_special_tokens: bool) -> list[int]:
        tokenizer = self._tokenizer
        try:
            # Unlike `encode`, this lets other threads run meanwhile.
            return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"the tokenizer of {self._folder} failed: {error}") from None
