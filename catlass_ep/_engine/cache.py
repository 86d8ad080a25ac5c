"""Holds every layer's state for all sequences, and runs steps on them. Its users know no kind of state."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError, check_choice, plain_ort_errors
from catlass_ep._engine.bindings import QUICK_TOKENS, Binding, PlanBinding, SessionBinding
from catlass_ep._engine.lora import AdaptedRows
from catlass_ep._engine.runners import PAGE_TOKENS, PagedRunner, Runner
from catlass_ep._engine.states.kind import SavedStates, SequenceCache, StateKind
from catlass_ep._engine.states.per_token import per_token
from catlass_ep._engine.states.recurrent import Recurrent
from catlass_ep._engine.step import Span, StepOutputs
from catlass_ep._model.graph_names import LOGITS, PARENTS, PER_TOKEN, RECURRENT
from catlass_ep._model.states import DeclaredState

KINDS: dict[str, Callable[[Runner, Sequence[DeclaredState], int], StateKind]] = {
    PER_TOKEN: per_token,
    RECURRENT: Recurrent,
}
_ADAPTER = operator.attrgetter("adapter")


class CacheManager:
    def __init__(self, runner: Runner, pages: int) -> None:
        """``pages`` is the size of a pool, if the model has one."""
        by_kind: dict[str, list[DeclaredState]] = {}
        for state in runner.states:
            kind = check_choice(f"the kind of '{state.past}' in {runner.folder.model}", state.kind, KINDS)
            by_kind.setdefault(kind, []).append(state)
        self._runner = runner
        self._kinds = [KINDS[kind](runner, states, pages) for kind, states in by_kind.items()]
        self.needs_snapshots = any(kind.needs_snapshots for kind in self._kinds)
        self.can_branch = runner.takes(PARENTS) and all(kind.can_branch for kind in self._kinds)
        # The graph's name for each output that has been asked for. The bindings fetch no others.
        self._graph_names = {LOGITS: runner.folder.logits_name}
        self._session_binding: SessionBinding | None = None
        self.plan: PlanBinding | None = None
        self._device_binding = runner.device_binder and runner.device_binder(pages)
        self._allocated: set[SequenceCache] = set()
        self.peak_bytes = 0  # the most memory that all caches took as a sequence ended

    def allocate(self, capacity: int, length: int = 0) -> SequenceCache:
        """A cache for up to ``capacity`` tokens. A pool must have free pages for the first ``length``."""
        cache = SequenceCache(capacity)
        self._allocated.add(cache)
        try:
            for kind in self._kinds:
                kind.allocate(cache)
            if not self.grow(cache, length):
                raise InputError(f"the pool has no room for {length} more tokens")
        except InputError:
            self.free(cache)
            raise
        return cache

    def grow(self, cache: SequenceCache, length: int, spare_pages: int = 0) -> bool:
        """Makes room for ``length`` tokens, unless fewer than ``spare_pages`` would stay free."""
        return all(kind.grow(cache, length, spare_pages) for kind in self._kinds)

    def snapshot(self, cache: SequenceCache, reason: str) -> None:
        for kind in self._kinds:
            kind.snapshot(cache, reason)

    def park(self, cache: SequenceCache) -> None:
        self._note_peak()
        for kind in self._kinds:
            kind.park(cache)

    def saved_states(self) -> list[SavedStates]:
        return [states for kind in self._kinds for states in kind.saved_states()]

    def shareable(self, source: SequenceCache, length: int) -> int:
        """How many of a cache's first ``length`` tokens another could start with."""
        return self._reachable(source, length, True) if self._runner.is_paged else 0

    def reachable(self, cache: SequenceCache, length: int) -> int:
        """The length that ``roll_back`` would leave."""
        return self._reachable(cache, length, False)

    def roll_back(self, cache: SequenceCache, length: int) -> None:
        """Leaves at most ``length`` tokens. What a state cannot keep must be computed again."""
        if length < cache.length:
            self._go_back(cache, length)

    def keep_branch(self, cache: SequenceCache, start: int, slots: Sequence[int]) -> None:
        """Keeps the first ``start`` tokens and those at ``slots``, a branch of a tree. Drops all others."""
        moves = {source: target for target, source in enumerate(slots, start) if source != target}
        for kind in self._kinds if moves else ():
            kind.move_tokens(cache, moves)
        self.roll_back(cache, start + len(slots))

    def _go_back(self, cache: SequenceCache, length: int) -> None:
        length = self.reachable(cache, length)
        for kind in self._kinds:
            kind.roll_back(cache, length)
        cache.length = length

    def share(self, source: SequenceCache, cache: SequenceCache, length: int) -> None:
        """Starts an empty cache with as many of the first ``length`` tokens of another as can be shared."""
        cache.length = self.shareable(source, length)
        for kind in self._kinds:
            kind.share(source, cache, cache.length)

    def _reachable(self, cache: SequenceCache, length: int, to_share: bool) -> int:
        # One kind may fall back to a length that another cannot reach, so repeat until all agree.
        least = length
        for kind in self._kinds:
            least = min(least, kind.reachable(cache, length, to_share))
        return length if least == length else self._reachable(cache, least, to_share)

    def free(self, cache: SequenceCache) -> None:
        self._note_peak()
        self._allocated.discard(cache)
        # Without a pool, the binding would keep this cache's memory alive.
        if cache.capacity and not self._runner.is_paged:
            self._session_binding = None
        for kind in self._kinds:
            kind.free(cache)

    def _note_peak(self) -> None:
        runner = self._runner
        pages = set[int]().union(*(cache.pages for cache in self._allocated))
        tokens = len(pages) * PAGE_TOKENS or sum(cache.length for cache in self._allocated)
        size = tokens * runner.bytes_per_token + len(self._allocated) * runner.bytes_per_sequence
        self.peak_bytes = max(self.peak_bytes, size)

    def run(
        self,
        spans: Mapping[SequenceCache, Span],
        options: ort.RunOptions | None = None,
        outputs: Collection[str] = (LOGITS,),
    ) -> StepOutputs:
        """One step: adds each span to its cache. Each output has the spans' output rows, one after another.

        The next step may overwrite them. Another thread can stop a long run with ``options.terminate``.
        """
        before = {cache: cache.length for cache in spans}
        try:
            return self._run(spans, options, outputs)
        except BaseException:
            # Some layers may have moved on and others not, so the states cannot be trusted.
            for cache, length in before.items():
                cache.length = length
                self._go_back(cache, max(length - 1, 0))
            with plain_ort_errors(str(self._runner.folder.model)):
                raise

    def _run(
        self, spans: Mapping[SequenceCache, Span], options: ort.RunOptions | None, outputs: Collection[str]
    ) -> StepOutputs:
        runner = self._runner
        for name in outputs:
            if name not in self._graph_names:
                self._graph_names[name] = name
                self.plan = self._session_binding = None
        tokens = 0
        rows = 0
        for span in spans.values():
            tokens += len(span.tokens)
            rows += span.output_rows
        if tokens <= QUICK_TOKENS and runner.may_plan and not self._device_binding:
            assert isinstance(runner, PagedRunner)
            plan = self.plan = self.plan or self._new_plan(runner)
            plan.expect_rows(rows)
            self._run_on(plan, runner.listed_feeds(spans.values()), spans, tokens, options)
            return {name: plan.output(self._graph_names[name]) for name in outputs}
        binding = self._device_binding or self._session_binding or self._new_session_binding()
        self._run_on(binding, runner.feeds(list(spans.values())), spans, tokens, options)
        return {name: self._last_rows(binding, name, rows) for name in outputs}

    def _run_on(
        self,
        binding: Binding,
        feeds: Mapping[str, Any],
        spans: Mapping[SequenceCache, Span],
        tokens: int,
        options: ort.RunOptions | None,
    ) -> None:
        caches = list(spans)
        for kind in self._kinds:
            kind.before_step(spans)
            kind.bind(binding, caches)
        if any(map(_ADAPTER, spans.values())):
            with AdaptedRows([(span.adapter, len(span.tokens), span.output_rows) for span in spans.values()]):
                binding.run(feeds, tokens, options)
        else:
            binding.run(feeds, tokens, options)
        self._runner.has_run = True
        for cache, span in spans.items():
            cache.length = span.end
        for kind in self._kinds:
            kind.after_step(binding.output, caches)

    def _new_plan(self, runner: PagedRunner) -> PlanBinding:
        pasts = [state.past for state in runner.states]
        pasts += [name for kind in self._kinds for name in kind.further_inputs]
        widths = {graph_name: runner.output_widths[name] for name, graph_name in self._graph_names.items()}
        return PlanBinding(runner.session, runner.feed_types, pasts, widths, self._state_outputs())

    def _new_session_binding(self) -> SessionBinding:
        outputs = [*self._graph_names.values(), *self._state_outputs()]
        self._session_binding = SessionBinding(self._runner.session, outputs)
        return self._session_binding

    def _state_outputs(self) -> list[str]:
        further = [name for kind in self._kinds for name in kind.further_outputs]
        return [*(state.present for state in self._runner.states), *further]

    def _last_rows(self, binding: Binding, name: str, count: int) -> Array:
        """A third-party graph may give more rows than were asked for."""
        output = binding.output(self._graph_names[name])
        width = self._runner.output_widths[name]
        if output.shape[-1] != width:
            model = self._runner.folder.model
            raise InputError(f"{model} gives {output.shape[-1]} {name}, but its vocab_size is {width}")
        rows = output.reshape(-1, width)
        return np.array(rows[len(rows) - count :], np.float32)
