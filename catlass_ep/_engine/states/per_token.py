"""States with a slot for each token: keys, values and latents. Each run updates them in place."""

import weakref
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import onnxruntime as ort

from catlass_ep._base.arrays import Array, ort_value
from catlass_ep._base.errors import InputError
from catlass_ep._engine.bindings import Binding
from catlass_ep._engine.runners import PAGE_TOKENS, Runner, pages_for
from catlass_ep._engine.states.growing import Growing
from catlass_ep._engine.states.kind import GUESSES, Place, StateKind
from catlass_ep._engine.states.memory import MOST_HUGE_PAGE_BYTES, Zeros
from catlass_ep._engine.states.window import Window
from catlass_ep._model.states import DeclaredState
from catlass_ep._provider.gpu import empty_on_gpu
from catlass_ep._provider.session import is_on_gpu


def per_token(runner: Runner, states: Sequence[DeclaredState], pages: int) -> StateKind:
    if runner.is_paged:
        return _Paged(runner, states, pages)
    return (_Contiguous if all(state.in_place for state in states) else Growing)(runner, states)


class _Slots:
    """The tensors of a pool, or of one sequence. Each is both a past input and a present output."""

    def __init__(self, runner: Runner, states: Sequence[DeclaredState], pages: int, tokens: int) -> None:
        self.windows: list[Window] = []
        self.whole: dict[DeclaredState, Array] = {}  # the caches in the host's memory that have no window
        self.pages_in_view = pages
        self._windowed: dict[DeclaredState, Array] = {}
        self._values: dict[DeclaredState, ort.OrtValue] = {}
        for size in {state.window for state in states}:
            alike = [state for state in states if state.window == size]
            # genai's sliding layers need room for their whole window.
            slots = tokens if runner.is_paged else max(tokens, size)
            forms = [(runner.cache_shape(state, pages, slots), runner.cache_type(state)) for state in alike]
            if is_on_gpu(runner.session):
                self._values.update(zip(alike, (empty_on_gpu(*form) for form in forms), strict=True))
            elif _slides(size, runner):
                self.windows.append(Window(size, forms, runner.is_paged))
                self._windowed.update(zip(alike, self.windows[-1].arrays, strict=True))
            else:
                self.whole.update(zip(alike, Zeros(forms).arrays, strict=True))

    def bind(self, binding: Binding) -> None:
        on_host = self.whole | self._windowed
        self._values |= {state: ort_value(array[: self.pages_in_view]) for state, array in on_host.items()}
        for state, value in self._values.items():
            binding.bind_input(state.past, value)
            binding.bind_output(state.present, value)


class _Pool(_Slots):
    """The graph sees only the first pages, as far as they have been used.

    Another's kernel may copy all that it sees. And while one sequence holds most of a few pages, they lie
    close together on the system's huge pages, which makes attention faster. Many short sequences would leave
    those mostly empty, so they get the full tensors, which take memory only as they are written.
    """

    def __init__(self, runner: Runner, states: Sequence[DeclaredState], pages: int) -> None:
        super().__init__(runner, states, pages, PAGE_TOKENS)
        self.pages_in_view = 0
        self._full = self.whole
        page_bytes = sum(array[0].nbytes for array in self._full.values())
        self._most_close_pages = min(MOST_HUGE_PAGE_BYTES // max(page_bytes, 1), pages // 2)

    def widen_view(self, pages: int, place: Place) -> None:
        """For a place that has grown."""
        wider = pages + pages // 4 + 1
        moved = self._full
        is_close = self.whole is not self._full or not self.pages_in_view
        if is_close and pages <= min(self._most_close_pages, 2 * len(place.pages)):
            wider = min(wider, self._most_close_pages)
            forms = [((wider, *array.shape[1:]), array.dtype) for array in self._full.values()]
            # Under a limit on address space, the full tensors are there already.
            with suppress(InputError):
                moved = dict(zip(self._full, Zeros(forms).arrays, strict=True))
        if moved is not self.whole:
            for state, array in self.whole.items():
                moved[state][: self.pages_in_view] = array[: self.pages_in_view]
        self.whole = moved
        self.pages_in_view = wider


def _slides(window: int, runner: Runner) -> bool:
    return 0 < window < runner.folder.context


class _InPlace(StateKind):
    def __init__(self, runner: Runner, states: Sequence[DeclaredState]) -> None:
        self.needs_snapshots = any(_slides(state.window, runner) for state in states)
        self._runner = runner
        self._states = states
        self._bound_to: weakref.WeakSet[Binding] = weakref.WeakSet()

    @abstractmethod
    def _slots_of(self, place: Place) -> _Slots: ...

    def snapshot(self, place: Place, reason: str) -> None:
        # Guesses are too few to leave the spare tokens behind a window.
        if reason != GUESSES:
            for window in self._slots_of(place).windows:
                window.mark(place, reason)

    def reachable(self, place: Place, length: int, to_share: bool) -> int:
        windows = self._slots_of(place).windows
        return min((window.reachable(place, length) for window in windows), default=length)

    def roll_back(self, place: Place, length: int) -> None:
        """Later tokens overwrite the slots."""
        for window in self._slots_of(place).windows:
            window.roll_back(place, length)

    def keep(self, output: Callable[[str], Array], places: Sequence[Place]) -> None:
        for window in self._slots_of(places[0]).windows:
            window.advance(places)


class _Contiguous(_InPlace):
    """Each sequence has tensors of its own, and gets all of its room at once. A run takes one sequence."""

    def __init__(self, runner: Runner, states: Sequence[DeclaredState]) -> None:
        super().__init__(runner, states)
        self._slots: dict[Place, _Slots] = {}
        self._bound_place: Place | None = None

    def _slots_of(self, place: Place) -> _Slots:
        return self._slots[place]

    def allocate(self, place: Place) -> None:
        self._slots[place] = _Slots(self._runner, self._states, 1, place.room)

    def share(self, source: Place, place: Place, length: int) -> None:
        raise AssertionError("only pages are shared")

    def free(self, place: Place) -> None:
        self._slots.pop(place, None)

    def bind(self, binding: Binding, places: Sequence[Place]) -> None:
        (place,) = places
        if place is not self._bound_place or binding not in self._bound_to:
            self._slots[place].bind(binding)
            self._bound_place = place
            self._bound_to = weakref.WeakSet([binding])


class _Paged(_InPlace):
    """A pool of pages, which sequences take as they grow. A shared page is full, so nobody writes to it."""

    def __init__(self, runner: Runner, states: Sequence[DeclaredState], pages: int) -> None:
        super().__init__(runner, states)
        # A device's binding has the tensors itself.
        self._pool = _Pool(runner, [] if runner.device_binder else states, pages)
        # The page that was freed last is used first, so untouched ones never take memory.
        self._free = list(range(pages))[::-1]
        self._users: Counter[int] = Counter()

    def _slots_of(self, place: Place) -> _Slots:
        return self._pool

    def grow(self, place: Place, length: int, spare_pages: int) -> bool:
        missing = max(pages_for(length) - len(place.pages), 0)
        if missing + spare_pages > len(self._free):
            return False
        if missing:
            taken = [self._free.pop() for _ in range(missing)]
            place.pages += taken
            self._users.update(taken)
            if max(taken) >= self._pool.pages_in_view:
                self._pool.widen_view(max(taken) + 1, place)
                self._bound_to.clear()
        return True

    def reachable(self, place: Place, length: int, to_share: bool) -> int:
        page, in_page = divmod(length, PAGE_TOKENS)
        if to_share:
            # A page that is not full is copied.
            may_end_in_page = len(self._pool.whole) == len(self._states) and bool(self._free)
        else:
            may_end_in_page = not in_page or self._users[place.pages[page]] == 1
        return super().reachable(place, length if may_end_in_page else length - in_page, to_share)

    def roll_back(self, place: Place, length: int) -> None:
        super().roll_back(place, length)
        self._release_after(place, length)

    def share(self, source: Place, place: Place, length: int) -> None:
        full_pages = length // PAGE_TOKENS
        place.pages[:] = source.pages[:full_pages]
        self._users.update(place.pages)
        if length % PAGE_TOKENS:
            self.grow(place, length, 0)
            for array in self._pool.whole.values():
                array[place.pages[full_pages]] = array[source.pages[full_pages]]
        for window in self._pool.windows:
            window.share(source, place, length)

    def park(self, place: Place) -> None:
        self._release_after(place, place.length)

    def free(self, place: Place) -> None:
        self.roll_back(place, 0)

    def bind(self, binding: Binding, places: Sequence[Place]) -> None:
        if binding not in self._bound_to:
            self._pool.bind(binding)
            self._bound_to.add(binding)

    def _release_after(self, place: Place, length: int) -> None:
        released = place.pages[pages_for(length) :]
        del place.pages[pages_for(length) :]
        self._users.subtract(released)
        self._free += (page for page in reversed(released) if not self._users[page])
