"""How many tokens the KV cache may hold."""

from catlass_ep._engine.runners import PAGE_TOKENS, Runner, pages_for
from catlass_ep._engine.states.memory import can_map
from catlass_ep._provider.machine import memory_bytes

_SHARE_OF_MEMORY = 0.25


def pool_tokens_for(runner: Runner, batch_size: int, asked: int | None) -> int:
    """The pool's size in tokens, in whole pages. Without pages, the size of one sequence's cache."""
    pages = batch_size * pages_for(runner.folder.context)
    if asked is not None:
        return min(pages, pages_for(asked)) * PAGE_TOKENS
    if runner.is_paged:
        affordable = int(_SHARE_OF_MEMORY * memory_bytes()) // max(runner.bytes_per_token, 1)
        pages = min(pages, max(pages_for(affordable), 1))
    is_on_host = not runner.device_binder
    # Under a limit on address space, take a third at most. Activations and other models need the rest.
    while is_on_host and pages > 1 and not can_map(3 * pages * PAGE_TOKENS * runner.bytes_per_token):
        pages = 3 * pages // 4
    return pages * PAGE_TOKENS
