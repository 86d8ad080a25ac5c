"""All that ``compare`` has found, and its two verdicts."""

from dataclasses import asdict, dataclass, field
from typing import Any

from catlass_ep._tools.compare.page import render
from catlass_ep._tools.compare.results import (
    UNBOUNDED,
    Divergence,
    Effect,
    NodeComparison,
    ShapeDifference,
    UnjudgedNode,
    spell_node,
)

# Words for the loss of a quantization, each up to a KL divergence.
_LOSSES = {"NEXT TO NOTHING": 0.01, "A LITTLE": 0.06, "A NOTICEABLE LOSS": 0.15, "A LARGE LOSS": UNBOUNDED}


@dataclass(frozen=True)
class Comparison:
    """Lists of effects start with the largest. Only a decoder has divergences and effects."""

    model: str
    against: str
    inputs: str
    node_count: int  # as `explain` counts them: in subgraphs too, and each node of a fused group
    nodes: list[NodeComparison]  # the kernels of ours that were judged, in the graph's order
    output_errors: dict[str, float]
    kernel_error: Divergence | None = None
    quantization_error: Divergence | None = None  # the other side against the source
    total_error: Divergence | None = None  # this provider against the source
    kernel_effects: list[Effect] = field(default_factory=list)
    quantization_effects: list[Effect] = field(default_factory=list)
    matrix_effects: list[Effect] = field(default_factory=list)
    problem: str = ""  # a fault of the whole model that no node's comparison shows
    unjudged: list[UnjudgedNode] = field(default_factory=list)
    shape_differences: list[ShapeDifference] = field(default_factory=list)

    @property
    def first_bad(self) -> NodeComparison | None:
        return next((node for node in self.nodes if not node.passed), None)

    @property
    def passed(self) -> bool:
        return bool(self.nodes) and self.first_bad is None and not self.problem

    @property
    def summary(self) -> str:
        """Are the kernels right?"""
        return ". ".join([self._verdict, *self._caveats])

    @property
    def _verdict(self) -> str:
        if not self.nodes:
            if self.unjudged:
                return "FAILED: no node on this provider could be judged"
            return "FAILED: no node ran on this provider; `catlass-ep explain` says why"
        if bad := self.first_bad:
            count = sum(not node.passed for node in self.nodes)
            return f"FAILED: the first bad node is {spell_node(bad)} ({count} in all): {bad.verdict}"
        if self.problem:
            return f"FAILED: {self.problem}"
        count = sum(node.node_count for node in self.nodes)
        fused = f", fused into {len(self.nodes)}" if count > len(self.nodes) else ""
        return f"PASSED: {count} of {self.node_count} nodes ran on this provider{fused}, and none is at fault"

    @property
    def _caveats(self) -> list[str]:
        caveats = []
        if self.unjudged:
            count = sum(node.node_count for node in self.unjudged)
            first = self.unjudged[0]
            caveats.append(
                f"NOT JUDGED: {count} node(s) on this provider, such as {spell_node(first)}: {first.reason}"
            )
        for difference in self.shape_differences[:1]:
            caveats.append(
                f"The shapes differ: the output '{difference.output}' is {difference.shape} on this "
                f"provider and {difference.expected_shape} on the other side. The first value with another "
                f"shape is '{difference.first_value}'"
            )
            if self.passed:
                caveats.append(
                    "That is no failure, since every node gave the right shape and values on equal inputs: "
                    "the model computes a size from values, so a rounding error can change it"
                )
        return caveats

    @property
    def quantization_summary(self) -> str | None:
        """What did quantization cost? It is known only with a source, and never fails the comparison."""
        if (cost := self.quantization_error) is None:
            return None
        if cost.kl >= UNBOUNDED:
            return "UNKNOWN: the predictions are not finite"
        word = next(word for word, limit in _LOSSES.items() if cost.kl < limit)
        return (
            f"{word}: the likeliest next token changes at {1 - cost.top1:.0%} of the positions, and "
            f"perplexity goes from {cost.expected_perplexity:.4g} to {cost.perplexity:.4g} (KL {cost.kl:.2g})"
        )

    def to_dict(self) -> dict[str, Any]:
        first_bad = self.first_bad.name if self.first_bad else None
        verdicts = {"summary": self.summary, "quantization_summary": self.quantization_summary}
        return {"passed": self.passed, "first_bad": first_bad} | verdicts | asdict(self)

    def to_html(self) -> str:
        return render(self, self.nodes, self.matrix_effects)

    def divergences(self) -> dict[str, Divergence]:
        """Those that were measured, by their titles in a report."""
        titled = {
            f"kernels: ours against {self.against}": self.kernel_error,
            f"quantization: {self.against} against the source": self.quantization_error,
            "both: ours against the source": self.total_error,
        }
        return {title: found for title, found in titled.items() if found}
