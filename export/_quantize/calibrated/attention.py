"""The derivatives of attention. Heads are [batch, tokens, heads, size] between nodes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from catlass_ep.custom_ops._attention.cached import growth_at
from catlass_ep.custom_ops._attention.rotary import rotate
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._quantize.calibrated.products import Backward, Result, multiply

_Turn = Callable[[Array, int], Array]


def _turner(tokens: int, frequencies: Array | None, rotary_scale: float, rotary_interleaved: int) -> _Turn:
    """Turns heads forward with a sign of 1, and their gradients back with -1."""
    if frequencies is None:
        return lambda x, sign: x
    angles = np.arange(tokens, dtype=np.float32)[:, None, None] * frequencies
    return lambda x, sign: rotate(x, sign * angles, rotary_scale, rotary_interleaved)


def _attend(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    window: int = 0,
    softcap: float = 0,
    sinks: Array | None = None,
) -> tuple[Array, Callable[[Array], list[Array]]]:
    batch, tokens, kv_heads, _ = k.shape

    def by_kv_head(x: Array) -> Array:
        return x.reshape(batch, tokens, kv_heads, -1, x.shape[-1]).transpose(0, 2, 3, 1, 4)

    def by_token(x: Array) -> Array:
        return x.transpose(0, 3, 1, 2, 4).reshape(batch, tokens, -1, x.shape[-1])

    q, k, v = map(by_kv_head, (q * scale, k, v))
    weights = q @ k.swapaxes(-1, -2)
    squashed = np.tanh(weights / softcap) if softcap else None
    weights = weights if squashed is None else squashed * softcap
    visible = np.tri(tokens, dtype=np.float32) - np.tri(tokens, k=-(window or tokens), dtype=np.float32)
    weights += np.where(visible, np.float32(0), np.float32(-np.inf))
    sink = np.float32(-np.inf) if sinks is None else sinks.reshape(kv_heads, -1, 1, 1)
    weights -= (largest := np.maximum(weights.max(axis=-1, keepdims=True), sink))
    # The floor keeps subnormal numbers, which are slow, out of the products.
    np.exp(np.maximum(weights, -40, out=weights), out=weights)
    weights *= visible
    weights /= weights.sum(axis=-1, keepdims=True) + np.exp(sink - largest)
    y = weights @ v

    def backward(dy: Array) -> list[Array]:
        dy = by_kv_head(dy)
        scores = dy @ v.swapaxes(-1, -2)
        scores -= np.vecdot(dy, y)[..., None]
        scores *= weights if squashed is None else weights * (1 - squashed * squashed)
        dk, dv = (
            (a.swapaxes(-1, -2) @ b).sum(axis=2, keepdims=True) for a, b in [(scores, q), (weights, dy)]
        )
        return [by_token(scores @ k) * scale, by_token(dk), by_token(dv)]

    return by_token(y), backward


def shared(
    q: Array,
    key: Array,
    value: Array,
    frequencies: Array | None = None,
    sinks: Array | None = None,
    *,
    num_heads: int,
    scale: float,
    rotary_scale: float,
    rotary_interleaved: int,
    **rest: Any,
) -> tuple[Array, Backward]:
    """The keys are turned already."""
    (batch, tokens, _), size = q.shape, key.shape[-1]
    turn = _turner(tokens, frequencies, rotary_scale, rotary_interleaved)
    growth = growth_at(np.arange(tokens), rest["scale_growth"], rest["growth_period"]).astype(np.float32)[
        :, None, None
    ]
    heads = turn(q.reshape(batch, tokens, num_heads, size), 1) * growth
    y, inner = _attend(heads, key, value, scale or size**-0.5, rest["window"], rest["softcap"], sinks)

    def backward(dy: Array) -> dict[str, Array]:
        dq, dk, dv = inner(dy.reshape(y.shape))
        return {"q": turn(dq * growth, -1).reshape(q.shape), "key": dk, "value": dv}

    return y.reshape(q.shape), backward


def grouped(qkv: Array, frequencies: Array | None = None, *, dims: dict[str, Any], **rest: Any) -> Result:
    """Its other outputs are the keys and values, which later layers may share."""
    (batch, tokens, _), q_heads, kv_heads = qkv.shape, rest["num_heads"], dims["past_key"][1]
    heads = qkv.reshape(batch, tokens, q_heads + 2 * kv_heads, -1)
    q, k, v = np.split(heads, [q_heads, q_heads + kv_heads], axis=2)
    turn = _turner(tokens, frequencies, rest["rotary_scale"], rest["rotary_interleaved"])
    y, inner = shared(q.reshape(batch, tokens, -1), k := turn(k, 1), v, frequencies, **rest)

    def backward(dy: Array, dk: Array | int = 0, dv: Array | int = 0) -> dict[str, Array]:
        own = inner(dy)
        parts = [own["q"].reshape(q.shape), turn(own["key"] + dk, -1), own["value"] + dv]
        return {"qkv": np.concatenate(parts, axis=2).reshape(qkv.shape)}

    return (y, k, v), backward


def latent_append(
    q: Array, kv: Array, frequencies: Array, *, dims: dict[str, Any], num_heads: int, **rotary: Any
) -> Result:
    cut, turn = -dims["rope_cache"][3], _turner(q.shape[1], frequencies, **rotary)
    heads, key = q.reshape(*q.shape[:2], num_heads, -1), kv[:, :, None]

    def backward(q_plain: Array, q_rope: Array, latents: Array, ropes: Array) -> dict[str, Array]:
        return {
            "q": np.concatenate([q_plain, turn(q_rope, -1)], axis=-1).reshape(q.shape),
            "kv": np.concatenate([latents, turn(ropes, -1)], axis=-1).reshape(kv.shape),
        }

    return (heads[..., :cut], turn(heads[..., cut:], 1), key[..., :cut], turn(key[..., cut:], 1)), backward


def _times_each_head(x: Array, matrices: Array) -> Array:
    return np.asarray(x.swapaxes(1, 2) @ matrices).swapaxes(1, 2)


def by_head(a: Array, b: Array, **_: Any) -> Result:
    return _times_each_head(a, b), lambda dy: {"a": _times_each_head(dy, b.swapaxes(1, 2))}


def latent(q: Array, q_rope: Array, kv_cache: Array, rope_cache: Array, *, scale: float, **_: Any) -> Result:
    queries, keys = np.concatenate([q, q_rope], axis=-1), np.concatenate([kv_cache, rope_cache], axis=-1)
    (y, inner), cut = _attend(queries, keys, kv_cache, scale), q.shape[-1]

    def backward(dy: Array) -> dict[str, Array]:
        dq, dk, dv = inner(dy)
        return {
            "q": dq[..., :cut],
            "q_rope": dq[..., cut:],
            "kv_cache": dk[..., :cut] + dv,
            "rope_cache": dk[..., cut:],
        }

    return y, backward


def post(x: Array, w_uv: Array, w_o: Array, **_: Any) -> Result:
    u = _times_each_head(x, w_uv)
    y = multiply(u.reshape(*x.shape[:2], -1), w_o)
    return y, lambda dy: {"x": _times_each_head(multiply(dy, w_o.T).reshape(u.shape), w_uv.swapaxes(1, 2))}
