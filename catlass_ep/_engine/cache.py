"""A cache holds every layer's state for the running sequences. The scheduler knows no kind of state."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError, check_choice, plain_ort_errors
from catlass_ep._engine.bindings import QUICK_TOKENS, Binding, PlanBinding, SessionBinding
from catlass_ep._engine.runners import Runner, Span
from catlass_ep._engine.sampling import Logits
from catlass_ep._engine.states.kind import Place, StateKind
from catlass_ep._engine.states.per_token import per_token
from catlass_ep._engine.states.recurrent import Recurrent
from catlass_ep._model.graph_names import PER_TOKEN, RECURRENT
from catlass_ep._model.states import DeclaredState

KINDS: dict[str, Callable[[Runner, Sequence[DeclaredState], int], StateKind]] = {
    PER_TOKEN: per_token,
    RECURRENT: Recurrent,
}


class Cache:
    def __init__(self, runner: Runner, pages: int) -> None:
        """``pages`` is the size of a pool, if the model has one."""
        by_kind: dict[str, list[DeclaredState]] = {}
        for state in runner.states:
            kind = check_choice(f"the kind of '{state.past}' in {runner.folder.model}", state.kind, KINDS)
            by_kind.setdefault(kind, []).append(state)
        self._runner = runner
        self._kinds = [KINDS[kind](runner, states, pages) for kind, states in by_kind.items()]
        self.needs_snapshots = any(kind.needs_snapshots for kind in self._kinds)
        self._outputs = [runner.folder.logits_name, *(state.present for state in runner.states)]
        self._session_binding: SessionBinding | None = None
        self.plan: PlanBinding | None = None
        self._device_binding = runner.device_binder and runner.device_binder(pages)

    def allocate(self, room: int, length: int = 0) -> Place:
        """A place for up to ``room`` tokens. A pool must have free pages for the first ``length``."""
        place = Place(room)
        try:
            for kind in self._kinds:
                kind.allocate(place)
            if not self.grow(place, length):
                raise InputError(f"the pool has no room for {length} more tokens")
        except InputError:
            self.free(place)
            raise
        return place

    def grow(self, place: Place, length: int, spare_pages: int = 0) -> bool:
        """Makes room for ``length`` tokens, unless fewer than ``spare_pages`` would stay free."""
        return all(kind.grow(place, length, spare_pages) for kind in self._kinds)

    def snapshot(self, place: Place, reason: str) -> None:
        for kind in self._kinds:
            kind.snapshot(place, reason)

    def park(self, place: Place) -> None:
        for kind in self._kinds:
            kind.park(place)

    def shareable(self, source: Place, length: int) -> int:
        """How many of a place's first ``length`` tokens another could start with."""
        return self._reachable(source, length, True) if self._runner.is_paged else 0

    def reachable(self, place: Place, length: int) -> int:
        """The length that ``roll_back`` would leave."""
        return self._reachable(place, length, False)

    def roll_back(self, place: Place, length: int) -> None:
        """Leaves at most ``length`` tokens. What a state cannot keep must be computed again."""
        if length < place.length:
            self._go_back(place, length)

    def _go_back(self, place: Place, length: int) -> None:
        length = self.reachable(place, length)
        for kind in self._kinds:
            kind.roll_back(place, length)
        place.length = length

    def share(self, source: Place, place: Place, length: int) -> None:
        """Starts an empty place with as many of the first ``length`` tokens of another as can be shared."""
        place.length = self.shareable(source, length)
        for kind in self._kinds:
            kind.share(source, place, place.length)

    def _reachable(self, place: Place, length: int, to_share: bool) -> int:
        least = min((kind.reachable(place, length, to_share) for kind in self._kinds), default=length)
        return length if least == length else self._reachable(place, least, to_share)

    def free(self, place: Place) -> None:
        # A binding would keep the memory of a place that is no part of a pool.
        if place.room and not self._runner.is_paged:
            self._session_binding = None
        for kind in self._kinds:
            kind.free(place)

    def run(self, spans: Mapping[Place, Span], options: ort.RunOptions | None = None) -> Logits:
        """Adds each span to its place. Returns [positions, vocabulary]: the wanted logits of each in turn.

        Another thread can stop a long run with ``options.terminate``.
        """
        before = {place: place.length for place in spans}
        try:
            return self._run(spans, options)
        except BaseException:
            # Some layers may have moved on and others not, so the states cannot be trusted.
            for place, length in before.items():
                place.length = length
                self._go_back(place, max(length - 1, 0))
            raise

    def _binding_for(self, feeds: Mapping[str, Array], tokens: int) -> Binding:
        runner = self._runner
        if self._device_binding:
            return self._device_binding
        if tokens <= QUICK_TOKENS and runner.may_plan:
            if self.plan is None:
                inputs = [*feeds, *(state.past for state in runner.states)]
                self.plan = PlanBinding(runner.session, inputs, self._outputs)
            if not self.plan.refusal:
                return self.plan
        self._session_binding = self._session_binding or SessionBinding(runner.session, self._outputs)
        return self._session_binding

    def _run(self, spans: Mapping[Place, Span], options: ort.RunOptions | None) -> Logits:
        runner = self._runner
        folder = runner.folder
        places = list(spans)
        feeds = runner.feeds(list(spans.values()))
        tokens = sum(len(span.tokens) for span in spans.values())
        with plain_ort_errors(str(folder.model)):
            binding = self._binding_for(feeds, tokens)
            for kind in self._kinds:
                kind.bind(binding, places)
            binding.run(feeds, tokens, options)
        runner.has_run = True
        for place, span in spans.items():
            place.length = span.end
        for kind in self._kinds:
            kind.keep(binding.output, places)
        if (logits := binding.output(folder.logits_name)).shape[-1] != folder.vocabulary:
            raise InputError(
                f"{folder.model} gives {logits.shape[-1]} logits, but its vocab_size is {folder.vocabulary}"
            )
        # Another tool's graph may give more positions than were asked for.
        rows = logits.reshape(-1, folder.vocabulary)
        wanted = rows[len(rows) - sum(span.wanted for span in spans.values()) :]
        return wanted if binding is self.plan else np.array(wanted, np.float32)
