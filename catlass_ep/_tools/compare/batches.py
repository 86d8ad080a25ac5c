"""Runs sequences through a decoder step by step, with caches that are plain inputs and outputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array, dtype_of, run_session
from catlass_ep._base.errors import plain_ort_errors
from catlass_ep._engine.runners import PAGE_TOKENS, PagedRunner, Span, has_pages, pages_for
from catlass_ep._model import graph_names as names
from catlass_ep._model.folder import ModelFolder
from catlass_ep._model.states import declared_states
from catlass_ep._tools.compare.decoders import CACHE_BRANCH
from catlass_ep._tools.feeds import Feeds

Rows = Sequence[Sequence[int]]


class Batch(ABC):
    _past: Feeds

    def __init__(self, folder: ModelFolder, session: ort.InferenceSession, room: int) -> None:
        self._folder, self._session, self._room = folder, session, room
        self._states = declared_states(folder, session)

    @abstractmethod
    def _place(self, rows: Rows) -> Feeds:
        """All inputs but the cache."""

    def append(self, rows: Rows) -> tuple[Feeds, Array]:
        """Gives each sequence its new tokens. Returns the inputs of that run, and its logits."""
        feeds = self._place(rows) | self._past
        with plain_ort_errors(str(self._folder.model)):
            results = run_session(self._session, feeds)
        self._past = {past: results[present] for _, past, present in self._states}
        return feeds, results[self._folder.logits_name]


def start_batch(folder: ModelFolder, session: ort.InferenceSession, count: int, room: int) -> Batch:
    """For ``count`` sequences of at most ``room`` tokens."""
    return (_Paged if has_pages(session) else _Padded)(folder, session, count, room)


class _Paged(Batch):
    def __init__(self, folder: ModelFolder, session: ort.InferenceSession, count: int, room: int) -> None:
        super().__init__(folder, session, room)
        self._runner, self._lengths = PagedRunner(folder, session), [0] * count
        # Dealt in turn, as the pages of a busy pool are.
        self._pages = np.arange(count * pages_for(room)).reshape(-1, count).T.tolist()
        shapes = iter(self._runner.cache_shapes(count * pages_for(room), PAGE_TOKENS))
        self._past = {
            state.past: np.zeros(next(shapes), self._runner.cache_type)
            if state.kind == names.PER_TOKEN
            else self._runner.empty_state(state, count)
            for state in self._states
        }

    def _place(self, rows: Rows) -> Feeds:
        self._lengths = [length + len(row) for length, row in zip(self._lengths, rows, strict=True)]
        places = zip(rows, self._lengths, self._pages, strict=True)
        return self._runner.feeds([Span(row, end, own, len(row), self._room) for row, end, own in places])


class _Padded(Batch):
    """Shorter rows are padded on the left."""

    def __init__(self, folder: ModelFolder, session: ort.InferenceSession, count: int, room: int) -> None:
        super().__init__(folder, session, room)
        self._inputs = {v.name: v for v in [*session.get_inputs(), *session.get_overridable_initializers()]}
        self._mask = np.zeros((count, 0), np.int64)
        self._past = {}
        for kind, past, _ in self._states:
            declared = self._inputs[past]
            if kind != names.PER_TOKEN:
                self._past[past] = np.zeros((count, *declared.shape[1:]), dtype_of(declared.type))
                continue
            # A cache grows with each step, but that of genai's sliding layers has its window's size.
            slots = folder.smallest_cache if "sliding" in str(declared.shape[2]) else 0
            size = declared.shape[-1] if isinstance(declared.shape[-1], int) else folder.head_size
            self._past[past] = np.zeros((count, folder.kv_heads, slots, size), dtype_of(declared.type))

    def _place(self, rows: Rows) -> Feeds:
        folder, width, has_past = self._folder, max(map(len, rows)), self._mask.size > 0
        padded = np.array([[-1] * (width - len(row)) + list(row) for row in rows])
        self._mask = np.concatenate([self._mask, padded >= 0], axis=1)
        feeds = {
            folder.ids_name: padded.clip(0),
            folder.mask_name: self._mask,
            folder.positions_name: (self._mask.cumsum(axis=1) - 1).clip(0)[:, -width:],
            names.LOGITS_START: np.array([0]),
            names.PLANNED_LENGTHS: np.array([self._room]),
            CACHE_BRANCH: np.array([has_past]),
        }
        return {n: x.astype(dtype_of(self._inputs[n].type)) for n, x in feeds.items() if n in self._inputs}
