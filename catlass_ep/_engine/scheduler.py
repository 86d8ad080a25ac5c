"""One step of the generation loop: choose the sequences, run the graph once, and pick their tokens."""

import operator
import time
from collections import Counter

import onnxruntime as ort

from catlass_ep._engine.batch import Batch
from catlass_ep._engine.bindings import QUICK_TOKENS
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.call import Call, Pieces
from catlass_ep._engine.guess_tree import GuessTree
from catlass_ep._engine.guesser import Guesser
from catlass_ep._engine.prefixes import PrefixCache
from catlass_ep._engine.proposers.catalog import proposers_for
from catlass_ep._engine.proposers.speculator import Speculator
from catlass_ep._engine.request import Piece, Request
from catlass_ep._engine.runners import CHUNK, Runner, pages_for
from catlass_ep._engine.saved_prompts.store import PromptStore
from catlass_ep._engine.saved_prompts.transfers import PromptTransfers
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.step import ROOT, Span, StepOutputs

# What a step has for each call: its new pieces, or the error that ends it.
Updates = dict[Call, Pieces | BaseException]

# The smaller chunk of prompt tokens for a step that others wait for: while other calls decode, or while the
# prompt's tokens get log-probabilities, each of which takes a pass over the vocabulary.
_SHARED_CHUNK = 128
_ADAPTER = operator.attrgetter("request.key.adapter")


class Scheduler:
    """Runs the requests of all calls, step by step. Other threads may call only ``stop_run``.

    Without pages, ``pool_tokens`` is the most that the cache of one sequence may hold.
    """

    def __init__(
        self,
        runner: Runner,
        guesser: Guesser | None,
        draft: Runner | None,
        batch_size: int,
        pool_tokens: int,
        prefix_bytes: float,
        prompt_store: PromptStore | None,
    ) -> None:
        max_length = min(pool_tokens, runner.folder.context)
        self._runner = runner
        self.caches = CacheManager(runner, pages_for(pool_tokens))
        proposers = proposers_for(runner, guesser, draft, max_length) if runner.can_check_guesses else []
        self._speculator = Speculator(proposers, self.caches.can_branch)
        self._prefixes = PrefixCache(runner, self.caches, prefix_bytes, max_length)
        self._batch = Batch(self.caches, self._prefixes, batch_size)
        self.transfers = prompt_store and PromptTransfers(prompt_store, self.caches)
        self._updates: Updates = {}
        self._may_admit = False  # something has changed since the waiting sequences were last tried
        self._paused_calls = 0
        self._run: tuple[list[Request], ort.RunOptions] | None = None

    @property
    def calls(self) -> list[Call]:
        """The calls that have not yet been told of the end of all their requests."""
        return [*self._batch.calls, *self._updates]

    def submit(self, call: Call, requests: list[tuple[int, Request]]) -> None:
        """Takes more of a call's requests, with their indices, and ends those that need no more work."""
        for index, request in requests:
            self._batch.add(TokenSequence(call, index, request, list(request.prompt)))
        for sequence in self._batch.sequences_of(call):
            sequence.request.cancelled |= call.is_closed
            if sequence.request.done:
                self._end(sequence)
        self._may_admit = True

    def stop_run(self, force: bool = False) -> None:
        """Ends the graph's run at its next node, if all of its requests are cancelled, or if forced."""
        # The engine's thread may clear the attribute at any time, so it is read once.
        if run := self._run:
            requests, options = run
            if force or all(request.cancelled for request in requests):
                options.terminate = True

    def step(self) -> Updates | None:
        """Returns what to tell each call, or None if nothing can be done until a caller acts."""
        paused_calls = self._batch.count_paused()
        if self._may_admit or paused_calls != self._paused_calls:
            self._may_admit = False
            self._paused_calls = paused_calls
            for failed in self._batch.admit():
                self._end(failed)
        if chosen := self._batch.next_step():
            self._advance(chosen)
        updates = self._updates
        self._updates = {}
        return updates if updates or chosen else None

    def _advance(self, chosen: list[TokenSequence]) -> None:
        batch = self._batch
        for sequence in chosen:
            # Making room for one sequence may preempt another.
            if batch.is_running(sequence):
                self._prepare(sequence, len(chosen))
        ready = [sequence for sequence in chosen if batch.is_running(sequence) and not sequence.request.done]
        if self.transfers:
            ready = [sequence for sequence in ready if not self.transfers.load(sequence)]
        ready = [sequence for sequence in ready if not self._asks_for_images(sequence)]
        if len(ready) > 1:
            # Neighbouring rows with one adapter share its products.
            ready.sort(key=_ADAPTER)
        if ready:
            self._run_graph(self._spans(ready))
        if self.transfers:
            for sequence in ready:
                self.transfers.save(sequence)
        if len(ready) < len(chosen):
            self._may_admit = True
        for sequence in chosen:
            if sequence.request.done and not sequence.has_ended:
                self._end(sequence)

    @staticmethod
    def _asks_for_images(sequence: TokenSequence) -> bool:
        """Has the caller encode the images whose tokens are in no cache. Returns whether there are any."""
        request = sequence.request
        missing = request.missing_images(sequence.cache.length) if request.inputs.images else []
        if missing:
            request.awaited_images = missing
            sequence.call.ask_for_images(request)
        return bool(missing)

    def _prepare(self, sequence: TokenSequence, batch_size: int) -> None:
        """Makes the sequence's guesses, and room for them."""
        length = len(sequence.tokens)
        has_long_rope = self._runner.has_long_rope(length)
        if has_long_rope != sequence.has_long_rope:
            self.caches.roll_back(sequence.cache, 0)
            sequence.has_long_rope = has_long_rope
        guesses = GuessTree()
        # A sequence that has rolled back to a snapshot catches up first, or it might never move on.
        if sequence.is_decoding and sequence.request.max_guesses > 0:
            try:
                guesses = self._speculator.guess(sequence, batch_size)
            except Exception as error:  # a proposer's error concerns this request alone
                sequence.request.error = error
        # Guesses must not change the rotary frequencies of the tokens before them.
        sequence.guesses = (
            guesses if self._runner.has_long_rope(length + len(guesses)) == has_long_rope else GuessTree()
        )
        self._batch.grow(sequence, length + len(sequence.guesses))

    def _spans(self, ready: list[TokenSequence]) -> dict[TokenSequence, Span]:
        """A decoding sequence gets its last token and its guesses. Those in prefill divide one chunk."""
        sizes = {sequence: 1 for sequence in ready if sequence.is_decoding}
        if prompts := [sequence for sequence in ready if not sequence.is_decoding]:
            sizes |= _divide_chunk(prompts, self._chunk_for(prompts, len(sizes)))
            self._may_admit = True
        runner = self._runner
        spans = {}
        for sequence, size in sizes.items():
            max_tokens = runner.chunk(sequence.cache.length, size)
            spans[sequence] = sequence.span(max_tokens, runner.gives_every_position)
            self._snapshot(sequence)
        return spans

    def _chunk_for(self, prompts: list[TokenSequence], decoding: int) -> int:
        if any(s.request.scored_from and s.first_output_row < s.cache.length + CHUNK for s in prompts):
            return _SHARED_CHUNK
        decoders = {s.call for s in self._batch.running if s.is_decoding and not s.call.is_paused}
        holds_up_others = bool(decoders) and len(decoders | {sequence.call for sequence in prompts}) > 1
        # A third-party graph rounds differently in other chunks, and its answer must not depend on the load.
        return _SHARED_CHUNK if holds_up_others and self._runner.is_ours else max(CHUNK - decoding, 1)

    def _snapshot(self, sequence: TokenSequence) -> None:
        for reason, length in sequence.snapshots.items():
            if length == sequence.cache.length:
                self.caches.snapshot(sequence.cache, reason)

    def _run_graph(self, spans: dict[TokenSequence, Span]) -> None:
        by_cache = {}
        names = set(self._speculator.outputs)
        tokens = 0
        is_decode = True
        for sequence, span in spans.items():
            by_cache[sequence.cache] = span
            names.update(sequence.request.outputs)
            tokens += len(span.tokens)
            if not (sequence.is_decoding and sequence.request.tokens):
                is_decode = False
        options = None
        if tokens > QUICK_TOKENS:
            options = ort.RunOptions()
            self._run = [sequence.request for sequence in spans], options
            # A request may have been cancelled just now, when there was no run to stop.
            self.stop_run()
        start = time.perf_counter()
        try:
            outputs = self.caches.run(by_cache, options, names)
        except Exception as error:  # the caches have rolled back to where they can be trusted
            if not (options and options.terminate):
                for call in {sequence.call for sequence in spans}:
                    self._fail(call, error)
            return
        finally:
            self._run = None
        seconds = time.perf_counter() - start
        gained = {}
        row = 0
        for sequence, span in spans.items():
            length = len(sequence.tokens)
            self._accept(sequence, outputs if len(spans) == 1 else _rows_of(outputs, row, span.output_rows))
            gained[sequence] = len(sequence.tokens) - length
            row += span.output_rows
        self._speculator.learn(gained, row, seconds if is_decode else None)

    def _accept(self, sequence: TokenSequence, outputs: StepOutputs) -> None:
        """Picks the next token, and goes on down the tree for as long as the picked token was guessed."""
        request = sequence.request
        length = len(sequence.tokens)
        branch: list[int] = []  # the nodes that were right
        try:
            # The first row is that of the sequence's last token, and the nodes' rows follow.
            rows = request.take_prompt_rows(outputs[request.output])
            node = ROOT
            while len(rows) and not request.done:
                token = request.advance(rows[node + 1])
                if token is None:
                    break
                sequence.tokens.append(token)
                request.observe(outputs, node + 1 - len(rows))
                self._report(sequence, token)
                if (node, token) not in sequence.guesses.children:
                    names = self._speculator.outputs
                    if names and request.max_guesses > 0:
                        picked = [picked_after + 1 - len(rows) for picked_after in (ROOT, *branch)]
                        sequence.picked_from = {name: outputs[name].take(picked, 0) for name in names}
                    break
                node = sequence.guesses.children[node, token]
                branch.append(node)
        except Exception as error:  # from the request's sampler, grammar or text, which concern it alone
            request.error = error
        if sequence.guesses:
            # The newest token stays out of the cache even if it was guessed, since the next step needs it.
            cached = branch[: max(len(sequence.tokens) - length - 1, 0)]
            self.caches.keep_branch(sequence.cache, length, [length + node for node in cached])

    def _report(self, sequence: TokenSequence, token: int | None) -> None:
        pieces = self._updates.setdefault(sequence.call, [])
        if isinstance(pieces, list):
            pieces.append((sequence.index, Piece(token, sequence.request.take_text())))

    def _end(self, sequence: TokenSequence) -> None:
        try:
            self._report(sequence, None)
        except Exception as error:  # as in _accept
            sequence.request.error = error
            self._report(sequence, None)
        self._batch.remove(sequence)
        # The prefix cache keeps the request, but needs only its key.
        sequence.request.drop_images()
        self._may_admit = True

    def _fail(self, call: Call, error: Exception) -> None:
        self._updates[call] = error
        for sequence in self._batch.sequences_of(call):
            sequence.request.error = error
            self._end(sequence)


def _rows_of(outputs: StepOutputs, first: int, count: int) -> StepOutputs:
    return {name: rows[first : first + count] for name, rows in outputs.items()}


def _divide_chunk(prompts: list[TokenSequence], chunk: int) -> dict[TokenSequence, int]:
    """How many tokens each prompt computes.

    The calls split half of the chunk evenly, so that a short prompt never waits behind a long one. The
    oldest prompts get the rest, since prompts that all advance together all end late.
    """
    oldest_first = sorted(prompts, key=lambda sequence: sequence.start_number)
    first_of_call = {sequence.call: sequence for sequence in reversed(oldest_first)}
    even_share = max(chunk // (2 * len(first_of_call)), 1)
    sizes = Counter({sequence: min(sequence.uncached, even_share) for sequence in first_of_call.values()})
    left = chunk - sizes.total()
    for sequence in oldest_first:
        more = min(sequence.uncached - sizes[sequence], left)
        if more > 0:
            sizes[sequence] += more
            left -= more
    return {sequence: sizes[sequence] for sequence in prompts if sizes[sequence]}
