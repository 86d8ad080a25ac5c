"""The candidates for one kind of node."""

from dataclasses import dataclass, field

from catlass_ep._base.errors import InputError
from catlass_ep._tools.tune.evidence import is_faster, speed_up

_LEAST_GAIN = 1.03
# Errors are relative to the output's largest element: fp32 sums, or one step of a 16-bit result.
_TOLERANCES = {"bfloat16": 2**-7, "float16": 2**-10}
_FP32_TOLERANCE = 1e-4
_WEIGHT_CODES = 2 / 127  # attention in 8 bits may round a weight or two the other way


@dataclass
class Contest:
    """For the nodes of one signature, in one phase."""

    signature: str
    phase: str
    rows: int
    nodes: int
    default: str
    times: dict[str, list[float]] = field(default_factory=dict)  # of all its nodes, in each round
    errors: dict[str, float] = field(default_factory=dict)
    ruled_out: set[str] = field(default_factory=set)  # kernels that may not win, however fast

    def is_right(self, kernel: str) -> bool:
        op_type, activations, *rest = self.signature.split()
        if "Attention" in op_type and 'compute="int8"' in rest:
            return self.errors[kernel] <= _WEIGHT_CODES
        return self.errors[kernel] <= _TOLERANCES.get(activations.partition("[")[0], _FP32_TOLERANCE)

    def winner(self) -> str:
        if not self.is_right(self.default):
            raise InputError(
                f"the default kernel is wrong for {self.signature}; the errors are {self.errors}"
            )
        usual = self.times[self.default]
        faster = [
            kernel
            for kernel, own in self.times.items()
            if self.is_right(kernel) and kernel not in self.ruled_out and is_faster(usual, own, _LEAST_GAIN)
        ]
        return max(faster, key=lambda kernel: speed_up(usual, self.times[kernel]), default=self.default)

    def keep_default(self) -> None:
        self.ruled_out = set(self.times)


def hold_weights_once(contests: list[Contest]) -> None:
    """A general product's gemv reads the weight unpacked, so it must win at every row count or at none."""
    packed = {contest.signature for contest in contests if contest.winner() != "gemv"}
    for contest in contests:
        # Only the general products have the kernel padding.
        if "padding" in contest.errors and contest.signature in packed:
            contest.ruled_out.add("gemv")
