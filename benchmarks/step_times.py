"""Times a decode step that checks a tree of guesses, by its number of rows."""

import statistics
import time
from collections.abc import Sequence

from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.runners import Runner, pages_for
from catlass_ep._engine.step import ROOT, Span
from catlass_ep._tools.timing import random_prompt

CONTEXT = 128
_TURNS = 15


def step_seconds(runner: Runner, row_counts: Sequence[int]) -> list[float]:
    """The median for each count. The counts take turns, and each step keeps only its first row."""
    capacity = CONTEXT + (_TURNS + 1) * len(row_counts) + max(row_counts)
    tokens = random_prompt(capacity, runner.folder.vocabulary)
    caches = CacheManager(runner, pages_for(capacity))
    cache = caches.allocate(capacity, CONTEXT)
    caches.run({cache: Span(tokens[:CONTEXT], CONTEXT, cache.pages, 1, CONTEXT)})

    def step(rows: int) -> float:
        length = cache.length
        end = length + rows
        caches.grow(cache, end)
        # Each node has two children.
        parents = [ROOT, *((row - 1) // 2 for row in range(1, rows))]
        is_tree = rows > 2 and caches.can_branch
        span = Span(
            tokens[length:end], end, cache.pages, rows, end, parents if is_tree else None, guesses=rows - 1
        )
        start = time.perf_counter()
        caches.run({cache: span})
        seconds = time.perf_counter() - start
        caches.keep_branch(cache, length + 1, [])
        return seconds

    turns = [[step(rows) for rows in row_counts] for _ in range(_TURNS + 1)]
    # The first turn warms up.
    return [statistics.median(column) for column in zip(*turns[1:], strict=True)]
