"""States with a slot for each token: keys, values and latents. Each run updates them in place."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence

import onnxruntime as ort

from catlass_ep._base.arrays import Array, ort_value
from catlass_ep._engine.bindings import Binding
from catlass_ep._engine.runners import PAGE_TOKENS, Runner, pages_for
from catlass_ep._engine.states.growing import Growing
from catlass_ep._engine.states.kind import PROMPT_END, Place, StateKind
from catlass_ep._engine.states.memory import Zeros
from catlass_ep._engine.states.window import Window
from catlass_ep._model.states import DeclaredState
from catlass_ep._provider.gpu import empty_on_gpu
from catlass_ep._provider.session import is_on_gpu


def per_token(runner: Runner, states: Sequence[DeclaredState], pages: int) -> StateKind:
    if runner.is_paged:
        return _Paged(runner, states, pages)
    return (_Contiguous if all(state.in_place for state in states) else Growing)(runner, states)


class _InPlace(StateKind):
    """Each tensor serves as both the graph's past input and its present output."""

    def __init__(self, runner: Runner, states: Sequence[DeclaredState]) -> None:
        self._runner, self._states = runner, states
        self._values: dict[DeclaredState, ort.OrtValue] = {}
        self._windows: list[Window] = []
        self._whole: list[Array] = []  # the caches in the host's memory that have no window
        self._bound_to: weakref.WeakSet[Binding] = weakref.WeakSet()

    def _reserve(self, pages: int, tokens: int) -> None:
        runner = self._runner
        self._values, self._windows, self._whole = {}, [], []
        self._bound_to.clear()
        for size in {state.window for state in self._states}:
            states = [state for state in self._states if state.window == size]
            # genai's sliding layers need room for their whole window.
            slots = tokens if runner.is_paged else max(tokens, size)
            forms = [(runner.cache_shape(state, pages, slots), runner.cache_type(state)) for state in states]
            if is_on_gpu(runner.session):
                values = [empty_on_gpu(*form) for form in forms]
            elif 0 < size < runner.folder.context:
                self._windows.append(Window(size, forms, runner.is_paged))
                values = list(map(ort_value, self._windows[-1].arrays))
            else:
                self._whole += (arrays := Zeros(forms).arrays)
                values = list(map(ort_value, arrays))
            self._values.update(zip(states, values, strict=True))

    def snapshot(self, place: Place, reason: str) -> None:
        for window in self._windows if reason == PROMPT_END else ():
            window.mark_prompt_end(place)

    def reachable(self, place: Place, length: int, to_share: bool) -> int:
        return min((window.reachable(place, length) for window in self._windows), default=length)

    def roll_back(self, place: Place, length: int) -> None:
        """Later tokens overwrite the slots."""
        for window in self._windows:
            window.roll_back(place, length)

    def keep(self, output: Callable[[str], Array], places: Sequence[Place]) -> None:
        for window in self._windows:
            window.advance(places)

    def bind(self, binding: Binding, places: Sequence[Place]) -> None:
        if binding not in self._bound_to:
            for state, value in self._values.items():
                binding.bind_input(state.past, value)
                binding.bind_output(state.present, value)
            self._bound_to.add(binding)


class _Contiguous(_InPlace):
    """It holds one sequence at a time, which gets all of its room at once."""

    _owner: Place | None = None

    def allocate(self, place: Place, length: int) -> bool:
        if self._owner is None:
            self._reserve(1, place.room)
            self._owner = place
        return self._owner is place

    def share(self, source: Place, place: Place, length: int) -> None:
        raise AssertionError("there is never a second sequence")

    def free(self, place: Place) -> None:
        if self._owner is place:
            self._owner, self._values, self._windows, self._whole = None, {}, [], []


class _Paged(_InPlace):
    """A pool of pages, which sequences take as they grow. A shared page is full, so nobody writes to it."""

    def __init__(self, runner: Runner, states: Sequence[DeclaredState], pages: int) -> None:
        super().__init__(runner, states)
        if not runner.device_binder:
            self._reserve(pages, PAGE_TOKENS)
        # The page that was freed last is used first, so untouched ones never take memory.
        self._free = list(range(pages))[::-1]
        self._users: Counter[int] = Counter()
        self._places: set[Place] = set()

    def allocate(self, place: Place, length: int) -> bool:
        # A spare page for each sequence that may still grow keeps a newcomer from being sent back at once.
        spare = sum(len(other.pages) < pages_for(other.room) for other in self._places)
        if pages_for(length) + spare > len(self._free):
            return False
        self._places.add(place)
        return self.grow(place, length)

    def grow(self, place: Place, length: int) -> bool:
        while self._free and len(place.pages) < pages_for(length):
            place.pages.append(self._free.pop())
            self._users[place.pages[-1]] = 1
        return len(place.pages) >= pages_for(length)

    def reachable(self, place: Place, length: int, to_share: bool) -> int:
        page, in_page = divmod(length, PAGE_TOKENS)
        can_copy = len(self._whole) == len(self._states)
        is_shared = in_page and (not can_copy if to_share else self._users[place.pages[page]] > 1)
        return super().reachable(place, length - in_page if is_shared else length, to_share)

    def roll_back(self, place: Place, length: int) -> None:
        super().roll_back(place, length)
        self._release(place.pages[pages_for(length) :])
        del place.pages[pages_for(length) :]

    def share(self, source: Place, place: Place, length: int) -> None:
        shared = source.pages[: length // PAGE_TOKENS]
        self._release(place.pages[: len(shared)])
        place.pages[: len(shared)] = shared
        self._users.update(shared)
        for array in self._whole if length % PAGE_TOKENS else ():
            array[place.pages[len(shared)]] = array[source.pages[len(shared)]]
        for window in self._windows:
            window.share(source, place, length)

    def park(self, place: Place) -> None:
        self._places.discard(place)

    def free(self, place: Place) -> None:
        self._places.discard(place)
        self.roll_back(place, 0)

    def _release(self, pages: Sequence[int]) -> None:
        self._users.subtract(pages)
        self._free += (page for page in reversed(pages) if not self._users[page])
