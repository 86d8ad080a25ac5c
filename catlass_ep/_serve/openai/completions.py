"""/v1/completions."""

import codecs
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Annotated, Any

from pydantic import Field

from catlass_ep._engine.chat import params_with_defaults
from catlass_ep._engine.constraint import plain_grammar
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import LogprobCount
from catlass_ep._engine.request import Piece, Request
from catlass_ep._engine.sampling import Logprob
from catlass_ep._serve.bodies import not_implemented
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json
from catlass_ep._serve.models import LanguageModel, cache_owner
from catlass_ep._serve.openai.bodies import GenerationBody, TextsOrTokens, one_or_more
from catlass_ep._serve.openai.generation import (
    Choice,
    Generation,
    TokenBytes,
    check_prompt_tokens,
    finite_logprob,
)
from catlass_ep._serve.prompts import reporting_long_prompt

_DEFAULT_MAX_TOKENS = 16  # the same default as OpenAI's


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

    def __init__(self, model: LanguageModel, content: Json, key_id: str) -> None:
        body = _Body.read(content)
        if body.best_of > body.n:
            raise Refusal(
                f"best_of is {body.best_of}, but choosing among more than the n answers is not implemented; "
                "raise n, and choose by their logprobs",
                "best_of",
            )
        with reporting_long_prompt(model.engine, "prompt"):
            choices = list(_choices(model, body, cache_owner(key_id, body.cache_salt)))
        super().__init__(model, body, choices)


def _choices(model: LanguageModel, body: _Body, owner: str) -> Iterator[Choice]:
    engine = model.engine
    sources = one_or_more("prompt", body.prompt)
    limit = engine.sampling_defaults.get("max_new_tokens", _DEFAULT_MAX_TOKENS)
    settings = {"max_new_tokens": limit, "logprobs": body.logprobs}
    params = params_with_defaults(engine, settings | body.settings(len(sources)))
    grammar = plain_grammar(engine.token_bytes, params) if params.has_grammar else None
    token_bytes = TokenBytes(engine)
    for prompt in _prompts(engine, token_bytes, sources, body.n):
        for sample in range(body.n):
            request = engine.request(
                prompt.tokens,
                params.for_sample(sample),
                text=True,
                scored_from=1 if body.echo and body.logprobs is not None else None,
                owner=owner,
                adapter=model.adapter,
                constraint=grammar.constraint() if grammar else None,
            )
            yield _TextChoice(engine, token_bytes, request, prompt, body.echo)


class _OffsetFinder:
    """Finds each token's offset in the text, in characters. Tokens that split a character get its offset."""

    def __init__(self) -> None:
        self._length = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, data: bytes) -> int:
        self._length += len(self._decoder.decode(data[:1]))
        first_byte_ends_character = bool(data) and not self._decoder.getstate()[0]
        start = self._length - 1 if first_byte_ends_character else self._length
        self._length += len(self._decoder.decode(data[1:]))
        return start


class _Prompt:
    """One prompt, given as text or as token ids, with both forms and each token's offset in the text."""

    def __init__(self, engine: Engine, token_bytes: TokenBytes, source: str | list[int]) -> None:
        self._tokenizer = engine.tokenizer
        self._token_bytes = token_bytes
        self._source = source
        self.tokens = engine.tokenizer.encode(source, False) if isinstance(source, str) else source

    @cached_property
    def text(self) -> str:
        if isinstance(self._source, str):
            return self._source
        return b"".join(map(self._token_bytes.bytes_of, self.tokens)).decode(errors="replace")

    @cached_property
    def offsets(self) -> list[int]:
        if isinstance(self._source, str):
            return self._tokenizer.token_starts(self._source)
        return list(map(_OffsetFinder().add, map(self._token_bytes.bytes_of, self.tokens)))


def _prompts(engine: Engine, token_bytes: TokenBytes, sources: Iterable[Any], n: int) -> list[_Prompt]:
    prompts = []
    token_count = 0
    for source in sources:
        prompts.append(_Prompt(engine, token_bytes, source))
        token_count += len(prompts[-1].tokens)
        # Cap the count, so that a prompt longer than the context gets the engine's clearer error instead.
        check_prompt_tokens(n * min(token_count, len(prompts) * engine.longest), "prompt")
    return prompts


class _TextChoice(Choice):
    def __init__(
        self, engine: Engine, token_bytes: TokenBytes, request: Request, prompt: _Prompt, echoes: bool
    ) -> None:
        self.request = request
        self._tokenizer = engine.tokenizer
        self._token_bytes = token_bytes
        self._prompt = prompt
        self._is_echo_unsent = echoes
        self._unsent_text: list[str] = []
        self._text_length = 0
        self._offsets: list[int] = []  # each answer token's offset in the answer's text
        self._sent_tokens = 0
        self._offset_finder = _OffsetFinder()

    def add(self, piece: Piece) -> None:
        if piece.text:
            self._unsent_text.append(piece.text)
        self._text_length += len(piece.text)
        if piece.token is not None and self.request.params.logprobs is not None:
            data = self._token_bytes.bytes_of(piece.token)
            # A special token is left out of the answer's text, so it must not advance the offsets.
            is_shown = data.isspace() or self._tokenizer.decode([piece.token])
            self._offsets.append(self._offset_finder.add(data if is_shown else b""))

    def chunk(self, is_last: bool) -> Json | None:
        if not (self._unsent_text or self._is_echo_unsent or is_last):
            return None
        chunk = {
            "text": "".join([self._prompt.text if self._is_echo_unsent else "", *self._unsent_text]),
            "logprobs": None if self.request.params.logprobs is None else self._logprobs(is_last),
            "finish_reason": self.request.finish if is_last else None,
        }
        self._unsent_text = []
        self._is_echo_unsent = False
        self._sent_tokens = len(self._offsets)
        return chunk

    def whole(self) -> Json:
        return self.chunk(is_last=True) or {}

    def _logprobs(self, is_last: bool) -> Json:
        """The unsent tokens' log-probabilities. Offsets count from the prompt's start, even without echo."""
        found: list[Logprob | None] = [*self.request.logprobs[self._sent_tokens : len(self._offsets)]]
        tokens = self.request.tokens[self._sent_tokens : len(self._offsets)]
        offsets = self._offsets[self._sent_tokens :]
        if is_last:
            # The tokens of a stop string are cut from the text, so clamp their offsets to its end.
            offsets = [min(offset, self._text_length) for offset in offsets]
        offsets = [len(self._prompt.text) + offset for offset in offsets]
        if self._is_echo_unsent:
            # The prompt's first token has no log-probability, since no token comes before it.
            found = [None, *self.request.prompt_logprobs, *found]
            tokens = self.request.prompt + tokens
            offsets = self._prompt.offsets + offsets
        return {
            "tokens": list(map(self._text_of, tokens)),
            "text_offset": offsets,
            "token_logprobs": [entry and finite_logprob(entry.logprob) for entry in found],
            "top_logprobs": [entry and partial(self._alternatives, entry) for entry in found],
        }

    def _alternatives(self, entry: Logprob) -> Json:
        """The likeliest tokens by their text, plus the chosen token if it is not among them."""
        by_text: Json = {}
        for token, logprob in (entry.top | {entry.token: entry.logprob}).items():
            by_text.setdefault(self._text_of(token), finite_logprob(logprob))
        return by_text

    def _text_of(self, token: int) -> str:
        data = self._token_bytes.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            # This is how OpenAI writes a token that is only a part of a UTF-8 character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
