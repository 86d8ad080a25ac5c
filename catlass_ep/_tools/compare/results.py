"""The single measurements of a comparison."""

from dataclasses import dataclass, replace
from typing import Any

# Stands for an error that has no size: a NaN, an infinity or another shape on one side only.
UNBOUNDED = 1e30


def bounded(value: Any) -> float:
    """JSON has no NaN and no infinity."""
    return max(float(value), 0.0) if value < UNBOUNDED else UNBOUNDED


def spell_error(error: float | None) -> str:
    return "" if error is None else "unbounded" if error >= UNBOUNDED else f"{error:.1e}" if error else "0"


def _worst(*errors: float | None) -> float | None:
    return max((error for error in errors if error is not None), default=None)


@dataclass(frozen=True)
class NodeComparison:
    """Errors are relative: the distance in the worst row of any output, over that row's length."""

    name: str
    op_type: str
    layer: str
    kernel: str
    compute: str
    own_error: float  # when it gets the other side's inputs; with rounded weights, against a referee's result
    tolerance: float
    accumulated_error: float  # when it gets what our own nodes before it computed
    exact_input_error: float | None  # for int8 compute: on inputs that int8 holds exactly
    passed: bool
    verdict: str  # what the float64 referee says, if the sides disagree
    place: str  # the branch or the loop that it is in; empty in the main graph
    node_count: int  # more than 1 if its kernel also does the work of other nodes
    weights: str  # its precision; empty if the option `weights` cannot change that
    rounding_error: float | None  # with rounded weights: how far it is from the other side, on equal inputs

    def joined(self, later: "NodeComparison") -> "NodeComparison":
        """The worst of two trials of one node. The first fault keeps its verdict."""
        return replace(
            self,
            own_error=max(self.own_error, later.own_error),
            tolerance=max(self.tolerance, later.tolerance),
            accumulated_error=max(self.accumulated_error, later.accumulated_error),
            exact_input_error=_worst(self.exact_input_error, later.exact_input_error),
            rounding_error=_worst(self.rounding_error, later.rounding_error),
            passed=self.passed and later.passed,
            verdict=later.verdict if self.passed and later.verdict else self.verdict,
        )


@dataclass(frozen=True)
class UnjudgedNode:
    """A node on this provider that has neither passed nor failed."""

    name: str
    op_type: str
    kernel: str
    place: str
    node_count: int
    reason: str


def spell_node(node: NodeComparison | UnjudgedNode) -> str:
    return f"{node.op_type} '{node.name}'" + (f" in {node.place}" if node.place else "")


@dataclass(frozen=True)
class ShapeDifference:
    """An output whose shape differs between the sides, when each runs on its own earlier results."""

    output: str
    shape: list[int]
    expected_shape: list[int]
    first_value: str  # the first value of the graph whose shape differs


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
