"""The layers of Gemma 4's tower clip their products, and have their own order within a head."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._base.arrays import Array
from catlass_ep.custom_ops import gated_activation
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._layers.parts import Parts, Projection

_Bounds = tuple[float, float]
_UNBOUNDED = (-np.inf, np.inf)


class Gemma4Parts(Parts):
    def projection(self, module: str, x: ir.Value, rows: int, has_bias: bool = False) -> Projection:
        stored = super().projection(f"{module}.linear", x, rows)
        order = self._paired(rows) if module.endswith(("q_proj", "k_proj")) else np.arange(rows)
        return stored.take(module, order)

    def gains(self, module: str, size: int) -> Array:
        gains = super().gains(module, size)
        return gains[self._paired(size)] if module.endswith(("q_norm", "k_norm")) else gains

    def multiply(
        self, name: str, x: ir.Value, projections: Sequence[Projection], **epilogue: Any
    ) -> ir.Value:
        modules = [projection.matrix.name for projection in projections]
        inputs = [self._bounds(module, "input") for module in modules]
        outputs = [self._bounds(module, "output") for module in modules]
        if {*inputs, *outputs} == {_UNBOUNDED}:
            return super().multiply(name, x, projections, **epilogue)
        distinct = enumerate(dict.fromkeys(inputs))
        clipped = {bounds: self._clipped(f"{name}.input_{index}", x, bounds) for index, bounds in distinct}
        results = []
        for module, projection, before, after in zip(modules, projections, inputs, outputs, strict=True):
            product = super().multiply(module, clipped[before], [projection])
            results.append(self._clipped(f"{module}.output", product, after))
        if epilogue.get("gated"):
            gate, up = results
            return self.builder.ours(
                gated_activation, name, gate=gate, up=up, activation=epilogue["activation"]
            )[0]
        if len(results) == 1:
            return results[0]
        width = sum(dims_of(result)[-1] for result in results)
        return self.builder.stock("Concat", name, *results, dims=[*dims_of(x)[:-1], width], axis=-1)

    def _paired(self, rows: int) -> Array:
        """Gemma pairs elements within each half of a head. Our ops pair one half with the other."""
        quarter = self.config.attentions[0].head_size // 4
        return np.arange(rows).reshape(-1, 2, 2, quarter).swapaxes(1, 2).ravel()

    def _bounds(self, module: str, side: str) -> _Bounds:
        if not self.tensors.has(module):
            return _UNBOUNDED
        lowest, highest = (float(self.tensors.floats(f"{module}.{side}_{end}")) for end in ("min", "max"))
        return lowest, highest

    def _clipped(self, name: str, x: ir.Value, bounds: _Bounds) -> ir.Value:
        return x if bounds == _UNBOUNDED else self.builder.stock("Clip", name, x, *bounds)
