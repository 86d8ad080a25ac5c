"""What the provider tells of a session's nodes."""

from dataclasses import dataclass

# The reason of a node that we claimed and never got.
TAKEN_AWAY = "onnxruntime fused it with its neighbours"


@dataclass(frozen=True)
class NodeRecord:
    """What the provider decided for a node, and how often it has run it."""

    name: str
    op_type: str
    output: str
    kernel: str  # empty if the node was left to another provider
    reason: str
    rule: str  # the key of the rule that counts for it, if any
    asked: str  # that rule's kernel
    note: str  # why a kernel that a rule asks for does not run it
    fused_into: str
    signature: str
    isa: str
    compute: str
    weights_rule: str  # the key of the option that sets its precision, if any
    weights_asked: str  # by that option
    weights_note: str  # why it keeps its stored precision all the same
    weights: str  # the precision that it runs in; empty if no option could change that
    packed_bytes: int
    runs: int
    nanoseconds: int
    operations: int
    bytes_read: int
    lanes: int
    evenness: float
    rows: int
    error: float | None

    @property
    def label(self) -> str:
        """What rules, tuning files and reports call the node."""
        return self.name or self.output

    @property
    def is_rounded(self) -> bool:
        """By the option `weights`, its rules or a tuning file."""
        return self.weights not in ("", "stored")
