"""/tokenize and /detokenize, with the fields of vLLM and of llama.cpp."""

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Annotated, Literal

from pydantic import Field

from catlass_ep._base.validation import ListOf
from catlass_ep._engine.chat_input import ChatInput
from catlass_ep._model.messages import MessageFields
from catlass_ep._model.templates.choice import ReasoningEffort
from catlass_ep._model.tokenizer import check_unicode
from catlass_ep._serve.bodies import RequestBody, not_implemented
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json
from catlass_ep._serve.models import LanguageModel, Model
from catlass_ep._serve.openai.generation import TokenBytes
from catlass_ep._serve.prompts import chat_prompt, reporting_long_prompt
from catlass_ep._serve.retrieval.encoding import naming_field
from catlass_ep._serve.work import FinishedWork, Work

MOST_CHARACTERS = 1_000_000
MOST_TOKENS = 1_000_000
_LARGEST_ID = 2**31 - 1


class _TokenizeBody(RequestBody):
    # vLLM's fields.
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    messages: ListOf[MessageFields] | None = None
    tools: ListOf[Json] | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool = True
    continue_final_message: Literal[False] = False
    chat_template: Annotated[None, not_implemented("start the server with --chat-template")] = None
    # llama.cpp's.
    content: str | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool = False


class _DetokenizeBody(RequestBody):
    tokens: ListOf[Annotated[int, Field(ge=0, le=_LARGEST_ID)]]


def tokenize(model: Model, content: Json, key_id: str) -> Work:
    body = _TokenizeBody.read(content)
    body.only_one_of("prompt", "content", "messages")
    ids = _of_text(model, body) if body.messages is None else _of_messages(model, body, content, key_id)
    reply: Json = {"count": len(ids), "max_model_len": model.longest, "tokens": ids}
    # Both caches keep a long reply small, since it then repeats the same objects.
    if body.with_pieces:
        reply["tokens"] = list(map(cache(_describer(model)), ids))
    if body.return_token_strs:
        reply["token_strs"] = list(map(cache(model.vocabulary.id_to_token), ids))
    return FinishedWork(reply)


def detokenize(model: Model, content: Json, _: str) -> Work:
    ids = _DetokenizeBody.read(content).tokens
    if len(ids) > MOST_TOKENS:
        raise Refusal(f"tokens has {len(ids):,} ids, but the limit is {MOST_TOKENS:,}", "tokens")
    # The tokenizer would drop an unknown id without a word.
    for id_ in set(ids):
        if model.vocabulary.id_to_token(id_) is None:
            raise Refusal(f"tokens has the id {id_}, which the tokenizer of {model.name} lacks", "tokens")
    # Unlike decode, the batch call releases the GIL.
    (text,) = model.vocabulary.decode_batch([ids], skip_special_tokens=False)
    return FinishedWork({"prompt": text, "content": text})


def _of_text(model: Model, body: _TokenizeBody) -> list[int]:
    param = "prompt" if body.content is None else "content"
    text = body.prompt if body.content is None else body.content
    if text is None:
        raise Refusal("the request has no prompt, content or messages", param)
    if len(text) > MOST_CHARACTERS:
        raise Refusal(f"{param} has {len(text):,} characters, but the limit is {MOST_CHARACTERS:,}", param)
    with naming_field(param):
        check_unicode(param, text)
    parses_special = not model.vocabulary.encode_special_tokens
    if body.parse_special not in (None, parses_special):
        way = "become" if parses_special else "never become"
        raise Refusal(
            f"parse_special cannot be changed; for {model.name}, texts {way} special tokens", "parse_special"
        )
    body.only_one_of("add_special_tokens", "add_special")
    asked = body.add_special if body.add_special_tokens is None else body.add_special_tokens
    # vLLM adds the start and end tokens by default, and llama.cpp does not.
    adds_special = param == "prompt" if asked is None else asked
    return list(model.vocabulary.encode_batch_fast([text], add_special_tokens=adds_special)[0].ids)


def _of_messages(model: Model, body: _TokenizeBody, content: Json, key_id: str) -> list[int]:
    """The prompt that a chat completion would get."""
    if not isinstance(model, LanguageModel):
        raise Refusal(f"{model.name} is an encoder, which takes no messages", "messages")
    if body.add_special_tokens or body.add_special:
        raise Refusal(
            "messages take no further special tokens; the chat template writes those", "add_special_tokens"
        )
    # Pass on the raw messages, because the validated ones have lost unknown keys and key order.
    chat = ChatInput(
        content["messages"],
        body.tools or (),
        template_variables=body.chat_template_kwargs,
        reasoning_effort=body.reasoning_effort,
    )
    with reporting_long_prompt(model.engine, "messages"):
        prompt = chat_prompt(model, chat, {}, key_id, body.cache_salt)
    return prompt.ids if body.add_generation_prompt else prompt.ids[: prompt.history_length]


def _describer(model: Model) -> Callable[[int], Json]:
    """llama.cpp shows a token's text, or its bytes if those are only part of a character."""
    if not isinstance(model, LanguageModel):
        return lambda id_: {"id": id_, "piece": model.vocabulary.id_to_token(id_)}
    token_bytes = TokenBytes(model.engine)

    def describe(id_: int) -> Json:
        data = token_bytes.bytes_of(id_)
        with contextlib.suppress(UnicodeDecodeError):
            return {"id": id_, "piece": data.decode()}
        return {"id": id_, "piece": list(data)}

    return describe
