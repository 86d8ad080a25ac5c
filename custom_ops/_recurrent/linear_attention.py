"""LinearAttention."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._activations import activate, emit_activation
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Op, Port, Site, derive
from catlass_ep.custom_ops._token_rows import EmittedRows, Lengths, Mask, rows_of_sequences

NORM_EPSILON = 1e-6
_FLOAT = ("float32",)


@Op
def linear_attention(
    qkv: Annotated[
        Array, Port(_FLOAT, "[B, S, 2 * Hk * Dk + H * Dv]", "The new tokens' queries, keys and values.")
    ],
    gates: Annotated[Array, Port(_FLOAT, "[B, S, 2 * H], or [B, S, H] for `mamba2`", "a, and then b.")],
    past: Annotated[Array, Port(_FLOAT, "[B, H, Dk, Dv]", "Each head's state; zeros at first.")],
    decay_factors: Annotated[
        Array, Port(_FLOAT, "[H]", "Negative; a checkpoint's `-exp(A_log)`.", sizes_body=True)
    ],
    step_bias: Annotated[Array, Port(_FLOAT, "[H]", "A checkpoint's `dt_bias`.")],
    skip: Annotated[
        Array | None, Port(_FLOAT, "[H]", "So much of v is added to y; a checkpoint's `D`.")
    ] = None,
    attention_mask: Mask = None,
    q_lens: Lengths = None,
    *,
    key_heads: Annotated[int, "Hk, which divides H. Head h uses the query and key `h // (H / Hk)`."],
    rule: Annotated[str, "`gated_delta` or `mamba2`."] = "gated_delta",
) -> Annotated[
    tuple[Array, Array],
    Port(_FLOAT, "[B, S, H * Dv]", "The result.", "y"),
    Port(_FLOAT, "that of `past`", "The next run's past.", "present"),
]:
    """Attention whose whole past is one matrix for each head, the state. For each token in turn:

        step = softplus(a + step_bias);  state *= exp(decay_factors * step)
        state += outer(k, sigmoid(b) * (v - k @ state))    # gated_delta
        state += outer(k, step * v)                        # mamba2
        y = q @ state + skip * v

    Under `gated_delta`, q and k are first divided by `sqrt(sum of their squares + 1e-6)`, and q also by
    `sqrt(Dk)`. Mamba-2 calls q, k and v by the names C, B and x. `past` and `present` may be one buffer.
    """
    _, heads, key_size, value_size = past.shape
    tokens, flat_gates = (x.reshape(-1, x.shape[-1]).astype(np.float64) for x in (qkv, gates))
    q, k, v = np.split(tokens, [key_heads * key_size, 2 * key_heads * key_size], axis=1)
    q, k = (x.reshape(-1, key_heads, 1, key_size).repeat(heads // key_heads, axis=1) for x in (q, k))
    v, steps = v.reshape(-1, heads, 1, value_size), np.logaddexp(0, flat_gates[:, :heads] + step_bias)
    if is_delta := rule == "gated_delta":
        q, k = (x / np.sqrt(np.vecdot(x, x)[..., None] + NORM_EPSILON) for x in (q, k))
        q = q / np.sqrt(key_size)
    rates = activate("sigmoid", flat_gates[:, heads:]) if is_delta else steps
    y, present = np.zeros(v.shape), past.astype(np.float64)
    for state, rows in zip(present, rows_of_sequences(qkv, attention_mask, q_lens), strict=True):
        for t in rows:
            state *= np.exp(decay_factors * steps[t])[:, None, None]
            state += k[t].mT * (rates[t, :, None, None] * (v[t] - k[t] @ state if is_delta else v[t]))
            y[t] = q[t] @ state + (0 if skip is None else skip[:, None, None] * v[t])
    return y.reshape(*qkv.shape[:-1], heads * value_size), present


@linear_attention.shape_rule
def _linear_attention_shapes(site: Site) -> list[Dims]:
    past = site.dims("past")
    return [[*site.dims("qkv")[:-1], derive(lambda heads, size: heads * size, past[1], past[3])], past]


@linear_attention.body
def _linear_attention_body(g: Builder, site: Site) -> list[ir.Value]:
    """onnxruntime's op of this name does the recurrence. Zeros in all its inputs leave the state alone."""
    qkv, gates, past = (site.inputs[name] for name in ("qkv", "gates", "past"))
    key_heads, is_delta = site.attributes["key_heads"], site.attributes["rule"] == "gated_delta"
    heads, rows = site.dims("decay_factors")[0], EmittedRows(g, site, qkv)
    own, keys = rows.by_sequence(qkv), g("Mul", g.size(past, 2), key_heads)

    def by_head(x: ir.Value, count: int) -> ir.Value:
        return g("Reshape", x, [0, 0, count, -1])

    def flat(x: ir.Value) -> ir.Value:
        return g("Reshape", x, [0, 0, -1])

    def for_each_head(x: ir.Value) -> ir.Value:
        if is_delta:
            x = g("Div", x, g("Sqrt", g("Add", g("ReduceSumSquare", x, [-1]), NORM_EPSILON)))
        return flat(g("Gather", x, np.arange(heads) // (heads // key_heads), axis=2))

    first_value = g("Add", keys, keys)
    q = for_each_head(by_head(g.slice(own, 2, [0], keys), key_heads))
    k = for_each_head(by_head(g.slice(own, 2, keys, first_value), key_heads))
    v = by_head(g.slice(own, 2, first_value), heads)
    steps = g("Softplus", g("Add", g.slice(gates, -1, [0], [heads]), site.inputs["step_bias"]))
    decays = rows.by_sequence(g("Mul", steps, site.inputs["decay_factors"]))
    if is_delta:
        rest = [
            flat(v),
            past,
            decays,
            rows.by_sequence(emit_activation(g, "sigmoid", g.slice(gates, -1, [heads]))),
        ]
    else:
        rest = [flat(g("Mul", v, g("Unsqueeze", rows.by_sequence(steps), [-1]))), past, decays]
    settings = {"update_rule": "gated_delta"} if is_delta else {"update_rule": "gated", "scale": 1.0}
    y, present = g.several(
        2, "com.microsoft.LinearAttention", q, k, *rest, q_num_heads=heads, kv_num_heads=heads, **settings
    )
    if skip := site.inputs.get("skip"):
        y = g("Add", y, flat(g("Mul", v, g("Unsqueeze", skip, [1]))))
    return [rows.as_given(y), present]
