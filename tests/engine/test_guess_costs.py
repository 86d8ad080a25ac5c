"""How many guesses a step checks, on simulated machines."""

from types import SimpleNamespace

import numpy as np
import pytest

from catlass_ep._engine.proposers import speculator
from catlass_ep._engine.proposers.proposer import Proposer
from catlass_ep._engine.proposers.speculator import Speculator
from catlass_ep._engine.step import ROOT


class Sequence:
    request = SimpleNamespace(max_guesses=99, params=SimpleNamespace(speculate=None))


class Simulation(Proposer):
    """A clock, a model whose step takes `step_seconds(rows)`, and a proposer of chains."""

    max_batch = 8

    def __init__(self, monkeypatch, step_seconds, guessing_seconds=0.0):
        self.step_seconds, self.guessing_seconds = step_seconds, guessing_seconds
        self.now, self.random = 0.0, np.random.default_rng(0)
        self.speculator = Speculator([self], True)
        monkeypatch.setattr(speculator, "time", SimpleNamespace(perf_counter=lambda: self.now))

    def propose(self, sequence, tree, budget):
        self.now += self.guessing_seconds
        self.confidence = self.random.uniform(0.6, 0.95)
        node = ROOT
        for _ in range(budget.max_guesses):
            node = tree.add(1, node, self.confidence)

    def run(self, steps, honesty=1.0, batch=1):
        """Returns the speed over plain decoding, and each step's rows."""
        sequences, start, tokens, rows = [Sequence() for _ in range(batch)], self.now, 0, []
        for _ in range(steps):
            gained, counts = {}, []
            for sequence in sequences:
                counts.append(len(self.speculator.guess(sequence, batch)))
                right = self.random.geometric(1 - honesty * self.confidence) - 1
                gained[sequence] = 1 + min(right, counts[-1])
            rows.append(batch + sum(counts))
            seconds = self.step_seconds(rows[-1])
            self.now += seconds
            tokens += sum(gained.values())
            noise = np.exp(self.random.normal(0, 0.04)) * (5 if self.random.random() < 0.02 else 1)
            self.speculator.learn(gained, rows[-1], seconds * noise)
        return tokens / batch * self.step_seconds(batch) / (self.now - start), np.array(rows)


def test_the_dearer_a_row_is_the_fewer_are_checked(monkeypatch):
    means = [
        Simulation(monkeypatch, lambda rows, cost=cost: 1 + cost * (rows - 1)).run(600)[1][300:].mean()
        for cost in (0.005, 0.05, 0.3)
    ]
    assert means[0] > means[1] + 3 and means[1] > means[2] + 2


def test_a_tiles_edge_is_found(monkeypatch):
    _, rows = Simulation(monkeypatch, lambda rows: 1 + 0.005 * rows + 0.4 * ((rows - 1) // 8)).run(1200)
    assert np.isin(rows[600:], [9, 10]).mean() < 0.1 < 0.4 < (rows[600:] == 8).mean()


@pytest.mark.parametrize("batch", [1, 4])
def test_guesses_that_are_always_wrong_cost_under_three_percent(monkeypatch, batch):
    simulation = Simulation(monkeypatch, lambda rows: 1 + 0.03 * (rows - 1), 0.05)
    assert simulation.run(256, honesty=0, batch=batch)[0] > 0.97


def test_one_sequences_bad_luck_is_not_held_against_the_next(monkeypatch):
    simulation = Simulation(monkeypatch, lambda rows: 1 + 0.03 * (rows - 1), 0.05)
    simulation.run(200, honesty=0)
    speed, rows = simulation.run(20)
    assert speed > 2 and rows.min() > 3


def test_a_crowd_gets_fewer_guesses_and_a_large_one_none(monkeypatch):
    simulation = Simulation(monkeypatch, lambda rows: max(1, rows / 8))
    alone, few, many = (simulation.run(300, batch=batch)[1][150:].mean() / batch for batch in (1, 6, 16))
    assert alone > 6 and few < 3 and many == 1
