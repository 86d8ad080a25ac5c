"""Loads each model on its first use, and unloads idle ones to stay within a budget of memory."""

import contextlib
import gc
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus

from catlass_ep._base.progress import note
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.models import Model

# How often a request that waits for its model looks whether its client has left.
_POLL_SECONDS = 0.1

ModelsByName = Mapping[str, Model]


@dataclass(frozen=True, eq=False)
class Offer:
    """A model that the server may load."""

    names: tuple[str, ...]  # the model's own, and then those of its adapters
    kind: type[Model]
    weight_bytes: int
    open: Callable[[], ModelsByName]


class _Slot:
    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self.models: ModelsByName = {}
        self.users = 0
        self.last_use = 0.0
        self.is_leaving = False  # another model needs the room, so this one takes no new requests
        self.next_load: Future[None] | None = None
        self.waiting = 0  # the requests that wait for next_load

    @property
    def held_bytes(self) -> int:
        model = self.models.get(self.offer.names[0])
        return self.offer.weight_bytes + model.cache_bytes if model else 0


class Loader:
    """Models load one at a time, in the order in which they were asked for, on a thread of their own."""

    def __init__(self, offers: Iterable[Offer], budget_bytes: float) -> None:
        self.loads = 0
        self._slots = {offer: _Slot(offer) for offer in offers}
        self._budget_bytes = budget_bytes
        self._changed = threading.Condition()
        self._thread = ThreadPoolExecutor(1)

    def is_loaded(self, offer: Offer) -> bool:
        return bool(self._slots[offer].models)

    def held_bytes(self) -> int:
        return sum(slot.held_bytes for slot in self._slots.values())

    def load_if_all_fit(self) -> None:
        """For the server's start, where an error is raised as it is."""
        if sum(offer.weight_bytes for offer in self._slots) <= self._budget_bytes:
            for offer, slot in self._slots.items():
                slot.models = offer.open()
                self.loads += 1

    @contextlib.contextmanager
    def using(self, offer: Offer, is_abandoned: Callable[[], bool]) -> Iterator[ModelsByName]:
        """Waits until the model is loaded, and keeps it so."""
        slot = self._slots[offer]
        with self._changed:
            if slot.models and not slot.is_leaving:
                slot.users += 1
            else:
                self._wait_for_load(slot, is_abandoned)
        try:
            yield slot.models
        finally:
            with self._changed:
                slot.users -= 1
                slot.last_use = time.monotonic()
                # The request may have made the model's cache grow.
                self._unload_idle(self._in_the_way_of(slot))
                self._changed.notify_all()

    def _wait_for_load(self, slot: _Slot, is_abandoned: Callable[[], bool]) -> None:
        """On success, the request counts among the slot's users."""
        if slot.next_load is None:
            slot.next_load = Future()
            self._thread.submit(self._load, slot, slot.next_load)
        load = slot.next_load
        slot.waiting += 1
        while not load.done():
            if is_abandoned():
                slot.waiting -= 1
                self._changed.notify_all()
                raise Refusal("the client left while its model was loading", code="abandoned")
            self._changed.wait(_POLL_SECONDS)
        if load.exception():
            # The cause names the server's files, so only the log has it.
            message = f"the model {slot.offer.names[0]!r} could not be loaded; the server's log says why"
            raise Refusal(message, "model", "model_not_loaded", HTTPStatus.SERVICE_UNAVAILABLE)

    def _load(self, slot: _Slot, load: Future[None]) -> None:
        with self._changed:
            self._make_room(slot)
            if slot.models or not slot.waiting:
                return self._admit(slot, load)
        try:
            models = slot.offer.open()
        except BaseException as error:  # a panic in the tokenizer is no Exception, and must end the wait too
            note(f"Could not load {slot.offer.names[0]}: {str(error) or type(error).__name__}")
            with self._changed:
                slot.waiting = 0
                slot.next_load = None
                load.set_exception(RuntimeError())
                self._changed.notify_all()
        else:
            with self._changed:
                slot.models = models
                self.loads += 1
                self._admit(slot, load)

    def _admit(self, slot: _Slot, load: Future[None]) -> None:
        """All who waited become users at once, so that the next load cannot take the model from them."""
        slot.users += slot.waiting
        slot.waiting = 0
        slot.next_load = None
        slot.last_use = time.monotonic()
        load.set_result(None)
        self._changed.notify_all()

    def _make_room(self, slot: _Slot) -> None:
        """Waits until the model fits, or until nobody wants it any more."""
        while slot.waiting and not slot.models:
            leaving = self._in_the_way_of(slot)
            self._mark_leaving(leaving)
            self._unload_idle(leaving)
            if not any(other.models for other in leaving):
                break
            self._changed.wait()
        self._mark_leaving([])

    def _mark_leaving(self, leaving: list[_Slot]) -> None:
        for slot in self._slots.values():
            slot.is_leaving = slot in leaving

    def _in_the_way_of(self, slot: _Slot) -> list[_Slot]:
        """The other models that must go for this one to fit: idle ones first, and those unused longest."""
        others = [other for other in self._slots.values() if other.models and other is not slot]
        others.sort(key=lambda other: (other.users > 0, not other.is_leaving, other.last_use))
        excess = max(slot.held_bytes, slot.offer.weight_bytes) - self._budget_bytes
        excess += sum(other.held_bytes for other in others)
        leaving = []
        for other in others:
            if excess > 0:
                leaving.append(other)
                excess -= other.held_bytes
        return leaving

    @staticmethod
    def _unload_idle(slots: list[_Slot]) -> None:
        idle = [slot for slot in slots if not slot.users]
        for slot in idle:
            slot.models = {}
        if idle:
            # Ended requests may lie in cycles of references, which would keep their model.
            gc.collect()
