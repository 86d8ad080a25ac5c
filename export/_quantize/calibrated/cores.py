"""Spreads calibration's work over all cores. NumPy alone would use them only for its products."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from threadpoolctl import threadpool_limits

from catlass_ep._provider.machine import default_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

# The pool's own threads do not see it, so work that they spread further stays on them.
_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool", default=None)


@contextmanager
def all_cores() -> Iterator[None]:
    """Within this, ``in_parallel`` uses every core, and each of NumPy's products only one."""
    pool = ThreadPoolExecutor(default_threads())
    token = _pool.set(pool)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        _pool.reset(token)
        pool.shutdown(cancel_futures=True)


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    pool = _pool.get()
    return list(pool.map(work, items) if pool else map(work, items))


def slices(start: int, stop: int, longest: int) -> list[slice]:
    """They do not depend on the number of cores, so that the results do not either."""
    return [slice(first, min(first + longest, stop)) for first in range(start, stop, longest)]
