"""Runs one piece of a model on one side."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx
import onnxruntime as ort

from catlass_ep._base.arrays import run_session
from catlass_ep._base.errors import plain_ort_errors
from catlass_ep._provider.records import NodeRecord
from catlass_ep._provider.session import node_records
from catlass_ep._tools.compare.pieces import EmptySequence, Piece
from catlass_ep._tools.compare.sides import Side

Values = dict[str, Any]


class PieceRunner:
    """One piece on one side, opened when it is first needed."""

    def __init__(self, side: Side, piece: Piece, model: onnx.ModelProto) -> None:
        self.side = side
        self.piece = piece
        self.model = model

    @cached_property
    def session(self) -> ort.InferenceSession:
        return self.side.open(self.model)

    def __call__(self, values: Values) -> Values:
        with plain_ort_errors(self.side.title):
            results = run_session(self.session, {name: values[name] for name in self.piece.inputs})
        for output in self.session.get_outputs():
            if output.type.startswith("seq(tensor") and not results[output.name]:
                results[output.name] = EmptySequence(output.type)
        return results

    def on(self, side: Side) -> "PieceRunner":
        return PieceRunner(side, self.piece, self.model)

    @cached_property
    def referee(self) -> "PieceRunner":
        return self.on(self.side.referee())

    @cached_property
    def rounding_referee(self) -> "PieceRunner":
        """A referee that rounds its inputs and its weights as this side does."""
        return self.on(self.side.rounding_referee(fp16_attention="fp16" in self.computes))

    @cached_property
    def _records(self) -> list[NodeRecord]:
        return [] if self.side.options is None else node_records(self.session)

    @cached_property
    def _main_record(self) -> NodeRecord | None:
        """Among products that share an input, another may lead the group here than in the whole model."""
        assert self.piece.record is not None
        same = next((record for record in self._records if record.output == self.piece.record.output), None)
        return next((record for record in self._records if same and record.label == same.fused_into), same)

    @property
    def refusal(self) -> str:
        """Why the piece, alone, does not get the kernel that it has in the whole model. Empty if it does."""
        assert self.piece.record is not None
        kernel = self.piece.record.kernel
        alone = self._main_record
        if alone and alone.kernel == kernel:
            weights = self.piece.record.weights
            return "" if alone.weights == weights else f"alone, it does not get its precision, {weights}"
        why = alone and (alone.reason or alone.note)
        return f"alone, it does not get its kernel '{kernel}'" + (f": {why}" if why else "")

    @property
    def obeyed_rules(self) -> set[str]:
        """The keys of the rules whose kernel runs this piece."""
        main = self._main_record
        return {record.rule for record in self._records if main and record.asked == main.kernel}

    @property
    def precisions(self) -> set[str]:
        """Those to which the option `weights` has rounded the piece's nodes."""
        return {record.weights for record in self._records if record.is_rounded}

    @cached_property
    def computes(self) -> set[str]:
        """How the piece's nodes say that they round. A user's kernel may round as the built-in one does."""
        found = {part for record in self._records if record.kernel for part in record.compute.split("+")}
        return self.on(self.side.without_rules()).computes if "user" in found else found


@dataclass(frozen=True)
class Trial:
    """Both sides' results on the same inputs."""

    title: str
    inputs: Values
    found: Values
    expected: Values
