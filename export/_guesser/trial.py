"""Tells how good a guesser is, by replaying answers that it has not seen."""

from collections.abc import Sequence

from catlass_ep._engine.guess_tree import GuessTree
from catlass_ep._engine.guesser import Guesser, History
from catlass_ep._engine.step import ROOT
from catlass_ep.export._guesser.transcript import TEMPERATURE, Answer

TRIAL_ROWS = 8
_MIN_CHANCE = 0.02


def tokens_per_step(guesser: Guesser, answers: Sequence[Answer], can_branch: bool) -> float:
    """With at most TRIAL_ROWS rows in a step."""
    steps = sum(_steps(guesser, answer, can_branch) for answer in answers)
    return sum(len(answer.tokens) - 1 for answer in answers) / steps


def _steps(guesser: Guesser, answer: Answer, can_branch: bool) -> int:
    history = History()
    hidden_states = answer.hidden_rows()
    limits = TRIAL_ROWS - 1, _MIN_CHANCE, can_branch
    known = 1
    steps = 0
    while known < len(answer.tokens):
        tokens = answer.prompt + answer.tokens[:known]
        sampling = TEMPERATURE, answer.noise_key, known
        tree = GuessTree()
        for guess in guesser.guess(history, tokens, hidden_states[known - 1], [], b"", limits, sampling):
            tree.add(*guess)
        node: int | None = ROOT
        while node is not None and known < len(answer.tokens):
            node = tree.children.get((node, answer.tokens[known]))
            known += 1
        steps += 1
    return steps
