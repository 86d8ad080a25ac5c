"""Decides which requests may share a cache, and how much of it."""

import hashlib
import json
from collections.abc import Hashable, Sequence

from catlass_ep._engine.runners import PAGE_TOKENS
from catlass_ep._engine.step import PromptInputs


class CacheKey:
    """All that a cache depends on: its owner, its adapter, and each token with all that goes with it.

    Only requests of one ``owner`` share caches, and None shares with nobody. ``boundaries`` are the lengths
    within a page at which sharing may end too, such as that of the whole prompt.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        inputs: PromptInputs,
        owner: str | None,
        adapter: str,
        boundaries: Sequence[int],
    ) -> None:
        self.owner = owner
        self.adapter = adapter  # its digest, or empty
        self._boundaries = boundaries
        self._entries: list[Hashable] = list(prompt)
        for index, position in enumerate(inputs.positions):
            self._entries[index] = _entry(prompt[index], position - index)
        for index, embedding in inputs.embeddings.items():
            self._entries[index] = (self._entries[index], hashlib.sha256(embedding.tobytes()).hexdigest())
        for image in inputs.images:
            for index in image.indices:
                self._entries[index] = (self._entries[index], image.digest)

    def add(self, token: int, position: int) -> None:
        """Appends a token of the answer."""
        self._entries.append(_entry(token, position - len(self._entries)))

    def shared_length(self, other: "CacheKey", has_ended: bool) -> int:
        """How many of this request's first tokens the other request may take from its cache.

        A caller sees how much was reused, from the count or from the time. If any common prefix were reused,
        it could find another's text by guessing one token after another. Sharing therefore ends only at the
        end of a page, at a boundary, or at the end of a finished answer.
        """
        if self.owner is None or self.owner != other.owner or self.adapter != other.adapter:
            return 0
        start = 0
        while self._agrees(other, start, start + PAGE_TOKENS):
            start += PAGE_TOKENS
        ends = [*self._boundaries, len(self._entries)] if has_ended else self._boundaries
        in_page = [end for end in ends if start < end < start + PAGE_TOKENS]
        return max((end for end in in_page if self._agrees(other, start, end)), default=start)

    def page_digests(self, seed: bytes, length: int) -> list[bytes]:
        """For each whole page within ``length``, a hash of the key up to its end, for saved prompts."""
        digest = hashlib.sha256(seed + json.dumps([self.owner, self.adapter]).encode())
        digests = []
        for end in range(PAGE_TOKENS, length + 1, PAGE_TOKENS):
            digest.update(json.dumps(self._entries[end - PAGE_TOKENS : end], default=int).encode())
            digests.append(digest.digest())
        return digests

    def _agrees(self, other: "CacheKey", start: int, end: int) -> bool:
        return end <= len(self._entries) and self._entries[start:end] == other._entries[start:end]


def _entry(token: int, position_shift: int) -> Hashable:
    return (token, position_shift) if position_shift else token
