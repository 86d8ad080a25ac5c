"""Runs sequences through a decoder step by step, with caches that are plain inputs and outputs."""

from collections.abc import Sequence

import numpy as np

from catlass_ep._base.arrays import Array, run_session
from catlass_ep._base.errors import plain_ort_errors
from catlass_ep._engine.runners import PAGE_TOKENS, ContiguousRunner, Runner, pages_for
from catlass_ep._engine.step import Span
from catlass_ep._model.graph_names import PER_TOKEN
from catlass_ep._model.states import DeclaredState
from catlass_ep._tools.feeds import Feeds

Rows = Sequence[Sequence[int]]


class Batch:
    """``count`` sequences, each of at most ``room`` tokens."""

    def __init__(self, runner: Runner, count: int, room: int) -> None:
        self._runner = runner
        self._room = room
        # A row for each sequence, with a one for each of its tokens so far and a zero for padding.
        self._mask = np.zeros((count, 0), np.int64)
        # The pages are dealt in turn, as those of a busy pool are.
        self._pages = np.arange(count * pages_for(room)).reshape(-1, count).T
        self._past = {state.past: self._empty(state, count) for state in runner.states}

    def _empty(self, state: DeclaredState, count: int) -> Array:
        runner = self._runner
        if state.kind != PER_TOKEN:
            return runner.empty_state(state, count)
        if runner.is_paged:
            shape = runner.cache_shape(state, self._pages.size, PAGE_TOKENS)
        else:
            # A cache grows with each step, but that of genai's sliding layers has its window's size.
            declared = next(value.shape for value in runner.session.get_inputs() if value.name == state.past)
            shape = runner.cache_shape(state, count, state.window if "sliding" in str(declared[2]) else 0)
        return np.zeros(shape, runner.cache_type(state))

    def append(self, rows: Rows) -> tuple[Feeds, Array]:
        """Gives each sequence its new tokens. Returns the inputs of that run, and its logits."""
        runner = self._runner
        feeds = self._token_feeds(rows) | self._past
        with plain_ort_errors(str(runner.folder.model)):
            results = run_session(runner.session, feeds)
        self._past = {state.past: results[state.present] for state in runner.states}
        return feeds, results[runner.folder.logits_name]

    def _token_feeds(self, rows: Rows) -> Feeds:
        """All inputs but the cache. For a contiguous graph, shorter rows are padded on the left."""
        width = max(map(len, rows))
        padded = np.array([[-1] * (width - len(row)) + list(row) for row in rows])
        self._mask = np.concatenate([self._mask, padded >= 0], axis=1)
        if isinstance(self._runner, ContiguousRunner):
            positions = (self._mask.cumsum(axis=1) - 1).clip(0)[:, -width:]
            return self._runner.padded_feeds(padded.clip(0), self._mask, positions, width, self._room)
        sequences = zip(rows, self._mask.sum(axis=1).tolist(), self._pages.tolist(), strict=True)
        spans = [Span(row, length, pages, len(row), self._room) for row, length, pages in sequences]
        return self._runner.feeds(spans)
