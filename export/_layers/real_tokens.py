"""An encoder's graph takes padded texts, as BERT's graphs do, but computes only their real tokens."""

import numpy as np
import onnx_ir as ir

from catlass_ep.export._graph.builder import TOKEN_AXIS, GraphBuilder, dims_of

PADDED = ("batch_size", "sequence_length")
_INT64 = ir.DataType.INT64


class RealTokens:
    """Adds the graph's inputs, and lays the texts' tokens end to end."""

    def __init__(self, builder: GraphBuilder, only_token: str) -> None:
        """``only_token`` is ``cls`` or ``lasttoken`` if the pooling reads no other, and otherwise empty."""
        self._stock = stock = builder.stock
        padded_ids = builder.input("input_ids", _INT64, *PADDED)
        self.mask = builder.input("attention_mask", _INT64, *PADDED)
        self.lengths = stock("ReduceSum", "lengths", self.mask, [1], dims=PADDED[:1], keepdims=0)
        # For each place of the padded texts, the number of real tokens before it.
        self.positions = stock("CumSum", "before", self.mask, np.array(1), exclusive=1)
        self._starts = stock("CumSum", "starts", self.lengths, np.array(0), exclusive=1)
        places = stock("NonZero", "real.places", self.mask, dims=[2, TOKEN_AXIS])
        self._real = stock("Transpose", "real", places, dims=[TOKEN_AXIS, 2])
        self.ids = self.without_padding(padded_ids)
        self._wanted_rows = self._starts if only_token == "cls" else None
        if only_token == "lasttoken":
            self._wanted_rows = stock("Sub", "lasts", stock("Add", "ends", self._starts, self.lengths), [1])

    def without_padding(self, padded: ir.Value) -> ir.Value:
        return self._stock("GatherND", f"{padded.name}.real", padded, self._real, dims=[TOKEN_AXIS])

    def with_padding(self, x: ir.Value) -> ir.Value:
        """From [tokens, hidden] to [batch, sequence, hidden]. Padding repeats its text's first token."""
        within = self._stock("Mul", "pooling.within", self.positions, self.mask)
        starts = self._stock("Unsqueeze", "pooling.starts", self._starts, [1], dims=["batch_size", 1])
        rows = self._stock("Add", "pooling.rows", within, starts)
        return self._stock("Gather", "pooling.padded", x, rows, dims=[*PADDED, dims_of(x)[-1]])

    def wanted(self, name: str, x: ir.Value) -> ir.Value:
        """The rows of x that the pooling reads. After the last layer's attention, only these matter."""
        if self._wanted_rows is None:
            return x
        return self._stock("Gather", name, x, self._wanted_rows, dims=["batch_size", dims_of(x)[-1]])
