"""Where each sequence's new tokens lie: in a padded batch, or end to end."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Port, Site

Mask = Annotated[
    Array | None,
    Port(
        ("int64",),
        "[B, S or more]",
        "In its last S columns, 0 marks padding, which gives zeros and leaves the state alone.",
    ),
]
Lengths = Annotated[
    Array | None,
    Port(
        ("int64",),
        "[B]",
        "With these numbers of tokens, the sequences lie end to end, and [B, S] becomes one axis.",
    ),
]


def rows_of_sequences(x: Array, attention_mask: Array | None, q_lens: Array | None) -> list[Array]:
    """Indices into x with its tokens on one axis."""
    if q_lens is not None:
        return np.split(np.arange(len(x)), q_lens.cumsum())[:-1]
    batch, tokens, _ = x.shape
    mask = np.ones((batch, tokens)) if attention_mask is None else attention_mask
    return [index * tokens + row[len(row) - tokens :].nonzero()[0] for index, row in enumerate(mask)]


class EmittedRows:
    """In a body, moves the tokens of x to [B, longest + 1, width], with zeros behind them, and back."""

    def __init__(self, g: Builder, site: Site, x: ir.Value) -> None:
        self._g, self._tokens = g, g("Shape", x, end=-1)
        if lengths := site.inputs.get("q_lens"):
            ends, numbers = g("CumSum", lengths, 0), g.range(self._tokens)
            passed = g.cast(g("GreaterOrEqual", g("Unsqueeze", numbers, [1]), ends), ir.DataType.INT64)
            owners = g("ReduceSum", passed, [1], keepdims=0)
            ranks = g("Sub", numbers, g("Gather", g("Sub", ends, lengths), owners))
            real = g("Expand", 1, self._tokens)
        else:
            mask = site.inputs.get("attention_mask")
            real = (
                g.slice(mask, 1, g("Sub", g.size(mask, 1), g.size(x, 1)))
                if mask
                else g("Expand", 1, self._tokens)
            )
            lengths = g("ReduceSum", real, [1], keepdims=0)
            owners = g("Expand", g("Unsqueeze", g.range(g.size(x, 0)), [1]), self._tokens)
            ranks = g("CumSum", real, 1, exclusive=1)
        self.lengths, longest = lengths, g("ReduceMax", g("Pad", lengths, [1, 0]))
        self._is_real = g("Unsqueeze", g.cast(real, ir.DataType.BOOL), [-1])
        # All padding goes to the last slot, as zeros.
        slots = g("Where", self._is_real, g("Unsqueeze", ranks, [-1]), longest)
        self._places = g("Concat", g("Unsqueeze", owners, [-1]), slots, axis=-1)
        self._grid = g("Concat", g("Shape", lengths), g("Add", longest, 1), axis=0)

    def by_sequence(self, x: ir.Value) -> ir.Value:
        g = self._g
        zeros = g("ConstantOfShape", g("Concat", self._grid, g.size(x, -1), axis=0))
        return g("ScatterND", zeros, self._places, g("Where", self._is_real, x, 0.0))

    def as_given(self, y: ir.Value) -> ir.Value:
        return self._g("Where", self._is_real, self._g("GatherND", y, self._places), 0.0)
