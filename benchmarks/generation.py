"""Times guessing against plain decoding of the same answers: what it gains, what it costs, and its steps.

Exits with 1 if a target is missed, and fails if guessing changes a token.
"""

import argparse
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import prepare
import prompts
from report import Targets, model_name, print_markdown, print_row, rate_text
from step_times import CONTEXT, step_seconds

from catlass_ep._engine.bindings import QUICK_TOKENS
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import SamplingParams
from catlass_ep._model.messages import Conversation
from catlass_ep._opening import open_engine
from catlass_ep._provider.machine import cpu_name
from catlass_ep._tools.timing import random_prompt

AVERAGE_TARGET = 1.4
KIND_TARGET = 1.2
SAMPLED_TARGET = 1.3
COST_TARGET = 0.97
BATCH_TARGET = 2.5
# The most that a step with this many rows may take, over one with a single row.
ROW_TARGETS = {1: None, 4: None, 8: 1.15, 16: 1.6}

TEMPERATURE = 0.7
CLIENTS = 16
# Of --seconds, the gains take the first share, and each of the three costs the second.
GAIN_SHARE = 0.62
COST_SHARE = 0.08
SHORTEST_ANSWER = 96
LONGEST_ANSWER = 192
COSTED_TOKENS = 48


class Decoding(NamedTuple):
    """A call, from the moment when each of its answers has begun."""

    tokens: int
    seconds: float
    steps: int


@dataclass(frozen=True)
class Pair:
    plain: Decoding
    guessing: Decoding

    @property
    def gain(self) -> float:
        return (self.guessing.tokens / self.guessing.seconds) / (self.plain.tokens / self.plain.seconds)


def total(pairs: Sequence[Pair]) -> Pair:
    def added(decodings: Sequence[Decoding]) -> Decoding:
        return Decoding(*map(sum, zip(*decodings, strict=True)))

    return Pair(added([pair.plain for pair in pairs]), added([pair.guessing for pair in pairs]))


class Bench:
    def __init__(self, engine: Engine, seconds: float) -> None:
        self._engine = engine
        self._seconds = seconds
        self._pairs = 0
        warm_up = self._pair([self._encode(prompts.WARM_UP)], SamplingParams(COSTED_TOKENS, ignore_eos=True))
        self._token_seconds = warm_up.plain.seconds / warm_up.plain.tokens

    def _encode(self, text: str) -> list[int]:
        # Reasoning would make all kinds of text alike.
        conversation = Conversation([{"role": "user", "content": text}], variables={"enable_thinking": False})
        return self._engine.tokenizer.encode_chat(conversation)

    def _steps(self) -> int:
        """So far, of those that are short enough for the step plan."""
        scheduler = self._engine.client.scheduler
        plan = scheduler and scheduler.caches.plan
        return plan.counts()["runs"] if plan else 0

    def _decode(self, batch: list[list[int]], params: SamplingParams) -> tuple[Decoding, list[list[int]]]:
        engine = self._engine
        # A crowd's prompts take long, so their caches are reused. Only decoding is timed.
        owner = "crowd" if len(batch) > 1 else None
        requests = [engine.request(ids, params.for_sample(i), owner=owner) for i, ids in enumerate(batch)]
        steps = self._steps()
        waiting = set(range(len(batch)))
        for index, _ in engine.follow(requests):
            if index in waiting:
                waiting.remove(index)
                start = time.perf_counter()
                early_tokens = sum(len(request.tokens) for request in requests)
        seconds = time.perf_counter() - start
        steps = self._steps() - steps
        if len(batch[0]) <= QUICK_TOKENS:
            steps -= 1
        answers = [request.tokens for request in requests]
        return Decoding(sum(map(len, answers)) - early_tokens, seconds, steps), answers

    def _pair(self, batch: list[list[int]], params: SamplingParams) -> Pair:
        """Answers both ways. The way that goes first changes, as does the seed."""
        self._pairs += 1
        params = replace(params, seed=self._pairs)
        order = (False, None) if self._pairs % 2 else (None, False)
        found = {speculate: self._decode(batch, replace(params, speculate=speculate)) for speculate in order}
        plain, plain_answers = found[False]
        guessing, answers = found[None]
        if answers != plain_answers:
            raise AssertionError(f"with {params}, guessing changed {plain_answers} to {answers}")
        return Pair(plain, guessing)

    def _turns(self, share: float, most: int) -> Iterator[int]:
        """Counts for as long as another turn fits in a share of the time, but at least once."""
        start = time.perf_counter()
        for turn in range(most):
            if turn and (time.perf_counter() - start) * (turn + 1) / turn > share * self._seconds:
                return
            yield turn

    def gains(self) -> dict[float, dict[str, list[Pair]]]:
        """By temperature and kind of text. A slow model gets shorter answers, and then fewer prompts."""
        found: dict[float, dict[str, list[Pair]]] = {
            temperature: {kind: [] for kind in prompts.KINDS} for temperature in (0, TEMPERATURE)
        }
        most = min(map(len, prompts.KINDS.values()))
        answers = 2 * len(found) * len(prompts.KINDS) * most
        affordable = int(GAIN_SHARE * self._seconds / (answers * self._token_seconds))
        length = min(max(affordable, SHORTEST_ANSWER), LONGEST_ANSWER)
        for turn in self._turns(GAIN_SHARE, most):
            for kind, texts in prompts.KINDS.items():
                for temperature, pairs in found.items():
                    params = SamplingParams(length, temperature=temperature)
                    pairs[kind].append(self._pair([self._encode(texts[turn])], params))
        print(f"\nPrompts of each kind: {turn + 1}. Answers have up to {length} tokens.")
        return found

    def costs(self) -> dict[str, list[Pair]]:
        """Many short turns, since a few percent are less than the machine's drift."""
        vocabulary = self._engine.folder.vocabulary
        sampled = SamplingParams(COSTED_TOKENS, ignore_eos=True, temperature=TEMPERATURE)
        # At any usual temperature, the answer to random tokens soon repeats itself, and is easy to guess.
        noise = replace(sampled, temperature=10)
        foreign = [self._encode(text) for text in prompts.OTHER_LANGUAGES]
        crowd = [self._encode(text) for texts in prompts.KINDS.values() for text in texts][:CLIENTS]
        return {
            "Random tokens": [
                self._pair([random_prompt(40, vocabulary, turn)], noise)
                for turn in self._turns(COST_SHARE, 24)
            ],
            "Other languages": [
                self._pair([foreign[turn % len(foreign)]], sampled) for turn in self._turns(COST_SHARE, 16)
            ],
            f"{CLIENTS} clients": self._crowd(crowd, replace(sampled, max_new_tokens=COSTED_TOKENS // 2)),
        }

    def _crowd(self, crowd: list[list[int]], params: SamplingParams) -> list[Pair]:
        # This fills the caches, so that all answers of the timed turns begin together.
        self._decode(crowd, replace(params, max_new_tokens=2))
        return [self._pair(crowd, params) for _ in self._turns(COST_SHARE, 16)]

    def quoting(self) -> Pair:
        return self._pair([self._encode(prompts.QUOTING)], SamplingParams(SHORTEST_ANSWER))


def print_case(name: str, pair: Pair, gain: float, clients: int = 1) -> None:
    rates = [rate_text(side.tokens / side.seconds) for side in (pair.plain, pair.guessing)]
    # Only the step plan counts steps, and a crowd's may be too long for it.
    is_counted = clients == 1 and pair.guessing.steps > 0
    per_step = f"{pair.guessing.tokens / pair.guessing.steps:.2f}" if is_counted else ""
    print_row([name, *rates, per_step, f"{gain:.2f}"])


def report_guessing(name: str, bench: Bench, targets: Targets) -> None:
    gains = bench.gains()
    print_markdown([name, "Plain", "Guessing", "Tokens a step", "Gain"])
    for temperature, kinds in gains.items():
        setting = f"temperature {temperature}" if temperature else "greedy"
        totals = {kind: total(pairs) for kind, pairs in kinds.items()}
        for kind, pair in totals.items():
            print_case(f"{kind.capitalize()}, {setting}", pair, pair.gain)
            if not temperature:
                targets.at_least(f"{name}: {kind}", pair.gain, KIND_TARGET)
        # Each kind counts as if it had the same number of tokens.
        average = statistics.harmonic_mean([pair.gain for pair in totals.values()])
        print_case(f"**Average, {setting}**", total(list(totals.values())), average)
        targets.at_least(
            f"{name}: average, {setting}", average, SAMPLED_TARGET if temperature else AVERAGE_TARGET
        )
    quoting = bench.quoting()
    print_case("Quoting the prompt", quoting, quoting.gain)
    costs = bench.costs()
    for case, pairs in costs.items():
        gain = statistics.median(pair.gain for pair in pairs)
        print_case(case, total(pairs), gain, CLIENTS if "clients" in case else 1)
        targets.at_least(f"{name}: {case.lower()}, over {len(pairs)} turns", gain, COST_TARGET)
    crowd = total(costs[f"{CLIENTS} clients"]).plain
    alone = total(costs["Other languages"]).plain
    ratio = (crowd.tokens / crowd.seconds) / (alone.tokens / alone.seconds)
    targets.at_least(f"{name}: {CLIENTS} clients over one, without guessing", ratio, BATCH_TARGET)


def report_steps(name: str, engine: Engine, targets: Targets) -> None:
    seconds = dict(zip(ROW_TARGETS, step_seconds(engine.runner, list(ROW_TARGETS)), strict=True))
    cells = [f"{1e3 * each:.2f} ms ({each / seconds[1]:.2f})" for each in seconds.values()]
    print_markdown([f"Rows in a step, after {CONTEXT} tokens", *map(str, seconds)], [[name, *cells]])
    for rows, target in ROW_TARGETS.items():
        if target:
            targets.at_most(f"{name}: {rows} rows over one", seconds[rows] / seconds[1], target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        action="append",
        help="an export's folder, or a hub id; may be repeated; default: SmolLM2-360M and 1.7B",
    )
    parser.add_argument("--draft", type=Path, help="the folder of a draft for the models")
    parser.add_argument("--only", choices=["guessing", "steps"])
    parser.add_argument("--seconds", type=float, default=160, help="about the most time for each model")
    parser.add_argument("--work", type=Path, default=prepare.WORK, help="where exports are kept")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    print(f"{cpu_name()}; {arguments.threads} threads")
    targets = Targets()
    for model in arguments.model or (prepare.SMOLLM, prepare.SMOLLM_LARGE):
        folder = Path(model) if Path(model).is_dir() else prepare.default_export(model, arguments.work)
        engine = open_engine(folder, threads=arguments.threads, draft=arguments.draft)
        if arguments.only != "steps":
            report_guessing(model_name(model), Bench(engine, arguments.seconds), targets)
        if arguments.only != "guessing":
            report_steps(model_name(model), engine, targets)
    targets.print_and_exit()


if __name__ == "__main__":
    main()
