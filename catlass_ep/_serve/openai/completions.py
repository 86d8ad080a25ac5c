"""/v1/completions."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any

from pydantic import Field

from catlass_ep._engine.chat import params_with_defaults
from catlass_ep._engine.constraint import plain_grammar
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import LogprobCount
from catlass_ep._engine.request import Piece, Request
from catlass_ep._engine.sampling import Logprob
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json
from catlass_ep._serve.models import LanguageModel, cache_owner
from catlass_ep._serve.openai.bodies import GenerationBody, TextsOrTokens, not_implemented, one_or_more
from catlass_ep._serve.openai.generation import (
    Choice,
    Generation,
    Spelling,
    check_prompt_tokens,
    finite,
    prompt_field,
)

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class _Body(GenerationBody):
    prompt: TextsOrTokens = ""
    echo: bool = False
    logprobs: LogprobCount | None = None
    best_of: Annotated[int, Field(ge=1)] = 1
    suffix: Annotated[None, not_implemented("put the model's tokens for infilling in the prompt")] = None


class Completion(Generation):
    id_prefix = "cmpl-"
    whole_kind = "text_completion"
    chunk_kind = "text_completion"

    def __init__(self, model: LanguageModel, content: Json, key_index: int) -> None:
        body = _Body.read(content)
        if body.best_of > body.n:
            raise Refusal(
                f"best_of is {body.best_of}, but choosing among more than the n answers is not implemented; "
                "raise n, and choose by their logprobs",
                "best_of",
            )
        with prompt_field(model.engine, "prompt"):
            choices = list(_choices(model.engine, body, cache_owner(key_index, body.cache_salt)))
        super().__init__(model, body, choices)


def _choices(engine: Engine, body: _Body, owner: str) -> Iterator[Choice]:
    sources = one_or_more("prompt", body.prompt)
    settings = {"max_new_tokens": _DEFAULT_MAX_TOKENS, "logprobs": body.logprobs}
    params = params_with_defaults(engine, settings | body.settings(len(sources)))
    grammar = None
    if params.json_schema is not None or params.grammar is not None:
        grammar = plain_grammar(engine.token_bytes, params)
    spelling = Spelling(engine)
    for prompt in _prompts(engine, spelling, sources, body.n):
        for sample in range(body.n):
            request = engine.request(
                prompt.tokens,
                params if params.seed is None else replace(params, seed=params.seed + sample),
                text=True,
                scored_from=1 if body.echo and body.logprobs is not None else None,
                owner=owner,
                constraint=grammar.constraint() if grammar else None,
            )
            yield _TextChoice(engine, spelling, request, prompt, body.echo)


class _Offsets:
    """Finds the character at which each token starts. The tokens of one character share its place."""

    def __init__(self, start: int = 0) -> None:
        self._length = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, spelled: bytes) -> int:
        self._length += len(self._decoder.decode(spelled[:1]))
        is_within_character = bool(self._decoder.getstate()[0])
        start = self._length - (bool(spelled) and not is_within_character)
        self._length += len(self._decoder.decode(spelled[1:]))
        return start


class _Prompt:
    """A text as the client wrote it, or token ids with the text that they spell."""

    def __init__(self, engine: Engine, spelling: Spelling, source: str | list[int]) -> None:
        self._tokenizer = engine.tokenizer
        self._spelling = spelling
        self._source = source
        self.tokens = engine.tokenizer.encode(source, False) if isinstance(source, str) else source

    @cached_property
    def text(self) -> str:
        if isinstance(self._source, str):
            return self._source
        return b"".join(map(self._spelling.bytes_of, self.tokens)).decode(errors="replace")

    @cached_property
    def offsets(self) -> list[int]:
        if isinstance(self._source, str):
            return self._tokenizer.token_starts(self._source)
        return list(map(_Offsets().add, map(self._spelling.bytes_of, self.tokens)))


def _prompts(engine: Engine, spelling: Spelling, sources: Iterable[Any], n: int) -> list[_Prompt]:
    prompts = []
    token_count = 0
    for source in sources:
        prompts.append(_Prompt(engine, spelling, source))
        token_count += len(prompts[-1].tokens)
        # The engine has a better message for one prompt that is too long.
        check_prompt_tokens(n * min(token_count, len(prompts) * engine.longest), "prompt")
    return prompts


class _TextChoice(Choice):
    def __init__(
        self, engine: Engine, spelling: Spelling, request: Request, prompt: _Prompt, echoes: bool
    ) -> None:
        self.request = request
        self._tokenizer = engine.tokenizer
        self._spelling = spelling
        self._prompt = prompt
        self._owes_echo = echoes
        self._unsent_text: list[str] = []
        self._text_length = 0
        self._offsets: list[int] = []  # of the answer's tokens, within the answer
        self._sent_tokens = 0
        self._counter = _Offsets()

    def add(self, piece: Piece) -> None:
        self._unsent_text += filter(None, [piece.text])
        self._text_length += len(piece.text)
        if piece.token is not None and self.request.params.logprobs is not None:
            spelled = self._spelling.bytes_of(piece.token)
            # An answer's text leaves out special tokens.
            is_shown = spelled.isspace() or self._tokenizer.decode([piece.token])
            self._offsets.append(self._counter.add(spelled if is_shown else b""))

    def chunk(self, is_last: bool) -> Json | None:
        if not (self._unsent_text or self._owes_echo or is_last):
            return None
        chunk = {
            "text": "".join([self._prompt.text if self._owes_echo else "", *self._unsent_text]),
            "logprobs": None if self.request.params.logprobs is None else self._logprobs(is_last),
            "finish_reason": self.request.finish if is_last else None,
        }
        self._unsent_text = []
        self._owes_echo = False
        self._sent_tokens = len(self._offsets)
        return chunk

    def whole(self) -> Json:
        return self.chunk(is_last=True) or {}

    def _logprobs(self, is_last: bool) -> Json:
        """As with OpenAI, offsets count from the start of the prompt, whether or not that is echoed."""
        found: list[Logprob | None] = [*self.request.logprobs[self._sent_tokens : len(self._offsets)]]
        tokens = self.request.tokens[self._sent_tokens : len(self._offsets)]
        offsets = self._offsets[self._sent_tokens :]
        if is_last:
            # The tokens of a stop string are not in the text.
            offsets = [min(offset, self._text_length) for offset in offsets]
        offsets = [len(self._prompt.text) + offset for offset in offsets]
        if self._owes_echo:
            # Nothing predicts the first token.
            found = [None, *self.request.prompt_logprobs, *found]
            tokens = self.request.prompt + tokens
            offsets = self._prompt.offsets + offsets
        return {
            "tokens": list(map(self._name_of, tokens)),
            "text_offset": offsets,
            "token_logprobs": [entry and finite(entry.logprob) for entry in found],
            "top_logprobs": [entry and partial(self._alternatives, entry) for entry in found],
        }

    def _alternatives(self, entry: Logprob) -> Json:
        """With the token that was taken, even if it is not among the likeliest."""
        named: Json = {}
        for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
            named.setdefault(self._name_of(token), finite(logprob))
        return named

    def _name_of(self, token: int) -> str:
        spelled = self._spelling.bytes_of(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            # OpenAI's form for a part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)
