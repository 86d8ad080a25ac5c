"""Runs sequences through a decoder step by step, with caches that are plain inputs and outputs."""

from abc import ABC, abstractmethod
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


class Batch(ABC):
    def __init__(self, runner: Runner, count: int, room: int) -> None:
        self._runner, self._count, self._room = runner, count, room
        self._past = {
            state.past: np.zeros(self._cache_shape(state), runner.cache_type(state))
            if state.kind == PER_TOKEN
            else runner.empty_state(state, count)
            for state in runner.states
        }

    @abstractmethod
    def _cache_shape(self, state: DeclaredState) -> tuple[int, ...]: ...

    @abstractmethod
    def _place(self, rows: Rows) -> Feeds:
        """All inputs but the cache."""

    def append(self, rows: Rows) -> tuple[Feeds, Array]:
        """Gives each sequence its new tokens. Returns the inputs of that run, and its logits."""
        feeds, runner = self._place(rows) | self._past, self._runner
        with plain_ort_errors(str(runner.folder.model)):
            results = run_session(runner.session, feeds)
        self._past = {state.past: results[state.present] for state in runner.states}
        return feeds, results[runner.folder.logits_name]


def start_batch(runner: Runner, count: int, room: int) -> Batch:
    """For ``count`` sequences of at most ``room`` tokens."""
    return (
        _Padded(runner, count, room) if isinstance(runner, ContiguousRunner) else _Paged(runner, count, room)
    )


class _Paged(Batch):
    def __init__(self, runner: Runner, count: int, room: int) -> None:
        super().__init__(runner, count, room)
        self._lengths = [0] * count
        # Dealt in turn, as the pages of a busy pool are.
        self._pages = np.arange(count * pages_for(room)).reshape(-1, count).T.tolist()

    def _cache_shape(self, state: DeclaredState) -> tuple[int, ...]:
        return self._runner.cache_shape(state, self._count * pages_for(self._room), PAGE_TOKENS)

    def _place(self, rows: Rows) -> Feeds:
        self._lengths = [length + len(row) for length, row in zip(self._lengths, rows, strict=True)]
        places = zip(rows, self._lengths, self._pages, strict=True)
        return self._runner.feeds([Span(row, end, own, len(row), self._room) for row, end, own in places])


class _Padded(Batch):
    """Shorter rows are padded on the left."""

    _runner: ContiguousRunner

    def __init__(self, runner: ContiguousRunner, count: int, room: int) -> None:
        self._declared = {value.name: value.shape for value in runner.session.get_inputs()}
        self._mask = np.zeros((count, 0), np.int64)
        super().__init__(runner, count, room)

    def _cache_shape(self, state: DeclaredState) -> tuple[int, ...]:
        # A cache grows with each step, but that of genai's sliding layers has its window's size.
        evicts = "sliding" in str(self._declared[state.past][2])
        return self._runner.cache_shape(state, self._count, state.window if evicts else 0)

    def _place(self, rows: Rows) -> Feeds:
        width = max(map(len, rows))
        padded = np.array([[-1] * (width - len(row)) + list(row) for row in rows])
        self._mask = np.concatenate([self._mask, padded >= 0], axis=1)
        positions = (self._mask.cumsum(axis=1) - 1).clip(0)[:, -width:]
        return self._runner.padded_feeds(padded.clip(0), self._mask, positions, width, self._room)
