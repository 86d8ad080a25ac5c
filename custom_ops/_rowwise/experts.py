"""SwiGlu and FinalizeRouting, which follow the grouped products of a mixture of experts."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._activations import activate, emit_activation
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site, runs_in
from catlass_ep.custom_ops._operands.number_types import FLOATS, OUT_DTYPE_DOC
from catlass_ep.custom_ops._operands.operands import Variant
from catlass_ep.custom_ops._products.pairing import GroupListType, emit_group_ends, group_slices


@Op
def swi_glu(
    x: Annotated[Array, Port(FLOATS, "[..., 2 * H]", "The gates, and then what they multiply.")],
    *,
    out_dtype: Annotated[int, OUT_DTYPE_DOC.format("bf16")] = 0,
) -> Annotated[Array, Port(FLOATS, "[..., H]", "The result.", "y", default_type="bfloat16")]:
    """The gated activation on the halves of one tensor.

        y = silu(x[..., :H]) * x[..., H:]

    An odd width is an error.
    """
    gate, up = np.split(x.astype(np.float64), 2, axis=-1)
    return np.asarray(activate("silu", gate) * up)


@swi_glu.shape_rule
def _swi_glu_shapes(site: Site) -> list[Dims]:
    *rows, width = site.dims("x")
    return [[*rows, runs_in(width, 2)]]


@swi_glu.body
def _swi_glu_body(g: Builder, site: Site) -> list[ir.Value]:
    gate, up = g.several(2, "Split", g.cast(site.inputs["x"]), axis=-1, num_outputs=2)
    return [g.cast(g("Mul", emit_activation(g, "silu", gate), up), swi_glu.output_types(site)[0])]


@Op
def finalize_routing(
    x: Annotated[Array, Port(("float32",), "[M, N]", "The experts' outputs.")],
    logit: Annotated[Array, Port(("float32",), "[M]", "Each row's weight, taken as it is.")],
    row_index: Annotated[Array, Port(("int64",), "[M]", "Each row's token, in [0, batch).")],
    shared: Annotated[Array | None, Port(FLOATS, "[R, N]", "A shared expert's output.")] = None,
    group_list: Annotated[Array | None, Port(("int64",), "[G]", "Rows past its total are ignored.")] = None,
    *,
    batch: Annotated[int, "The number of tokens."],
    shared_weight: Annotated[float, "Multiplies `shared`."] = 1.0,
    shared_offset: Annotated[int, "The token that gets the first row of `shared`."] = 0,
    group_list_type: GroupListType = 0,
    variant: Variant = "auto",
) -> Annotated[Array, Port(("float32",), "[batch, N]", "Zeros for a token that gets nothing.", "y")]:
    """Merges the outputs of experts into the rows of their tokens.

        y[r] = sum of logit[p] * x[p] over the p with row_index[p] == r
               + shared_weight * shared[r - shared_offset]

    Indices may repeat. The rows of `shared` must fit in the batch.
    """
    groups = [slice(len(x))] if group_list is None else group_slices(group_list, group_list_type)
    used = max((group.stop for group in groups), default=0)
    y = np.zeros((batch, x.shape[1]))
    np.add.at(y, row_index[:used], x[:used].astype(np.float64) * logit[:used, None])
    if shared is not None:
        y[shared_offset : shared_offset + len(shared)] += shared_weight * shared.astype(np.float64)
    return y


@finalize_routing.shape_rule
def _routing_shapes(site: Site) -> list[Dims]:
    return [[site.attributes["batch"], site.dims("x")[1]]]


@finalize_routing.body
def _routing_body(g: Builder, site: Site) -> list[ir.Value]:
    x, logit, rows = (site.inputs[name] for name in ("x", "logit", "row_index"))
    if "group_list" in site.inputs:
        used = g("ReduceMax", g("Pad", emit_group_ends(g, site), [1, 0]))
        x, logit, rows = (g.slice(value, 0, [0], used) for value in (x, logit, rows))
    y = g("ConstantOfShape", g("Concat", [site.attributes["batch"]], g.size(x, 1), axis=0))

    def added(y: ir.Value, rows: ir.Value, values: ir.Value) -> ir.Value:
        places = g("Add", g("Unsqueeze", rows, [1]), g("Mul", g.range(g.size(x, 1)), 0))
        return g("ScatterElements", y, places, values, reduction="add")

    y = added(y, rows, g("Mul", x, g("Unsqueeze", logit, [1])))
    if shared := site.inputs.get("shared"):
        rows = g("Add", g.range(g.size(shared, 0)), site.attributes["shared_offset"])
        y = added(y, rows, g("Mul", g.cast(shared), site.attributes["shared_weight"]))
    return [y]
