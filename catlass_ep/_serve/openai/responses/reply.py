"""Writes a response, whole or as a stream of events."""

import itertools
import time
import uuid
from typing import Any

from catlass_ep._engine.chat import ChatPrompt
from catlass_ep._serve.blocks import Block, BlockReply, sealed
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json, named_event
from catlass_ep._serve.models import LanguageModel
from catlass_ep._serve.openai.errors import error_body
from catlass_ep._serve.openai.responses.body import ResponseBody
from catlass_ep._serve.openai.responses.conversation import chat_input, function_names
from catlass_ep._serve.prompts import chat_prompt, reporting_long_prompt
from catlass_ep._serve.work import FinishedWork, Work

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
# The events with a block's text are named after these.
_TEXT_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def count_input_tokens(model: LanguageModel, content: Json, key_id: str) -> Work:
    with reporting_long_prompt(model.engine, "input"):
        count = _prompt(model, ResponseBody.read(content), key_id).token_count
    return FinishedWork({"object": "response.input_tokens", "input_tokens": count})


def _prompt(model: LanguageModel, body: ResponseBody, key_id: str) -> ChatPrompt:
    return chat_prompt(model, chat_input(body), body.settings(), key_id, body.cache_salt)


class ResponseReply(BlockReply):
    def __init__(self, model: LanguageModel, content: Json, key_id: str) -> None:
        body = ResponseBody.read(content)
        with reporting_long_prompt(model.engine, "input"):
            super().__init__(model, _prompt(model, body, key_id).turn(), body.stream)
        self._id = uuid.uuid4().hex
        self._function_names = function_names(body)
        self._seals_reasoning = "reasoning.encrypted_content" in body.include
        self._event_numbers = itertools.count()
        self._common_fields: Json = _repeated_fields(body) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "store": False,
            "output": [],
            "error": None,
            "incomplete_details": None,
        }

    def whole(self) -> Json:
        response = self._common_fields | {
            "output": list(map(self._item, self.blocks)),
            "usage": self._usage(),
        }
        if self._is_cut_short:
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"status": "completed", "completed_at": int(time.time())}

    def start_events(self) -> bytes:
        response = self._common_fields | {"status": "in_progress"}
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def opening_events(self, block: Block) -> bytes:
        events = self._event("output_item.added", output_index=block.index, item=self._empty_item(block))
        if not block.call:
            events += self._block_event("content_part.added", block, part=_part(block, ""))
        return events

    def piece_events(self, block: Block, piece: str) -> bytes:
        return self._text_event("delta", block, delta=piece)

    def closing_events(self, block: Block) -> bytes:
        if block.call:
            name = self._function_names[block.call.name].name
            events = self._text_event("done", block, name=name, arguments=block.text)
        else:
            events = self._text_event("done", block, text=block.text)
            events += self._block_event("content_part.done", block, part=_part(block, block.text))
        return events + self._event("output_item.done", output_index=block.index, item=self._item(block))

    def end_events(self) -> bytes:
        response = self.whole()
        return self._event(response["status"], response=response)

    def error_event(self, refusal: Refusal) -> bytes:
        """Some clients watch for the first of these two events, and some for the second."""
        body = error_body(refusal)
        fields = {"code": refusal.code, "message": refusal.message, "param": refusal.param}
        error = named_event("error", sequence_number=next(self._event_numbers), **fields, **body)
        code = "server_error" if body["error"]["type"] == "server_error" else "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": refusal.message}}
        return error + self._event("failed", response=self._common_fields | failure)

    @property
    def _is_cut_short(self) -> bool:
        return self.turn.request.finish != "stop"

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _empty_item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "in_progress"}
        if block.call:
            name = self._function_names[block.call.name].model_dump(exclude_defaults=True)
            return {**item, "type": "function_call", "call_id": block.call.id, **name, "arguments": ""}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": []}
        return {**item, "type": "reasoning", "summary": [], "content": []}

    def _item(self, block: Block) -> Json:
        item = self._empty_item(block) | {"status": "completed"}
        if block.call:
            return item | {"arguments": block.text}
        if block is self.blocks[-1] and self._is_cut_short:
            item["status"] = "incomplete"
        if block.kind == "reasoning" and self._seals_reasoning:
            item["encrypted_content"] = sealed(block.text)
        return item | {"content": [_part(block, block.text)]}

    def _usage(self) -> Json:
        counts = self.token_counts()
        return {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.completion,
            "output_tokens_details": {"reasoning_tokens": self.turn.reasoning_tokens},
            "total_tokens": counts.prompt + counts.completion,
        }

    def _text_event(self, stage: str, block: Block, **fields: Any) -> bytes:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._block_event(f"{_TEXT_EVENTS[block.kind]}.{stage}", block, **fields)

    def _block_event(self, event: str, block: Block, **fields: Any) -> bytes:
        if not block.call:
            fields["content_index"] = 0
        return self._event(event, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, event: str, **fields: Any) -> bytes:
        return named_event(f"response.{event}", sequence_number=next(self._event_numbers), **fields)


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _repeated_fields(body: ResponseBody) -> Json:
    """The fields of the request that its response repeats."""
    names = {"metadata", "max_output_tokens", "temperature", "top_p", "parallel_tool_calls", "reasoning"}
    choice = body.tool_choice
    text_format = body.text.format
    has_schema = text_format.type == "json_schema"
    return body.model_dump(include=names) | {
        "instructions": body.instructions or None,
        "text": {
            "format": text_format.model_dump(by_alias=True) if has_schema else {"type": text_format.type}
        },
        "tools": [tool.model_dump() for tool in body.tools],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_defaults=True),
    }
