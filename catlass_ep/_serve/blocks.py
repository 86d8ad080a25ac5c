"""A reply as a list of blocks, each with reasoning, text or a tool call, as the newer APIs send it."""

import base64
import json
from abc import abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Literal

from catlass_ep._engine.chat import Turn
from catlass_ep._model.replies.reader import ToolCall
from catlass_ep._serve.json_text import Json, encode
from catlass_ep._serve.models import LanguageModel
from catlass_ep._serve.work import TokenCounts, Work

_SEALED = "catlass-ep-1:"


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Of a call, this is the arguments in JSON."""
        return "".join(self.pieces)


class BlockReply(Work):
    """Runs one turn of a chat. A subclass says how its API writes the reply, and each event of a stream.

    A call is sent only once it is complete. These APIs cannot take a block back, and their clients would run
    a call that turns out to be malformed or is cut short.
    """

    def __init__(self, model: LanguageModel, turn: Turn, streams: bool) -> None:
        self.streams = streams
        self.model = model
        self.turn = turn
        self.blocks: list[Block] = []

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def start_events(self) -> bytes: ...

    @abstractmethod
    def opening_events(self, block: Block) -> bytes: ...

    @abstractmethod
    def piece_events(self, block: Block, piece: str) -> bytes: ...

    @abstractmethod
    def closing_events(self, block: Block) -> bytes: ...

    @abstractmethod
    def end_events(self) -> bytes: ...

    def reply(self) -> Generator[bytes, None, None]:
        with closing(self._read()) as pieces:
            if self.streams:
                yield from filter(None, self._events(pieces))
                return
            for block, piece in pieces:
                block.pieces.append(piece)
        yield from encode(self.whole())

    def cancel(self) -> None:
        self.turn.request.cancel()

    def token_counts(self) -> TokenCounts:
        request = self.turn.request
        return TokenCounts(len(request.prompt), request.reused, self.turn.token_count)

    def _events(self, pieces: Iterator[tuple[Block, str]]) -> Iterator[bytes]:
        yield self.start_events()
        for block, piece in pieces:
            if not block.pieces:
                if block.index:
                    yield self.closing_events(self.blocks[block.index - 1])
                yield self.opening_events(block)
            block.pieces.append(piece)
            yield self.piece_events(block, piece)
        if self.blocks:
            yield self.closing_events(self.blocks[-1])
        yield self.end_events()

    def _read(self) -> Generator[tuple[Block, str], None, None]:
        """Runs the turn, and yields each piece of the reply with the block that it belongs to."""
        turn = self.turn
        with closing(self.model.engine.follow([turn.request])) as pieces:
            for _, piece in pieces:
                calls_before = len(turn.tool_calls)
                delta = turn.add(piece)
                if delta.reasoning:
                    yield self._block_for("reasoning"), delta.reasoning
                if delta.text:
                    yield self._block_for("text"), delta.text
                for call in turn.tool_calls[calls_before:]:
                    self.blocks.append(Block("call", len(self.blocks), call))
                    yield self.blocks[-1], json.dumps(call.arguments, ensure_ascii=False)

    def _block_for(self, kind: Literal["reasoning", "text"]) -> Block:
        if not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(kind, len(self.blocks)))
        return self.blocks[-1]


def sealed(reasoning: str) -> str:
    """Reasoning for a field that clients send back unread. It is only encoded, since it is no secret."""
    return _SEALED + base64.b64encode(reasoning.encode()).decode()


def unsealed(text: str) -> str:
    """The reasoning that ``sealed`` has encoded. What another server has encrypted gives an empty text."""
    if not text.startswith(_SEALED):
        return ""
    try:
        return base64.b64decode(text.removeprefix(_SEALED)).decode()
    except ValueError:
        return ""
