"""One sequence on a decoder of either kind."""

from collections.abc import Sequence

import numpy as np

from catlass_ep import _graph_names as names
from catlass_ep._arrays import Array
from catlass_ep._decoder import CHUNK, BoundCache, Decoder, Logits
from catlass_ep._errors import InputError
from catlass_ep._pool import PAGE_TOKENS, Span, paged_feeds, pages_for


def single_feeds(
    decoder: Decoder, tokens: Sequence[int], end: int, wanted: int, planned: int = 0
) -> dict[str, Array]:
    """All inputs but the cache, for a sequence that these tokens bring to the length ``end``."""
    if decoder.is_paged:
        return paged_feeds(decoder, [Span(tokens, end, range(pages_for(end)), wanted, planned)])
    folder, width = decoder.folder, end
    if decoder.is_long(planned) and not decoder.accepts(names.PLANNED_LENGTHS):
        # genai's graph chooses its rotary table by the mask's width, and counts only the ones as tokens.
        width = planned
    return decoder.only_accepted(
        {
            folder.ids_name: np.array([tokens], np.int64),
            folder.mask_name: np.ones((1, end), np.int64) if width == end else _padded(end, width),
            folder.positions_name: np.arange(end - len(tokens), end, dtype=np.int64)[None],
            names.LOGITS_START: np.array([-max(wanted, 1)], np.int64),
            names.PLANNED_LENGTHS: np.array([planned], np.int64),
        }
    )


def _padded(ones: int, width: int) -> Array:
    return (np.arange(width) < ones).astype(np.int64)[None]


def single_cache_size(decoder: Decoder, room: int) -> tuple[int, int]:
    """Pages, and the tokens in each."""
    return (
        (pages_for(room), PAGE_TOKENS) if decoder.is_paged else (1, max(room, decoder.folder.smallest_cache))
    )


class Context:
    """With room for ``room`` tokens."""

    def __init__(self, decoder: Decoder, room: int) -> None:
        self._decoder = decoder
        self._cache = BoundCache(decoder, *single_cache_size(decoder, room))
        self._is_long = False
        self.tokens: list[int] = []  # those in the cache; dropping the last ones takes them back

    def last_logits(self, tokens: Sequence[int]) -> Logits:
        """Appends the tokens, and returns the logits that follow the last."""
        planned = len(self.tokens) + len(tokens)
        if self._decoder.is_long(planned) != self._is_long:
            tokens, self.tokens, self._is_long = [*self.tokens, *tokens], [], not self._is_long
        for first in range(0, len(tokens), CHUNK):
            logits = self._step(tokens[first : first + CHUNK], int(first + CHUNK >= len(tokens)), planned)
        last: Logits = logits[-1]
        return last

    def logits_after_each(self, tokens: Sequence[int]) -> Logits:
        """Appends a few tokens. It takes only the first if the rest would change the rotary embedding."""
        end = len(self.tokens) + len(tokens)
        if len(tokens) == 1 or self._decoder.is_long(end) != self._is_long:
            return self.last_logits(tokens[:1])[None]
        return self._step(tokens, len(tokens), end)

    def all_logits(self, tokens: Sequence[int]) -> Logits:
        """Of a context that is still empty."""
        chunk = CHUNK if self._decoder.gives_every_position else 1
        self._is_long = self._decoder.is_long(len(tokens))
        try:
            logits = np.empty(shape := (len(tokens), self._decoder.folder.vocabulary), np.float32)
        except MemoryError:
            size = 4 * shape[0] * shape[1] / 1e9
            raise InputError(
                f"the logits of {len(tokens)} tokens take {size:.1f} GB; there is no room"
            ) from None
        for first in range(0, len(tokens), chunk):
            own = tokens[first : first + chunk]
            logits[first : first + chunk] = self._step(own, len(own), len(tokens))
        return logits

    def _step(self, tokens: Sequence[int], wanted: int, planned: int) -> Logits:
        logits = self._cache.run(
            single_feeds(self._decoder, tokens, len(self.tokens) + len(tokens), wanted, planned)
        )
        self.tokens += tokens
        return logits
