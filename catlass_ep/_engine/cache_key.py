"""Decides which requests may share a cache, and how much of it."""

import hashlib
from collections.abc import Hashable, Sequence

from catlass_ep._engine.runners import PAGE_TOKENS
from catlass_ep._engine.step import PromptInputs


class CacheKey:
    """All that a request's cache depends on: its owner, and each token with its embedding and position.

    Only requests of one ``owner`` share caches, and None shares with nobody. ``boundaries`` are the lengths
    within a page at which sharing may end too, such as that of the whole prompt.
    """

    def __init__(
        self, prompt: Sequence[int], inputs: PromptInputs, owner: str | None, boundaries: Sequence[int]
    ) -> None:
        self.owner = owner
        self._boundaries = boundaries
        self._entries: list[Hashable] = list(prompt)
        for index, position in enumerate(inputs.positions):
            self._entries[index] = _entry(prompt[index], position - index)
        for index, embedding in inputs.embeddings.items():
            self._entries[index] = (self._entries[index], hashlib.sha256(embedding.tobytes()).digest())

    def add(self, token: int, position: int) -> None:
        """Appends a token of the answer."""
        self._entries.append(_entry(token, position - len(self._entries)))

    def shared_length(self, other: "CacheKey", has_ended: bool) -> int:
        """How many of this request's first tokens the other request may take from its cache.

        A caller sees how much was reused, from the count or from the time. If any common prefix were reused,
        it could find another's text by guessing one token after another. Sharing therefore ends only at the
        end of a page, at a boundary, or at the end of a finished answer.
        """
        if self.owner is None or self.owner != other.owner:
            return 0
        start = 0
        while self._agrees(other, start, start + PAGE_TOKENS):
            start += PAGE_TOKENS
        ends = [*self._boundaries, len(self._entries)] if has_ended else self._boundaries
        in_page = [end for end in ends if start < end < start + PAGE_TOKENS]
        return max((end for end in in_page if self._agrees(other, start, end)), default=start)

    def _agrees(self, other: "CacheKey", start: int, end: int) -> bool:
        return end <= len(self._entries) and self._entries[start:end] == other._entries[start:end]


def _entry(token: int, position_shift: int) -> Hashable:
    return (token, position_shift) if position_shift else token
