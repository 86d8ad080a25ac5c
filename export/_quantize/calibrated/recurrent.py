"""The derivatives of the short convolution and of linear attention."""

from typing import Any

import numpy as np

from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._recurrent.linear_attention import NORM_EPSILON
from catlass_ep.export._quantize.calibrated.products import Result, activate, sigmoid

_SOLVED_AT_ONCE = 32
# Smaller decays count as zero, which keeps subnormal numbers, which are slow, out of the products.
_LOWEST_LOG = -20


def conv(
    x: Array, weight: Array, bias: Array | float = 0.0, *, activation: str, gated: int, **_: Any
) -> Result:
    (taps, channels), tokens = weight.shape, x.shape[1]
    first, second, third, _rest = np.split(x, [channels, 2 * channels, 3 * channels], axis=-1)

    def convolved(rows: Array, padding: tuple[int, int], factors: Array) -> Array:
        padded = np.pad(rows, [(0, 0), padding, (0, 0)])
        return np.asarray(sum(factors[j] * padded[:, j : j + tokens] for j in range(taps)))

    y, slope = activate(
        activation, convolved(first * third if gated else first, (taps - 1, 0), weight) + bias
    )

    def backward(dy: Array) -> dict[str, Array]:
        inner = convolved((dy * second if gated else dy) * slope(), (0, taps - 1), weight[::-1])
        dx = np.zeros_like(x)
        parts = [inner * third, dy * y, inner * first] if gated else [inner]
        dx[..., : len(parts) * channels] = np.concatenate(parts, axis=-1)
        return {"x": dx}

    return y * second if gated else y, backward


def _solve(lower: Array, right: Array) -> Array:
    """The u with u + lower @ u = right, for matrices that are zero on and above the diagonal."""
    u = np.empty_like(right)
    for first in range(0, right.shape[-2], _SOLVED_AT_ONCE):
        own = slice(first, first + _SOLVED_AT_ONCE)
        block, known = lower[..., own, own], lower[..., own, :first] @ u[..., :first, :]
        u[..., own, :] = np.linalg.inv(block + np.eye(block.shape[-1], dtype=np.float32)) @ (
            right[..., own, :] - known
        )
    return u


def linear_attention(
    qkv: Array,
    gates: Array,
    decay_factors: Array,
    step_bias: Array,
    skip: Array | None = None,
    *,
    key_heads: int,
    rule: str,
    dims: dict[str, Any],
    **_: Any,
) -> Result:
    """As attention over what each token adds to the state, u: y = (decays * (q @ k.T)) @ u.

    Arrays within are [batch, key heads, heads of each or 1, tokens, size].
    """
    (batch, tokens, _width), (_rows, heads, key_size, _size) = qkv.shape, dims["past"]
    is_delta, keys = rule == "gated_delta", key_heads * key_size

    def by_head(x: Array, count: int) -> Array:
        return x.reshape(batch, tokens, key_heads, count // key_heads, -1).transpose(0, 2, 3, 1, 4)

    def by_token(*parts: Array) -> Array:
        return np.concatenate([x.transpose(0, 3, 1, 2, 4).reshape(batch, tokens, -1) for x in parts], axis=-1)

    q, k, v = map(by_head, np.split(qkv, [keys, 2 * keys], axis=-1), (key_heads, key_heads, heads))
    q_length, k_length = (np.sqrt(np.vecdot(x, x)[..., None] + NORM_EPSILON) for x in (q, k))
    q, k, scale = (q / q_length, k / k_length, key_size**-0.5) if is_delta else (q, k, 1.0)
    a, factors = by_head(gates[..., :heads] + step_bias, heads), decay_factors.reshape(key_heads, -1, 1, 1)
    steps = np.logaddexp(0, a)
    rates = sigmoid(by_head(gates[..., heads:], heads)) if is_delta else steps
    totals = np.cumsum(steps * factors, axis=-2, dtype=np.float64)
    logs = (totals - totals.mT).astype(np.float32)
    decays = np.exp(logs.clip(_LOWEST_LOG, 0)) * ((logs > _LOWEST_LOG) & np.tri(tokens, dtype=bool))
    scores, u = decays * (q @ k.mT * scale), rates * v
    if is_delta:
        overlaps = decays * np.tril(k @ k.mT, -1)
        u = _solve(rates * overlaps, u)
    kept = np.float32(0) if skip is None else skip.reshape(factors.shape)

    def backward(dy: Array) -> dict[str, Array]:
        dy = by_head(dy, heads)
        d_scores, du = dy @ u.mT, scores.mT @ dy
        d_logs, d_products = d_scores * scores, (d_scores * decays).sum(axis=2, keepdims=True) * scale
        dq, dk, d_rates = d_products @ k, d_products.mT @ q, np.zeros_like(rates)
        if is_delta:
            du = _solve((rates * overlaps).mT[..., ::-1, ::-1].copy(), du[..., ::-1, :].copy())[
                ..., ::-1, :
            ].copy()
            d_lower = -du @ u.mT
            d_rates += np.vecdot(d_lower, overlaps)[..., None]
            d_lower *= rates
            d_logs += d_lower * overlaps
            d_products = np.tril((d_lower * decays).sum(axis=2, keepdims=True), -1)
            dk += (d_products + d_products.mT) @ k
            dq, dk = (
                (d - x * np.vecdot(d, x)[..., None]) / n for d, x, n in [(dq, q, q_length), (dk, k, k_length)]
            )
        d_rates += np.vecdot(du, v)[..., None]
        d_totals = (d_logs.sum(axis=-1) - d_logs.sum(axis=-2))[..., None]
        d_steps = factors * d_totals[..., ::-1, :].cumsum(axis=-2)[..., ::-1, :]
        d_gates = (
            [d_steps * sigmoid(a), d_rates * rates * (1 - rates)]
            if is_delta
            else [(d_steps + d_rates) * sigmoid(a)]
        )
        return {"qkv": by_token(dq, dk, rates * du + kept * dy), "gates": by_token(*d_gates)}

    return by_token(scores @ u + kept * v), backward
