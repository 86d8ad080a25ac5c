"""All that ``compare`` has found, and its two verdicts."""

from dataclasses import asdict, dataclass, field
from typing import Any

from catlass_ep._tools.compare.page import render
from catlass_ep._tools.compare.results import UNBOUNDED, Divergence, Effect, NodeComparison

# Words for the loss of a quantization, each up to a KL divergence.
_LOSSES = {"NEXT TO NOTHING": 0.01, "A LITTLE": 0.06, "A NOTICEABLE LOSS": 0.15, "A LARGE LOSS": UNBOUNDED}


@dataclass(frozen=True)
class Comparison:
    """Lists of effects start with the largest. Only a decoder has divergences and effects."""

    model: str
    against: str
    inputs: str
    node_count: int
    nodes: list[NodeComparison]  # those on this provider, in the graph's order
    output_errors: dict[str, float]
    kernel_error: Divergence | None = None
    quantization_error: Divergence | None = None  # the other side against the source
    total_error: Divergence | None = None  # this provider against the source
    kernel_effects: list[Effect] = field(default_factory=list)
    quantization_effects: list[Effect] = field(default_factory=list)
    matrix_effects: list[Effect] = field(default_factory=list)
    problem: str = ""  # a fault of the whole model that no node's comparison shows

    @property
    def first_bad(self) -> NodeComparison | None:
        return next((node for node in self.nodes if not node.passed), None)

    @property
    def passed(self) -> bool:
        return bool(self.nodes) and self.first_bad is None and not self.problem

    @property
    def summary(self) -> str:
        """Are the kernels right?"""
        if not self.nodes:
            return "FAILED: no node ran on this provider; `catlass-ep explain` says why"
        if bad := self.first_bad:
            count = sum(not node.passed for node in self.nodes)
            return f"FAILED: the first bad node is {bad.op_type} '{bad.name}' ({count} in all): {bad.verdict}"
        if self.problem:
            return f"FAILED: {self.problem}"
        return (
            f"PASSED: {len(self.nodes)} of {self.node_count} nodes ran on this provider, and none is at fault"
        )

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
