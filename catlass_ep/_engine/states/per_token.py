"""States with a slot for each token: keys, values and latents. Each run updates them in place."""

import weakref
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import onnxruntime as ort

from catlass_ep import _native
from catlass_ep._base.arrays import Array, ort_value
from catlass_ep._base.errors import InputError
from catlass_ep._engine.bindings import Binding
from catlass_ep._engine.runners import PAGE_TOKENS, Runner, pages_for
from catlass_ep._engine.states.growing import GrowingCache
from catlass_ep._engine.states.kind import SavedStates, SequenceCache, StateKind
from catlass_ep._engine.states.memory import MAX_HUGE_PAGE_BYTES, ZeroedArrays, fill_from_bytes, joined_bytes
from catlass_ep._engine.states.window import SlidingWindow
from catlass_ep._model.states import DeclaredState


def per_token(runner: Runner, states: Sequence[DeclaredState], pages: int) -> StateKind:
    if runner.is_paged:
        return _Paged(runner, states, pages)
    return (_Contiguous if all(state.in_place for state in states) else GrowingCache)(runner, states)


class _Tensors:
    """The tensors of a pool, or of one sequence. Each is both a past input and a present output."""

    def __init__(self, runner: Runner, states: Sequence[DeclaredState], pages: int, tokens: int) -> None:
        self.windows: list[SlidingWindow] = []
        self.unwindowed: dict[DeclaredState, Array] = {}
        self.visible_pages = pages
        self.windowed: dict[DeclaredState, Array] = {}
        self._values: dict[DeclaredState, ort.OrtValue] = {}
        for size in sorted({state.window for state in states}):
            alike = [state for state in states if state.window == size]
            # genai's sliding layers need room for their whole window.
            slots = tokens if runner.is_paged else max(tokens, size)
            specs = [(runner.cache_shape(state, pages, slots), runner.cache_type(state)) for state in alike]
            if _slides(size, runner):
                self.windows.append(SlidingWindow(size, specs, runner.is_paged))
                self.windowed.update(zip(alike, self.windows[-1].arrays, strict=True))
            else:
                self.unwindowed.update(zip(alike, ZeroedArrays(specs).arrays, strict=True))

    def bind(self, binding: Binding) -> None:
        arrays = self.unwindowed | self.windowed
        self._values = {state: ort_value(array[: self.visible_pages]) for state, array in arrays.items()}
        for state, value in self._values.items():
            binding.bind_input(state.past, value)
            binding.bind_output(state.present, value)


class _Pool(_Tensors):
    """The pages of all sequences. The graph sees only those used so far, since other kernels may copy them.

    While one sequence holds most of the pages, the tensors are compact: small, and on the system's huge
    pages, which makes attention faster. Many short sequences would leave huge pages mostly empty. They get
    tensors of full size, which take memory only where they are written.
    """

    def __init__(self, runner: Runner, states: Sequence[DeclaredState], pages: int) -> None:
        super().__init__(runner, states, pages, PAGE_TOKENS)
        self.visible_pages = 0
        self._full_size = self.unwindowed
        page_bytes = sum(array[0].nbytes for array in self._full_size.values())
        self._max_compact_pages = min(MAX_HUGE_PAGE_BYTES // max(page_bytes, 1), pages // 2)

    def show_more_pages(self, pages: int, cache: SequenceCache) -> None:
        """Makes at least this many pages visible, because ``cache`` has grown."""
        wider = pages + pages // 4 + 1
        moved = self._full_size
        is_compact = self.unwindowed is not self._full_size or not self.visible_pages
        if is_compact and pages <= min(self._max_compact_pages, 2 * len(cache.pages)):
            wider = min(wider, self._max_compact_pages)
            specs = [((wider, *array.shape[1:]), array.dtype) for array in self._full_size.values()]
            # If a limit on address space refuses compact tensors, the full-size ones serve.
            with suppress(InputError):
                moved = dict(zip(self._full_size, ZeroedArrays(specs).arrays, strict=True))
        if moved is not self.unwindowed:
            for state, array in self.unwindowed.items():
                moved[state][: self.visible_pages] = array[: self.visible_pages]
        self.unwindowed = moved
        self.visible_pages = wider


class _SavedPages(SavedStates):
    """The layers without a window, which need every page."""

    name = "pages"
    are_independent = True

    def __init__(self, pool: _Pool) -> None:
        self._pool = pool
        self.piece_bytes = sum(array[0].nbytes for array in pool.unwindowed.values())

    def _page(self, cache: SequenceCache, end: int) -> list[Array]:
        page = cache.pages[end // PAGE_TOKENS - 1]
        return [array[page] for array in self._pool.unwindowed.values()]

    def ends_needed(self, length: int) -> range:
        return range(PAGE_TOKENS, length + 1, PAGE_TOKENS)

    def copy(self, cache: SequenceCache, end: int) -> Array:
        return joined_bytes(self._page(cache, end))

    def restore(self, cache: SequenceCache, end: int, data: Array) -> None:
        fill_from_bytes(self._page(cache, end), data)


def _slides(window: int, runner: Runner) -> bool:
    return 0 < window < runner.folder.context


class _InPlace(StateKind):
    """States whose past input and present output are one tensor."""

    def __init__(self, runner: Runner, states: Sequence[DeclaredState]) -> None:
        self.needs_snapshots = any(_slides(state.window, runner) for state in states)
        self._runner = runner
        self._states = states
        self._bound_to: weakref.WeakSet[Binding] = weakref.WeakSet()

    @abstractmethod
    def _tensors_of(self, cache: SequenceCache) -> _Tensors: ...

    def snapshot(self, cache: SequenceCache, reason: str) -> None:
        for window in self._tensors_of(cache).windows:
            window.mark(cache, reason)

    def reachable(self, cache: SequenceCache, length: int, to_share: bool) -> int:
        least = length
        for window in self._tensors_of(cache).windows:
            least = min(least, window.reachable(cache, length))
        return least

    def roll_back(self, cache: SequenceCache, length: int) -> None:
        """Nothing is erased, since later tokens overwrite the slots."""
        for window in self._tensors_of(cache).windows:
            window.roll_back(cache, length)

    def after_step(self, output: Callable[[str], Array], caches: Sequence[SequenceCache]) -> None:
        for window in self._tensors_of(caches[0]).windows:
            window.advance(caches)


class _Contiguous(_InPlace):
    """A KV cache without pages: each sequence has full-size tensors, and a step takes one sequence."""

    def __init__(self, runner: Runner, states: Sequence[DeclaredState]) -> None:
        super().__init__(runner, states)
        self._tensors: dict[SequenceCache, _Tensors] = {}
        self._bound_cache: SequenceCache | None = None

    def _tensors_of(self, cache: SequenceCache) -> _Tensors:
        return self._tensors[cache]

    def allocate(self, cache: SequenceCache) -> None:
        self._tensors[cache] = _Tensors(self._runner, self._states, 1, cache.capacity)

    def share(self, source: SequenceCache, cache: SequenceCache, length: int) -> None:
        raise AssertionError("only pages are shared")

    def free(self, cache: SequenceCache) -> None:
        self._tensors.pop(cache, None)

    def bind(self, binding: Binding, caches: Sequence[SequenceCache]) -> None:
        (cache,) = caches
        if cache is not self._bound_cache or binding not in self._bound_to:
            self._tensors[cache].bind(binding)
            self._bound_cache = cache
            self._bound_to = weakref.WeakSet([binding])


class _Paged(_InPlace):
    """A pool of pages, which sequences take as they grow. A shared page is full, so nobody writes to it."""

    def __init__(self, runner: Runner, states: Sequence[DeclaredState], pages: int) -> None:
        super().__init__(runner, states)
        # A device's binding has the tensors itself.
        self._pool = _Pool(runner, [] if runner.device_binder else states, pages)
        # The page that was freed last is used first, so untouched ones never take memory.
        self._free_pages = list(range(pages))[::-1]
        self._reference_counts: Counter[int] = Counter()
        self.can_branch = len(self._pool.unwindowed) + len(self._pool.windowed) == len(states)

    def _tensors_of(self, cache: SequenceCache) -> _Tensors:
        return self._pool

    def grow(self, cache: SequenceCache, length: int, spare_pages: int) -> bool:
        missing = max(pages_for(length) - len(cache.pages), 0)
        if missing + spare_pages > len(self._free_pages):
            return False
        if missing:
            taken = [self._free_pages.pop() for _ in range(missing)]
            cache.pages += taken
            self._reference_counts.update(taken)
            if max(taken) >= self._pool.visible_pages:
                self._pool.show_more_pages(max(taken) + 1, cache)
                self._bound_to.clear()
        return True

    def reachable(self, cache: SequenceCache, length: int, to_share: bool) -> int:
        page, in_page = divmod(length, PAGE_TOKENS)
        if to_share:
            # A partly filled page is not shared but copied, which takes a free page in the host's memory.
            may_end_in_page = len(self._pool.unwindowed) == len(self._states) and bool(self._free_pages)
        else:
            may_end_in_page = not in_page or self._reference_counts[cache.pages[page]] == 1
        return super().reachable(cache, length if may_end_in_page else length - in_page, to_share)

    def move_tokens(self, cache: SequenceCache, moves: Mapping[int, int]) -> None:
        slots = []
        for source, target in moves.items():
            source_page, source_slot = divmod(source, PAGE_TOKENS)
            target_page, target_slot = divmod(target, PAGE_TOKENS)
            slots.append((cache.pages[source_page], source_slot, cache.pages[target_page], target_slot))
        _native.move_slots([*self._pool.unwindowed.values(), *self._pool.windowed.values()], slots)

    def roll_back(self, cache: SequenceCache, length: int) -> None:
        super().roll_back(cache, length)
        while len(cache.pages) > pages_for(length):
            page = cache.pages.pop()
            self._reference_counts[page] -= 1
            if not self._reference_counts[page]:
                self._free_pages.append(page)

    def share(self, source: SequenceCache, cache: SequenceCache, length: int) -> None:
        full_pages = length // PAGE_TOKENS
        cache.pages[:] = source.pages[:full_pages]
        self._reference_counts.update(cache.pages)
        if slots := length % PAGE_TOKENS:
            self.grow(cache, length, 0)
            # A latent cache has its slots on another axis, so this copies its whole page.
            for array in self._pool.unwindowed.values():
                array[cache.pages[full_pages], :, :slots] = array[source.pages[full_pages], :, :slots]
        for window in self._pool.windows:
            window.share(source, cache, length)

    def saved_states(self) -> list[SavedStates]:
        unwindowed = [_SavedPages(self._pool)] if self._pool.unwindowed else []
        return [*unwindowed, *self._pool.windows]

    def park(self, cache: SequenceCache) -> None:
        self.roll_back(cache, cache.length)

    def free(self, cache: SequenceCache) -> None:
        self.roll_back(cache, 0)

    def bind(self, binding: Binding, caches: Sequence[SequenceCache]) -> None:
        if binding not in self._bound_to:
            self._pool.bind(binding)
            self._bound_to.add(binding)
