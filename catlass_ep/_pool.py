"""Runs a paged decoder on parts of several sequences at once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from catlass_ep import _graph_names as names
from catlass_ep._arrays import Array
from catlass_ep._decoder import BoundCache, Decoder, Logits

# The kernels' block of keys, so that each block is read as one stream.
PAGE_TOKENS = 128


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Span(NamedTuple):
    """A sequence's new tokens."""

    tokens: Sequence[int]
    end: int  # the sequence's length with them
    pages: Sequence[int]
    wanted: int  # how many of the last get logits
    planned: int  # the length that a prefill in chunks will reach


def paged_feeds(decoder: Decoder, spans: Sequence[Span]) -> dict[str, Array]:
    """All inputs but the pools."""
    table = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
    ids: list[int] = []
    rows: list[int] = []
    positions: list[int] = []
    for row, span in zip(table, spans, strict=True):
        row[: len(span.pages)] = span.pages
        ids += span.tokens
        rows += range(len(ids) - span.wanted, len(ids))
        positions += range(span.end - len(span.tokens), span.end)
    numbers = {
        decoder.folder.ids_name: ids,
        decoder.folder.positions_name: positions,
        names.Q_LENS: [len(span.tokens) for span in spans],
        names.KV_LENS: [span.end for span in spans],
        names.PLANNED_LENGTHS: [span.planned for span in spans],
        names.LOGITS_ROWS: rows,
    }
    return decoder.only_accepted(
        {names.BLOCK_TABLE: table} | {key: np.array(x, np.int64) for key, x in numbers.items()}
    )


class Pool:
    def __init__(self, decoder: Decoder, pages: int) -> None:
        self._decoder = decoder
        self._cache = BoundCache(decoder, pages, PAGE_TOKENS)

    def run(self, spans: Sequence[Span]) -> Logits:
        return self._cache.run(paged_feeds(self._decoder, spans))
