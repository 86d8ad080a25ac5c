"""LinearAttention."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._activations import activate, emit_activation, fast_sigmoid
from catlass_ep.custom_ops._attention.paged_tokens import Parents
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Arguments, Array, Differentiated, Dims, Op, Port, Site, derive
from catlass_ep.custom_ops._recurrent.guesses import (
    PRESENT_GUESSES,
    Accepted,
    GuessCounts,
    Guesses,
    PastGuesses,
    emit_with_guesses,
    guess_dims,
    run_sequences,
)
from catlass_ep.custom_ops._token_rows import EmittedRows, Lengths, Mask

_NORM_EPSILON = 1e-6
_FLOAT = ("float32",)
_SOLVED_AT_ONCE = 32
# The derivative takes smaller decays as zero, because subnormal numbers would slow its products down.
_LOWEST_LOG_DECAY = -20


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
    parents: Parents = None,
    guess_counts: GuessCounts = None,
    accepted: Accepted = None,
    past_guesses: PastGuesses = None,
    *,
    key_heads: Annotated[int, "Hk, which divides H. Head h uses the query and key `h // (H / Hk)`."],
    rule: Annotated[str, "`gated_delta` or `mamba2`."] = "gated_delta",
) -> Annotated[
    tuple[Array, ...],
    Port(_FLOAT, "[B, S, H * Dv]", "The result.", "y"),
    Port(_FLOAT, "that of `past`", "The next run's past.", "present"),
    PRESENT_GUESSES,
]:
    """Attention whose whole past is one matrix for each head, the state. For each token in turn:

        step = softplus(a + step_bias);  state *= exp(decay_factors * step)
        state += outer(k, sigmoid(b) * (v - k @ state))    # gated_delta
        state += outer(k, step * v)                        # mamba2
        y = q @ state + skip * v

    Under `gated_delta`, q and k are first divided by `sqrt(sum of their squares + 1e-6)`, and q also by
    `sqrt(Dk)`. Mamba-2 calls q, k and v by the names C, B and x. `past` and `present` may be one buffer.
    A guess saves its row of `qkv`, and then that of `gates`.
    """
    _, heads, key_size, value_size = past.shape
    is_delta = rule == "gated_delta"

    def run(rows: Array, start: Array) -> tuple[Array, Array]:
        ends = [key_heads * key_size, 2 * key_heads * key_size, qkv.shape[-1]]
        q, k, v, flat_gates = np.split(rows, ends, axis=1)
        q, k = (x.reshape(-1, key_heads, 1, key_size).repeat(heads // key_heads, axis=1) for x in (q, k))
        v = v.reshape(-1, heads, 1, value_size)
        steps = np.logaddexp(0, flat_gates[:, :heads] + step_bias)
        if is_delta:
            q, k = (x / np.sqrt(np.vecdot(x, x)[..., None] + _NORM_EPSILON) for x in (q, k))
            q = q / np.sqrt(key_size)
        rates = activate("sigmoid", flat_gates[:, heads:]) if is_delta else steps
        y = np.zeros(v.shape)
        state = start.astype(np.float64)
        for t in range(len(rows)):
            state *= np.exp(decay_factors * steps[t])[:, None, None]
            state += k[t].mT * (rates[t, :, None, None] * (v[t] - k[t] @ state if is_delta else v[t]))
            y[t] = q[t] @ state + (0 if skip is None else skip[:, None, None] * v[t])
        return y.reshape(len(rows), heads * value_size), state

    guesses = Guesses(parents, guess_counts, accepted, past_guesses)
    return run_sequences(run, np.concatenate([qkv, gates], axis=-1), past, attention_mask, q_lens, guesses)


@linear_attention.shape_rule
def _linear_attention_shapes(site: Site) -> list[Dims]:
    past = site.dims("past")
    width = derive(lambda heads, size: heads * size, past[1], past[3])
    return [[*site.dims("qkv")[:-1], width], past, *guess_dims(site)]


@linear_attention.body
def _linear_attention_body(g: Builder, site: Site) -> list[ir.Value]:
    if "past_guesses" not in site.inputs:
        return _emit_plain(g, site)
    width = g.size(site.inputs["qkv"], -1)

    def plain(both: ir.Value, inputs: dict[str, ir.Value]) -> list[ir.Value]:
        halves = {"qkv": g.slice(both, -1, [0], width), "gates": g.slice(both, -1, width)}
        return _emit_plain(g, Site(inputs | halves, site.attributes))

    return emit_with_guesses(g, site, g("Concat", site.inputs["qkv"], site.inputs["gates"], axis=-1), plain)


def _emit_plain(g: Builder, site: Site) -> list[ir.Value]:
    """onnxruntime's op of this name does the recurrence. Zeros in all its inputs leave the state alone."""
    qkv, gates, past = (site.inputs[name] for name in ("qkv", "gates", "past"))
    key_heads = site.attributes["key_heads"]
    is_delta = site.attributes["rule"] == "gated_delta"
    heads = site.dims("decay_factors")[0]
    rows = EmittedRows(g, site, qkv)
    padded = rows.by_sequence(qkv)
    keys = g("Mul", g.size(past, 2), key_heads)

    def by_head(x: ir.Value, count: int) -> ir.Value:
        return g("Reshape", x, [0, 0, count, -1])

    def flat(x: ir.Value) -> ir.Value:
        return g("Reshape", x, [0, 0, -1])

    def for_each_head(x: ir.Value) -> ir.Value:
        if is_delta:
            x = g("Div", x, g("Sqrt", g("Add", g("ReduceSumSquare", x, [-1]), _NORM_EPSILON)))
        return flat(g("Gather", x, np.arange(heads) // (heads // key_heads), axis=2))

    first_value = g("Add", keys, keys)
    q = for_each_head(by_head(g.slice(padded, 2, [0], keys), key_heads))
    k = for_each_head(by_head(g.slice(padded, 2, keys, first_value), key_heads))
    v = by_head(g.slice(padded, 2, first_value), heads)
    steps = g("Softplus", g("Add", g.slice(gates, -1, [0], [heads]), site.inputs["step_bias"]))
    decays = rows.by_sequence(g("Mul", steps, site.inputs["decay_factors"]))
    if is_delta:
        rates = emit_activation(g, "sigmoid", g.slice(gates, -1, [heads]))
        rest = [flat(v), past, decays, rows.by_sequence(rates)]
    else:
        rest = [flat(g("Mul", v, g("Unsqueeze", rows.by_sequence(steps), [-1]))), past, decays]
    settings = {"update_rule": "gated_delta"} if is_delta else {"update_rule": "gated", "scale": 1.0}
    y, present = g.several(
        2, "com.microsoft.LinearAttention", q, k, *rest, q_num_heads=heads, kv_num_heads=heads, **settings
    )
    if skip := site.inputs.get("skip"):
        y = g("Add", y, flat(g("Mul", v, g("Unsqueeze", skip, [1]))))
    return [rows.as_given(y), present]


def _solve(lower: Array, right: Array) -> Array:
    """The u with u + lower @ u = right, by forward substitution. ``lower`` is strictly lower triangular."""
    u = np.empty_like(right)
    for first in range(0, right.shape[-2], _SOLVED_AT_ONCE):
        rows = slice(first, first + _SOLVED_AT_ONCE)
        block = lower[..., rows, rows]
        inverse = np.linalg.inv(block + np.eye(block.shape[-1], dtype=np.float32))
        u[..., rows, :] = inverse @ (right[..., rows, :] - lower[..., rows, :first] @ u[..., :first, :])
    return u


@linear_attention.derivative
def _linear_attention_derivative(args: Arguments) -> Differentiated:
    """Uses the parallel form of the recurrence, which is far faster in NumPy than a loop over tokens.

    If each token adds outer(k, u) to the state, then y = (decays * (q @ k.T)) @ u, where decays[t, s] is what
    is left at token t of what token s added. Under the delta rule, u solves a triangular system.
    """
    sequences, tokens, _ = args.qkv.shape
    _, heads, key_size, _ = args.past.shape
    is_delta = args.rule == "gated_delta"

    def by_head(x: Array, count: int = heads) -> Array:
        """Rearranges x to [sequences, key heads, heads of each or 1, tokens, size]."""
        return np.moveaxis(x.reshape(sequences, tokens, args.key_heads, count // args.key_heads, -1), 1, 3)

    def by_token(*parts: Array) -> Array:
        return np.concatenate([np.moveaxis(x, 3, 1).reshape(sequences, tokens, -1) for x in parts], axis=-1)

    parts = np.split(args.qkv, [args.key_heads * key_size, 2 * args.key_heads * key_size], axis=-1)
    q, k, v = map(by_head, parts, (args.key_heads, args.key_heads, heads))
    if is_delta:
        q_norm, k_norm = (np.sqrt(np.vecdot(x, x)[..., None] + _NORM_EPSILON) for x in (q, k))
        q = q / q_norm
        k = k / k_norm
    scale = key_size**-0.5 if is_delta else 1.0
    raw_steps = by_head(args.gates[..., :heads] + args.step_bias)
    steps = np.logaddexp(0, raw_steps)
    rates = fast_sigmoid(by_head(args.gates[..., heads:])) if is_delta else steps
    factors = args.decay_factors.reshape(args.key_heads, -1, 1, 1)
    # The decay between two tokens is a difference of running sums, which needs float64.
    totals = np.cumsum(steps * factors, axis=-2, dtype=np.float64)
    logs = (totals - totals.mT).astype(np.float32)
    is_remembered = (logs > _LOWEST_LOG_DECAY) & np.tri(tokens, dtype=bool)
    decays = np.where(is_remembered, np.exp(logs.clip(_LOWEST_LOG_DECAY, 0)), 0)
    scores = decays * (q @ k.mT * scale)
    u = rates * v
    if is_delta:
        overlaps = decays * np.tril(k @ k.mT, -1)
        u = _solve(rates * overlaps, u)
    skip = np.float32(0) if args.skip is None else args.skip.reshape(factors.shape)

    def backward(dy: Array) -> dict[str, Array]:
        dy = by_head(dy)
        d_scores = dy @ u.mT
        du = scores.mT @ dy
        d_logs = d_scores * scores
        d_qk = (d_scores * decays).sum(axis=2, keepdims=True) * scale
        dq = d_qk @ k
        dk = d_qk.mT @ q
        d_rates = np.zeros_like(rates)
        if is_delta:
            # The transposed system is lower triangular too, once the tokens are reversed.
            reversed_system = np.flip((rates * overlaps).mT, (-2, -1)).copy()
            du = np.flip(_solve(reversed_system, np.flip(du, -2).copy()), -2).copy()
            d_lower = -du @ u.mT
            d_rates += np.vecdot(d_lower, overlaps)[..., None]
            d_lower *= rates
            d_logs += d_lower * overlaps
            d_kk = np.tril((d_lower * decays).sum(axis=2, keepdims=True), -1)
            dk += (d_kk + d_kk.mT) @ k
            dq = (dq - q * np.vecdot(dq, q)[..., None]) / q_norm
            dk = (dk - k * np.vecdot(dk, k)[..., None]) / k_norm
        d_rates += np.vecdot(du, v)[..., None]
        d_totals = (d_logs.sum(axis=-1) - d_logs.sum(axis=-2))[..., None]
        d_steps = factors * np.flip(np.flip(d_totals, -2).cumsum(axis=-2), -2)
        if is_delta:
            d_gates = by_token(d_steps * fast_sigmoid(raw_steps), d_rates * rates * (1 - rates))
        else:
            d_gates = by_token((d_steps + d_rates) * fast_sigmoid(raw_steps))
        return {"qkv": by_token(dq, dk, rates * du + skip * dy), "gates": d_gates}

    return [by_token(scores @ u + skip * v)], backward
