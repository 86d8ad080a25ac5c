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

# Words for the loss of a quantization, each up to a KL divergence or to an output's relative error.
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
    # How many nodes the option `weights` has rounded to each precision, and what that costs each output.
    rounded_nodes: dict[str, int] = field(default_factory=dict)
    weights_errors: dict[str, float] = field(default_factory=dict)
    vision: "Comparison | None" = None  # that of a decoder's vision graph, which must pass too

    @property
    def first_bad(self) -> NodeComparison | None:
        return next((node for node in self.nodes if not node.passed), None)

    @property
    def passed(self) -> bool:
        is_right = bool(self.nodes) and self.first_bad is None and not self.problem
        return is_right and (self.vision is None or self.vision.passed)

    @property
    def summary(self) -> str:
        """Are the kernels right?"""
        verdicts = [self._verdict, *self._caveats]
        if self.vision:
            # A failure comes first.
            verdicts.insert(
                len(verdicts) if self.vision.passed else 0, f"{self.vision.summary} (the vision graph)"
            )
        return ". ".join(verdicts)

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
        """What did quantization cost? Known with a source or rounded weights, and never a failure."""
        if not self.rounded_nodes:
            return _cost_of_predictions(self.quantization_error) if self.quantization_error else None
        counts = " and ".join(f"{count} to {precision}" for precision, count in self.rounded_nodes.items())
        divergence = self.total_error or self.kernel_error
        cost = _cost_of_predictions(divergence) if divergence else _cost_of_outputs(self.weights_errors)
        return f"{cost}. Nodes that were rounded: {counts}"

    @property
    def costliest_nodes(self) -> list[NodeComparison]:
        """Those with rounded weights, from the one whose own result moves most."""
        rounded = [node for node in self.nodes if node.rounding_error is not None]
        return sorted(rounded, key=lambda node: node.rounding_error or 0, reverse=True)

    def to_dict(self) -> dict[str, Any]:
        first_bad = self.first_bad.name if self.first_bad else None
        verdicts = {"summary": self.summary, "quantization_summary": self.quantization_summary}
        return {"passed": self.passed, "first_bad": first_bad} | verdicts | asdict(self)

    def to_html(self) -> str:
        return render(self, self.nodes, self.matrix_effects)

    def divergences(self) -> dict[str, Divergence]:
        """Those that were measured, by their titles in a report."""
        cause = "kernels and rounded weights" if self.rounded_nodes else "kernels"
        titled = {
            f"{cause}: ours against {self.against}": self.kernel_error,
            f"quantization: {self.against} against the source": self.quantization_error,
            "both: ours against the source": self.total_error,
        }
        return {title: found for title, found in titled.items() if found}


def _loss_in_words(loss: float) -> str:
    return next(word for word, limit in _LOSSES.items() if loss < limit)


def _cost_of_predictions(cost: Divergence) -> str:
    if cost.kl >= UNBOUNDED:
        return "UNKNOWN: the predictions are not finite"
    return (
        f"{_loss_in_words(cost.kl)}: the likeliest next token changes at {1 - cost.top1:.0%} of the "
        f"positions, and perplexity goes from {cost.expected_perplexity:.4g} to {cost.perplexity:.4g} "
        f"(KL {cost.kl:.2g})"
    )


def _cost_of_outputs(errors: dict[str, float]) -> str:
    if not errors:
        return "UNKNOWN: no output was compared"
    name = max(errors, key=errors.__getitem__)
    if errors[name] >= UNBOUNDED:
        return f"A CHANGE: the output '{name}' has another shape, other integers or other infinities"
    loss = _loss_in_words(errors[name])
    which = "the output" if len(errors) == 1 else "the worst output"
    return f"{loss}: {which}, '{name}', is {errors[name]:.2%} away from the float model's"
