"""The single measurements of a comparison."""

from dataclasses import dataclass
from typing import Any

# Stands for an error that has no size: a NaN, an infinity or another shape on one side only.
UNBOUNDED = 1e30


def bounded(value: Any) -> float:
    """JSON has no NaN and no infinity."""
    return max(float(value), 0.0) if value < UNBOUNDED else UNBOUNDED


def spell_error(error: float | None) -> str:
    return "" if error is None else "unbounded" if error >= UNBOUNDED else f"{error:.1e}" if error else "0"


@dataclass(frozen=True)
class NodeComparison:
    """Errors are relative: the distance in the worst row of any output, over that row's length."""

    name: str
    op_type: str
    layer: str
    kernel: str
    compute: str
    own_error: float  # when it gets the other side's inputs
    tolerance: float
    accumulated_error: float  # when it gets what our own nodes before it computed
    exact_input_error: float | None  # for int8 compute: on inputs that int8 holds exactly
    passed: bool
    verdict: str  # what the float64 referee says, if the sides disagree


@dataclass(frozen=True)
class Divergence:
    """How far one side's predictions of the next token are from the expected ones."""

    tokens: int
    kl: float
    top1: float
    perplexity: float
    expected_perplexity: float


@dataclass(frozen=True)
class Effect:
    """The mean KL divergence of the logits that one layer, or one of its matrices, causes alone."""

    layer: str
    projection: str
    kl: float
