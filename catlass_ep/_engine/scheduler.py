"""One step of the generation loop: choose the sequences, run the graph once, and pick their tokens."""

import time
from collections import Counter

import onnxruntime as ort

from catlass_ep._engine.batch import Batch
from catlass_ep._engine.bindings import QUICK_TOKENS
from catlass_ep._engine.cache import Cache
from catlass_ep._engine.call import Call, Pieces
from catlass_ep._engine.draft import MOST_GUESSING, Drafter
from catlass_ep._engine.lookup import FEW_GUESSES
from catlass_ep._engine.prefixes import PrefixCache
from catlass_ep._engine.request import Piece, Request
from catlass_ep._engine.runners import CHUNK, Runner, Span, pages_for
from catlass_ep._engine.sampling import Logits
from catlass_ep._engine.sequence import TokenSequence
from catlass_ep._engine.states.kind import GUESSES

News = dict[Call, Pieces | BaseException]

# The tokens of prompts in a step while other calls decode, which keeps their pauses short. The same goes for
# a prompt whose tokens get log-probabilities, since each of those is a pass over the vocabulary.
_SHARED_CHUNK = 128


class Scheduler:
    """Only the engine's thread may use it, except for ``stop_run``.

    Without pages, ``pool_tokens`` is the most that the cache of one sequence may hold.
    """

    def __init__(
        self, runner: Runner, draft: Runner | None, batch_size: int, pool_tokens: int, prefix_bytes: float
    ) -> None:
        longest = min(pool_tokens, runner.folder.context)
        self._runner = runner
        self._drafter = Drafter(draft, runner.folder.vocabulary, longest) if draft else None
        self.cache = Cache(runner, pages_for(pool_tokens))
        self._prefixes = PrefixCache(runner, self.cache, prefix_bytes, longest)
        self._batch = Batch(self.cache, self._prefixes, batch_size)
        self._news: News = {}
        self._may_admit = False  # something has changed since the waiting sequences were last tried
        self._paused_calls = 0
        self._run: tuple[list[Request], ort.RunOptions] | None = None

    @property
    def calls(self) -> list[Call]:
        """Those that have not heard the end of all their requests."""
        return [*self._batch.calls, *self._news]

    def submit(self, call: Call, requests: list[tuple[int, Request]]) -> None:
        """Takes more of a call's requests, with their indices, and ends those that need no more work."""
        for index, request in requests:
            self._batch.add(TokenSequence(call, index, request, list(request.prompt)))
        for sequence in self._batch.sequences_of(call):
            sequence.request.cancelled |= call.is_closed
            if sequence.request.done:
                self._end(sequence)
        self._may_admit = True

    def stop_run(self, even_if_wanted: bool = False) -> None:
        """Ends the graph's run at its next node, if all of its requests are cancelled."""
        if run := self._run:
            requests, options = run
            if even_if_wanted or all(request.cancelled for request in requests):
                options.terminate = True

    def step(self) -> News | None:
        """Returns what to tell each call, or None if nothing can be done until a caller acts."""
        paused_calls = sum(call.is_paused for call in self._batch.calls)
        if self._may_admit or paused_calls != self._paused_calls:
            self._may_admit = False
            self._paused_calls = paused_calls
            for failed in self._batch.admit():
                self._end(failed)
        if chosen := self._batch.next_step():
            self._advance(chosen)
        news = self._news
        self._news = {}
        return news if news or chosen else None

    def _advance(self, chosen: list[TokenSequence]) -> None:
        batch = self._batch
        for sequence in chosen:
            # Making room for one sequence may suspend another.
            if batch.is_running(sequence):
                self._prepare(sequence, is_crowded=len(chosen) > MOST_GUESSING)
        ready = [sequence for sequence in chosen if batch.is_running(sequence) and not sequence.request.done]
        if ready:
            self._run_graph(self._spans(ready))
        self._may_admit |= len(ready) < len(chosen)
        for sequence in chosen:
            if sequence.request.done and not sequence.has_ended:
                self._end(sequence)

    def _prepare(self, sequence: TokenSequence, is_crowded: bool) -> None:
        """Makes the sequence's guesses, and room for them."""
        length = len(sequence.tokens)
        is_long = self._runner.is_long(length)
        if is_long != sequence.is_long:
            self.cache.roll_back(sequence.place, 0)
            sequence.is_long = is_long
        # A sequence that has gone back to a snapshot catches up first, or it might never move on.
        guesses = self._guesses(sequence, is_crowded) if sequence.uncached == 1 else []
        # Guesses must not change the rotary frequencies of the tokens before them.
        sequence.guesses = guesses if self._runner.is_long(length + len(guesses)) == is_long else []
        self._batch.grow(sequence, length + len(sequence.guesses))

    def _guesses(self, sequence: TokenSequence, is_crowded: bool) -> list[int]:
        request = sequence.request
        repeat = request.guesses() if request.params.speculate or not is_crowded else []
        # A long repeat is surer than a draft, and costs nothing.
        if self._drafter is None or is_crowded or len(repeat) > FEW_GUESSES:
            return repeat
        try:
            return self._drafter.guess(sequence) or repeat
        except Exception as error:  # it concerns this request alone
            request.error = error
            return []

    def _spans(self, ready: list[TokenSequence]) -> dict[TokenSequence, Span]:
        """Each sequence that decodes takes part, and the prompts share a chunk."""
        sizes = {sequence: 1 for sequence in ready if sequence.uncached == 1}
        if prompts := [sequence for sequence in ready if sequence.uncached > 1]:
            sizes |= _share_chunk(prompts, self._chunk_for(prompts, len(sizes)))
            self._may_admit = True
        runner = self._runner
        spans = {}
        for sequence, size in sizes.items():
            most = runner.chunk(sequence.place.length, size)
            spans[sequence] = sequence.span(most, runner.gives_every_position)
            self._snapshot(sequence)
        return spans

    def _chunk_for(self, prompts: list[TokenSequence], decoding: int) -> int:
        if any(s.request.scored_from and s.first_wanted < s.place.length + CHUNK for s in prompts):
            return _SHARED_CHUNK
        decoders = {s.call for s in self._batch.running if s.uncached == 1 and not s.call.is_paused}
        holds_up_others = bool(decoders) and len(decoders | {sequence.call for sequence in prompts}) > 1
        # Another tool's graph may round differently in other chunks, and a crowd must not change an answer.
        return _SHARED_CHUNK if holds_up_others and self._runner.is_ours else max(CHUNK - decoding, 1)

    def _snapshot(self, sequence: TokenSequence) -> None:
        if sequence.guesses:
            self.cache.snapshot(sequence.place, GUESSES)
        for reason, length in sequence.snapshots.items():
            if length == sequence.place.length:
                self.cache.snapshot(sequence.place, reason)

    def _run_graph(self, spans: dict[TokenSequence, Span]) -> None:
        options = None
        if sum(len(span.tokens) for span in spans.values()) > QUICK_TOKENS:
            options = ort.RunOptions()
            self._run = [sequence.request for sequence in spans], options
            # A cancellation just before that line found no run to stop.
            self.stop_run()
        is_decode = all(sequence.uncached == 1 and sequence.request.tokens for sequence in spans)
        start = time.perf_counter()
        try:
            rows = self.cache.run({sequence.place: span for sequence, span in spans.items()}, options)
        except Exception as error:  # the cache has gone back to where it can be trusted
            if not (options and options.terminate):
                for call in {sequence.call for sequence in spans}:
                    self._fail(call, error)
            return
        finally:
            self._run = None
        seconds = time.perf_counter() - start
        first = new_tokens = 0
        for sequence, span in spans.items():
            new_tokens += self._accept(sequence, rows[first : first + span.wanted])
            first += span.wanted
        if self._drafter and is_decode and len(spans) <= MOST_GUESSING:
            self._drafter.costs.time_step(len(rows), new_tokens, seconds)

    def _accept(self, sequence: TokenSequence, rows: Logits) -> int:
        """Returns the number of new tokens. The logits after a guess count only if that token was picked."""
        request = sequence.request
        known = len(sequence.tokens)
        try:
            rows = request.take_prompt_rows(rows)
            for logits, guess in zip(rows, [*sequence.guesses, None], strict=False):
                if request.done or (token := request.advance(logits)) is None:
                    break
                sequence.tokens.append(token)
                self._tell(sequence, token)
                if token != guess:
                    break
        except Exception as error:  # from its sampler, grammar or text, which concern this request alone
            request.error = error
        new_tokens = len(sequence.tokens) - known
        if sequence.guesses:
            # Drops the wrong guesses. The newest token is computed in the next step.
            self.cache.roll_back(sequence.place, max(len(sequence.tokens) - 1, known))
            if self._drafter and not request.done:
                self._drafter.learn(sequence, new_tokens - 1)
        return new_tokens

    def _tell(self, sequence: TokenSequence, token: int | None) -> None:
        pieces = self._news.setdefault(sequence.call, [])
        if isinstance(pieces, list):
            pieces.append((sequence.index, Piece(token, sequence.request.take_text())))

    def _end(self, sequence: TokenSequence) -> None:
        try:
            self._tell(sequence, None)
        except Exception as error:  # as in _accept
            sequence.request.error = error
            self._tell(sequence, None)
        self._batch.remove(sequence)
        self._may_admit = True

    def _fail(self, call: Call, error: Exception) -> None:
        self._news[call] = error
        for sequence in self._batch.sequences_of(call):
            sequence.request.error = error
            self._end(sequence)


def _share_chunk(prompts: list[TokenSequence], chunk: int) -> dict[TokenSequence, int]:
    """How many tokens each prompt computes.

    The calls split one half evenly, so that a short prompt never waits behind a long one. The oldest prompts
    get the rest, since prompts that all advance together all end late.
    """
    oldest_first = sorted(prompts, key=lambda sequence: sequence.start_number)
    first_of_call = {sequence.call: sequence for sequence in reversed(oldest_first)}
    even_share = max(chunk // (2 * len(first_of_call)), 1)
    sizes = Counter({sequence: min(sequence.uncached, even_share) for sequence in first_of_call.values()})
    left = chunk - sizes.total()
    for sequence in oldest_first:
        if (more := min(sequence.uncached - sizes[sequence], left)) > 0:
            sizes[sequence] += more
            left -= more
    return {sequence: sizes[sequence] for sequence in prompts if sizes[sequence]}
