"""/v1/messages and /v1/messages/count_tokens."""

import uuid

from catlass_ep._engine.chat import ChatPrompt
from catlass_ep._serve.anthropic.body import Body
from catlass_ep._serve.anthropic.conversation import chat_input
from catlass_ep._serve.anthropic.errors import error_object
from catlass_ep._serve.blocks import Block, BlockReply, sealed
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.json_text import Json, named_event
from catlass_ep._serve.models import LanguageModel
from catlass_ep._serve.prompts import chat_prompt, reporting_long_prompt
from catlass_ep._serve.work import FinishedWork, Work


def count_tokens(model: LanguageModel, content: Json, key_id: str) -> Work:
    with reporting_long_prompt(model.engine, "messages"):
        return FinishedWork({"input_tokens": _prompt(model, Body.read(content), key_id).token_count})


def _prompt(model: LanguageModel, body: Body, key_id: str) -> ChatPrompt:
    # Anthropic's clients take a reply's first block for its text, unless they have asked for thinking.
    chat = chat_input(body, thinks_by_default=bool(model.engine.tokenizer.template_choice.thinking))
    return chat_prompt(model, chat, body.settings(), key_id, body.cache_salt)


class MessageReply(BlockReply):
    keep_alive = named_event("ping")

    def __init__(self, model: LanguageModel, content: Json, key_id: str) -> None:
        body = Body.read(content)
        with reporting_long_prompt(model.engine, "messages"):
            super().__init__(model, _prompt(model, body, key_id).turn(), body.stream)
        self._shows_thinking = not (body.thinking and body.thinking.display == "omitted")
        self._common_fields = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model.name,
        }

    def whole(self) -> Json:
        content = list(map(self._whole_block, self.blocks))
        return self._common_fields | {"content": content, **self._stop(), "usage": self._usage()}

    def start_events(self) -> bytes:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return named_event("message_start", message=self._common_fields | empty)

    def opening_events(self, block: Block) -> bytes:
        return named_event("content_block_start", index=block.index, content_block=_empty_block(block))

    def piece_events(self, block: Block, piece: str) -> bytes:
        if block.kind == "call":
            return _delta_event(block, "input_json_delta", partial_json=piece)
        if block.kind == "text":
            return _delta_event(block, "text_delta", text=piece)
        return _delta_event(block, "thinking_delta", thinking=piece) if self._shows_thinking else b""

    def closing_events(self, block: Block) -> bytes:
        stop = named_event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        return _delta_event(block, "signature_delta", signature=sealed(block.text)) + stop

    def end_events(self) -> bytes:
        return named_event("message_delta", delta=self._stop(), usage=self._usage()) + named_event(
            "message_stop"
        )

    def error_event(self, refusal: Refusal) -> bytes:
        return named_event("error", error=error_object(refusal))

    def _whole_block(self, block: Block) -> Json:
        empty = _empty_block(block)
        if block.call:
            return empty | {"input": block.call.arguments}
        if block.kind == "text":
            return empty | {"text": block.text}
        return empty | {
            "thinking": block.text if self._shows_thinking else "",
            "signature": sealed(block.text),
        }

    def _stop(self) -> Json:
        turn = self.turn
        finish = turn.result().finish
        if finish == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if turn.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": turn.stop_string}
        if finish == "stop":
            return {"stop_reason": "end_turn", "stop_sequence": None}
        is_at_limit = turn.token_count == turn.request.params.max_new_tokens
        reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Unlike OpenAI's, Anthropic's ``input_tokens`` leave out the cached ones."""
        counts = self.token_counts()
        return {
            "input_tokens": counts.prompt - counts.cached,
            "cache_read_input_tokens": counts.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.completion,
            "output_tokens_details": {"thinking_tokens": self.turn.reasoning_tokens},
        }


def _empty_block(block: Block) -> Json:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": {}}
    if block.kind == "text":
        return {"type": "text", "text": ""}
    return {"type": "thinking", "thinking": "", "signature": ""}


def _delta_event(block: Block, kind: str, **fields: str) -> bytes:
    return named_event("content_block_delta", index=block.index, delta={"type": kind, **fields})
