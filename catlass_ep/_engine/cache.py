"""A cache holds every layer's state for the running sequences. The scheduler knows no kind of state."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError, check_choice, plain_ort_errors
from catlass_ep._engine.interruptible import run_interruptibly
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
# A run of so few tokens ends soon enough for Ctrl-C to wait for it.
_QUICK_TOKENS = 32


class Cache:
    def __init__(self, runner: Runner, pages: int) -> None:
        """``pages`` is the size of a pool, if the model has one."""
        by_kind: dict[str, list[DeclaredState]] = {}
        for state in runner.states:
            kind = check_choice(f"the kind of '{state.past}' in {runner.folder.model}", state.kind, KINDS)
            by_kind.setdefault(kind, []).append(state)
        self._runner, self._kinds = runner, [KINDS[kind](runner, own, pages) for kind, own in by_kind.items()]
        self._outputs = {
            name: index
            for index, name in enumerate(
                [runner.folder.logits_name, *(state.present for state in runner.states)]
            )
        }
        self._binding: ort.IOBinding | None = None

    def allocate(self, room: int, length: int) -> Place | None:
        """A place for ``length`` tokens now, and ``room`` in the end. None if the sequence must wait."""
        place = Place(room)
        if all(kind.allocate(place, length) for kind in self._kinds):
            return place
        for kind in self._kinds:
            kind.free(place)
        return None

    def grow(self, place: Place, length: int) -> bool:
        return all(kind.grow(place, length) for kind in self._kinds)

    def snapshot(self, place: Place, reason: str) -> None:
        for kind in self._kinds:
            kind.snapshot(place, reason)

    def park(self, place: Place) -> None:
        for kind in self._kinds:
            kind.park(place)

    def shareable(self, source: Place, length: int) -> int:
        return self._reachable(source, length, True)

    def roll_back(self, place: Place, length: int) -> None:
        """Leaves at most ``length`` tokens. What a state cannot keep must be computed again."""
        if length < place.length:
            self._go_back(place, length)

    def _go_back(self, place: Place, length: int) -> None:
        length = self._reachable(place, length, False)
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
        # The binding would keep the place's memory.
        self._binding = None
        for kind in self._kinds:
            kind.free(place)

    def run(self, spans: Mapping[Place, Span]) -> Logits:
        """Adds each span to its place. Returns [positions, vocabulary]: the wanted logits of each in turn."""
        before = {place: place.length for place in spans}
        try:
            return self._run(spans)
        except BaseException:
            # Such as Ctrl-C. Some layers may have moved on and others not, so the states cannot be trusted.
            for place, length in before.items():
                place.length = length
                self._go_back(place, max(length - 1, 0))
            raise

    def _run(self, spans: Mapping[Place, Span]) -> Logits:
        session, folder, places = self._runner.session, self._runner.folder, list(spans)
        feeds = self._runner.feeds(list(spans.values()))
        with plain_ort_errors(str(folder.model)):
            if self._binding is None:
                self._binding = session.io_binding()
                # Outputs come in the order of their first binding.
                for name in self._outputs:
                    self._binding.bind_output(name)
            binding = self._binding
            for kind in self._kinds:
                kind.bind(binding, places)
            for name, array in feeds.items():
                binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
            binding.bind_output(folder.logits_name)
            if sum(len(span.tokens) for span in spans.values()) > _QUICK_TOKENS:
                run_interruptibly(session, binding)
            else:
                session.run_with_iobinding(binding)
        results = binding.get_outputs_as_ortvaluevector()

        def output(name: str) -> Array:
            return np.asarray(results[self._outputs[name]].numpy())

        for place, span in spans.items():
            place.length = span.end
        for kind in self._kinds:
            kind.keep(output, places)
        if (logits := output(folder.logits_name)).shape[-1] != folder.vocabulary:
            raise InputError(
                f"{folder.model} gives {logits.shape[-1]} logits, but its vocab_size is {folder.vocabulary}"
            )
        # Another tool's graph may give more positions than were asked for.
        rows = logits.reshape(-1, folder.vocabulary)
        return np.array(rows[len(rows) - sum(span.wanted for span in spans.values()) :], np.float32)
