"""Lets contenders take turns on one model, and gives their rates, ratios and shares of the limits."""

import argparse
import contextlib
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import prepare
import prompts
from contenders import Contender, started
from demands import Demands
from report import model_name
from runtimes import Answerer, Job

from catlass_ep._base.progress import track
from catlass_ep._model.folder import open_folder
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep._provider.machine import measure_limits
from catlass_ep._tools.timing import random_prompt

# A peer whose best rate is below this share of the fastest peer's gets no more turns at a workload.
_HOPELESS = 0.75
# Without guessing, speed does not depend on the text, and the start of an answer is its fastest part.
_UNGUESSED_TOKENS = 33


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int | None  # random ones; None stands for one real prompt of each kind
    new_tokens: int


PROMPT = Workload(512, 1)
SHORT = Workload(16, 49)
LONG = Workload(4096, 33)
ANSWERS = Workload(None, 129)


@dataclass(frozen=True)
class Measure:
    workload: Workload
    is_decode: bool


PREFILL = Measure(PROMPT, is_decode=False)
DECODE = Measure(SHORT, is_decode=True)
LONG_PREFILL = Measure(LONG, is_decode=False)
LONG_DECODE = Measure(LONG, is_decode=True)
ANSWERING = Measure(ANSWERS, is_decode=True)


@dataclass(frozen=True)
class Row:
    title: str
    measure: Measure
    contender: Contender
    peers: tuple[Contender, ...]
    ratio: float | None = None  # the target, over the fastest of the peers
    share: float | None = None  # of the int8 peak or of the read bandwidth, which will do as well


def add_race_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--work", type=Path, default=prepare.WORK, help="where the models and peers are kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--isa", default="auto", help="for this provider; the peers always take their best")


class Race:
    def __init__(self, model: str, rows: Sequence[Row], arguments: argparse.Namespace) -> None:
        """Makes any files that are missing."""
        self.model = model
        self.rows = rows
        self._arguments = arguments
        contenders = dict.fromkeys(each for row in rows for each in (row.contender, *row.peers))
        self._setups = {
            contender: contender.set_up(model, arguments.work, arguments.threads, arguments.isa)
            for contender in contenders
        }
        self._folder = open_folder(self.path(rows[0].contender))
        self._rates: dict[tuple[Measure, Contender], list[float]] = defaultdict(list)
        self._limits: list[dict[str, float]] = []

    def path(self, contender: Contender) -> Path:
        return Path(self._setups[contender].path)

    def run(self, turns: Mapping[Workload, int]) -> None:
        used = {row.measure.workload for row in self.rows}
        rounds = range(max(turns[workload] for workload in used))
        with contextlib.ExitStack() as processes:
            engines = {}
            for contender, setup in self._setups.items():
                engines[contender] = processes.enter_context(started(setup, self._arguments.work))
                self._warm_up(contender, engines[contender])
            for turn in track(rounds, f"Timing {model_name(self.model)}"):
                for workload, count in turns.items():
                    if workload in used and turn < count:
                        self._take_turn(workload, turn, engines)
                self._limits.append(measure_limits(self._arguments.threads, self._arguments.isa))

    def _warm_up(self, contender: Contender, engine: Answerer) -> None:
        engine(Job(random_prompt(128, self._folder.vocabulary), 4, []))
        if contender.guesses:
            engine(Job(self._tokenizer.encode(prompts.WARM_UP), _UNGUESSED_TOKENS, []))

    def _take_turn(self, workload: Workload, turn: int, engines: Mapping[Contender, Answerer]) -> None:
        contenders = self._still_racing(workload)
        for index, prompt in enumerate(self._prompts(workload, turn)):
            for contender in reversed(contenders) if (turn + index) % 2 else contenders:
                result = engines[contender](self._job(workload, prompt, contender))
                self._rates[Measure(workload, False), contender].append(len(prompt) / result.prefill_seconds)
                if len(result.tokens) > 1:
                    rate = (len(result.tokens) - 1) / result.decode_seconds
                    self._rates[Measure(workload, True), contender].append(rate)

    def _still_racing(self, workload: Workload) -> list[Contender]:
        racing = set()
        for row in self.rows:
            if row.measure.workload != workload:
                continue
            racing.add(row.contender)
            for peer in row.peers:
                rates = self.rates(row.measure, peer)
                if not rates or max(rates) >= _HOPELESS * self.rate(row.measure, self.fastest_peer(row)):
                    racing.add(peer)
        return [contender for contender in self._setups if contender in racing]

    def _prompts(self, workload: Workload, turn: int) -> list[list[int]]:
        if workload.prompt_tokens is None:
            return [self._tokenizer.encode(texts[turn]) for texts in prompts.KINDS.values()]
        # No two random prompts start alike, so that no prefix cache can help.
        seed = workload.prompt_tokens * 1000 + turn
        return [random_prompt(workload.prompt_tokens, self._folder.vocabulary, seed)]

    def _job(self, workload: Workload, prompt: list[int], contender: Contender) -> Job:
        if workload.prompt_tokens is not None:
            return Job(prompt, workload.new_tokens, [])
        count = workload.new_tokens if contender.guesses else _UNGUESSED_TOKENS
        return Job(prompt, count, sorted(self._folder.stop_ids | self._tokenizer.stop_ids))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder.path)

    def rates(self, measure: Measure, contender: Contender) -> list[float]:
        return self._rates[measure, contender]

    def rate(self, measure: Measure, contender: Contender) -> float:
        """Answers differ in their text, so their times are averaged. Other turns differ only by noise."""
        rates = self.rates(measure, contender)
        return statistics.harmonic_mean(rates) if measure == ANSWERING else statistics.median(rates)

    def fastest_peer(self, row: Row, runtime: str | None = None) -> Contender:
        peers = [peer for peer in row.peers if runtime in (None, peer.runtime)]
        return max(peers, key=lambda peer: self.rate(row.measure, peer))

    def ratio(self, row: Row) -> float:
        return self.rate(row.measure, row.contender) / self.rate(row.measure, self.fastest_peer(row))

    @property
    def int8_peak(self) -> float:
        return 1e9 * statistics.median(limits["int8_gop_per_s"] for limits in self._limits)

    @property
    def bandwidth(self) -> float:
        return 1e9 * statistics.median(limits["read_gb_per_s"] for limits in self._limits)

    def share(self, row: Row) -> float | None:
        """Of the int8 peak in prefill, and of the bandwidth in decode. Guessing has no such limit."""
        workload = row.measure.workload
        if workload.prompt_tokens is None:
            return None
        demands = Demands(self.path(row.contender))
        rate = self.rate(row.measure, row.contender)
        if row.measure.is_decode:
            return (
                rate * demands.decode_bytes(workload.prompt_tokens + workload.new_tokens / 2) / self.bandwidth
            )
        return rate * demands.prefill_operations / self.int8_peak
