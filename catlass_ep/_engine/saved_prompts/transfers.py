"""Moves running sequences' states from the disk in place of computing them, and to it once computed."""

import hashlib
import json
import time
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.runners import PAGE_TOKENS
from catlass_ep._engine.saved_prompts.folder import FORMAT_VERSION, NewPiece
from catlass_ep._engine.saved_prompts.store import PromptStore
from catlass_ep._engine.saved_prompts.writer import PieceWriter
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.states.kind import SavedStates
from catlass_ep._provider.machine import default_threads

_SHORTEST_PROMPT = 512
# A recurrent state is large, and is saved only every so many tokens, apart from a few likely places.
_TOKENS_BETWEEN_SUMMARIES = 1024
# Other sequences get a step after so much has been loaded.
_BYTES_IN_A_STEP = 64 << 20
_MOST_THREADS = 8


class _Piece(NamedTuple):
    end: int
    states: SavedStates


class _Prompt:
    """One prompt's pieces, from the start of its sequence until that ends or is preempted."""

    def __init__(self, sequence: TokenSequence, model: str) -> None:
        self.times_started = sequence.times_started
        self.has_long_rope = sequence.has_long_rope
        self.to_load: deque[_Piece] = deque()
        self.to_save: deque[_Piece] = deque()
        self.damaged: set[_Piece] = set()
        self._start_time = time.time_ns()
        seed = json.dumps([FORMAT_VERSION, model, sequence.has_long_rope]).encode()
        self._page_digests = sequence.request.key.page_digests(seed, len(sequence.request.prompt))

    def key_of(self, piece: _Piece) -> bytes:
        digest = self._page_digests[piece.end // PAGE_TOKENS - 1]
        return hashlib.sha256(digest + piece.states.name.encode()).digest()

    def last_use_of(self, piece: _Piece) -> int:
        """A page is of no use without those before it, so later ones count as older, and go first."""
        return self._start_time - 1000 * piece.end


class PromptTransfers:
    def __init__(self, store: PromptStore, manager: CacheManager) -> None:
        self.writer = PieceWriter(store.folder)
        self._folder = store.folder
        self._model = store.model
        self._manager = manager
        self._states = manager.saved_states()
        self._prompts: weakref.WeakKeyDictionary[TokenSequence, _Prompt] = weakref.WeakKeyDictionary()

    def load(self, sequence: TokenSequence) -> bool:
        """Called before each of a sequence's steps. Returns True if it must go on loading instead."""
        request = sequence.request
        if request.owner is None or len(request.prompt) < _SHORTEST_PROMPT:
            return False
        prompt = self._prompts.get(sequence)
        if prompt is None or prompt.times_started != sequence.times_started:
            prompt = self._prompts[sequence] = _Prompt(sequence, self._model)
            self._plan(sequence, prompt)
        if not prompt.to_load:
            return False
        if not self._load_some(sequence, prompt):
            # This gives back the pages that were filled. The next step reserves them again.
            self._manager.park(sequence.cache)
            self._plan(sequence, prompt)
            return True
        return bool(prompt.to_load)

    def _load_some(self, sequence: TokenSequence, prompt: _Prompt) -> bool:
        """Returns False if a piece is damaged or gone."""
        pieces = []
        size = 0
        while prompt.to_load and size < _BYTES_IN_A_STEP:
            pieces.append(prompt.to_load.popleft())
            size += pieces[-1].states.piece_bytes
        load = partial(self._load_piece, sequence, prompt)
        # Most of the time goes to the first touch of new memory, which several threads do faster.
        with ThreadPoolExecutor(min(default_threads(), _MOST_THREADS)) as threads:
            found = list(threads.map(load, [piece for piece in pieces if piece.states.are_independent]))
        if not all(found) or not all(load(piece) for piece in pieces if not piece.states.are_independent):
            return False
        if not prompt.to_load:
            sequence.cache.length = pieces[-1].end
            if sequence.times_started == 1:
                sequence.request.reused = pieces[-1].end
        return True

    def _load_piece(self, sequence: TokenSequence, prompt: _Prompt, piece: _Piece) -> bool:
        data = np.empty(piece.states.piece_bytes, np.uint8)
        if not self._folder.read(prompt.key_of(piece), data):
            prompt.damaged.add(piece)
            return False
        piece.states.restore(sequence.cache, piece.end, data)
        return True

    def save(self, sequence: TokenSequence) -> None:
        """Called after each of a sequence's steps. Copies the pieces that are ready, and hands them on."""
        prompt = self._prompts.get(sequence)
        if not prompt or not prompt.to_save or prompt.has_long_rope != sequence.has_long_rope:
            return
        room = self.writer.room()
        copies = []
        while prompt.to_save and prompt.to_save[0].end <= sequence.cache.length and room > 0:
            piece = prompt.to_save.popleft()
            if (data := piece.states.copy(sequence.cache, piece.end)) is not None:
                copies.append(NewPiece(prompt.key_of(piece), data, prompt.last_use_of(piece)))
                room -= data.size
        if copies:
            self.writer.submit(copies)

    def _plan(self, sequence: TokenSequence, prompt: _Prompt) -> None:
        cached = sequence.cache.length
        length = len(sequence.request.prompt)
        most = min(length, sequence.first_output_row)
        found = self._longest_saved(prompt, self._states, cached, most)
        prompt.to_load = _in_order(
            [
                _Piece(end, states)
                for states in self._states
                for end in states.ends_needed(found)
                if end > cached
            ]
        )
        per_token = [states for states in self._states if not states.is_summary]
        # Later prompts are likely to part from this one at its end, after its messages, or where another did.
        likely = [length - 1, sequence.request.history_length]
        likely.append(self._longest_saved(prompt, per_token, cached, most))
        summary_ends = {_whole_pages(end) for end in [found, *likely]} - {0}
        summary_ends.update(range(_TOKENS_BETWEEN_SUMMARIES, length, _TOKENS_BETWEEN_SUMMARIES))
        page_ends = range(PAGE_TOKENS, length + 1, PAGE_TOKENS)
        missing = []
        for states in self._states:
            for end in summary_ends if states.is_summary else page_ends:
                piece = _Piece(end, states)
                if not self._folder.touch(prompt.key_of(piece), prompt.last_use_of(piece)):
                    missing.append(piece)
        prompt.to_save = _in_order(missing)
        sequence.stops = [piece.end for piece in missing if piece.states.is_summary]

    def _longest_saved(self, prompt: _Prompt, wanted: Sequence[SavedStates], cached: int, most: int) -> int:
        """The longest prefix whose pieces the folder has, or 0 if that adds no page to ``cached``."""
        present = {}
        for states in wanted:
            for end in range(_whole_pages(most), cached, -PAGE_TOKENS):
                piece = _Piece(end, states)
                present[piece] = piece not in prompt.damaged and self._folder.has(prompt.key_of(piece))
        for length in range(_whole_pages(most), cached + PAGE_TOKENS - 1, -PAGE_TOKENS):
            needed = (
                _Piece(end, states) for states in wanted for end in reversed(states.ends_needed(length))
            )
            if all(piece.end <= cached or present[piece] for piece in needed):
                return length
        return 0


def _whole_pages(tokens: int) -> int:
    return tokens - tokens % PAGE_TOKENS


def _in_order(pieces: list[_Piece]) -> deque[_Piece]:
    """A summary comes after its page, since restoring one moves the cache to its end at once."""
    return deque(sorted(pieces, key=lambda piece: (piece.end, piece.states.is_summary)))
