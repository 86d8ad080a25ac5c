"""The derivatives of the attention ops. Heads and caches are [sequences, tokens, heads, size] here."""

import numpy as np

from catlass_ep.custom_ops._attention.cached import growth_at
from catlass_ep.custom_ops._attention.paged import latent_append, paged_attention
from catlass_ep.custom_ops._attention.post import attention_post
from catlass_ep.custom_ops._attention.rotary import rotate
from catlass_ep.custom_ops._attention.sequences import mla
from catlass_ep.custom_ops._attention.shared import shared_attention
from catlass_ep.custom_ops._definition import Arguments, Array, Differentiated
from catlass_ep.custom_ops._linear.dense import matmul_rows


def _rotated(args: Arguments, heads: Array, sign: int = 1) -> Array:
    """The rotary embedding. A sign of -1 turns the other way, which is its backward pass."""
    if args.given & {"positions", "parents"}:
        raise NotImplementedError("positions or parents")
    if args.frequencies is None:
        return heads
    angles = np.arange(heads.shape[1], dtype=np.float32)[:, None, None] * args.frequencies
    return rotate(heads, sign * angles, args.rotary_scale, args.rotary_interleaved)


def _causal_attention(
    q: Array, k: Array, v: Array, scale: float, window: int = 0, cap: float = 0, sinks: Array | None = None
) -> Differentiated:
    """Grouped-query attention. ``cap`` is the soft cap of the scores."""
    sequences, tokens, kv_heads, size = k.shape
    scale = scale or size**-0.5

    def by_kv_head(x: Array) -> Array:
        """Rearranges x to [sequences, KV heads, heads of each, tokens, size]."""
        return np.moveaxis(x.reshape(sequences, tokens, kv_heads, -1, x.shape[-1]), 1, 3)

    def by_token(x: Array) -> Array:
        return np.moveaxis(x, 3, 1).reshape(sequences, tokens, -1, x.shape[-1])

    q, k, v = map(by_kv_head, (q * scale, k, v))
    # The scores become the softmax's weights in place, since they are the largest array here.
    weights = q @ k.mT
    if cap:
        squashed = np.tanh(weights / cap)
        weights = squashed * cap
    visible = np.tri(tokens, dtype=np.float32) - np.tri(tokens, k=-(window or tokens), dtype=np.float32)
    weights += np.where(visible, np.float32(0), np.float32(-np.inf))
    sink = np.float32(-np.inf) if sinks is None else sinks.reshape(kv_heads, -1, 1, 1)
    largest = np.maximum(weights.max(axis=-1, keepdims=True), sink)
    weights -= largest
    # The floor of -40 avoids subnormal numbers, which would slow the products down.
    np.exp(np.maximum(weights, -40, out=weights), out=weights)
    weights *= visible
    weights /= weights.sum(axis=-1, keepdims=True) + np.exp(sink - largest)
    y = weights @ v

    def backward(dy: Array) -> dict[str, Array]:
        dy = by_kv_head(dy)
        d_scores = dy @ v.mT
        d_scores -= np.vecdot(dy, y)[..., None]
        d_scores *= weights * (1 - squashed * squashed) if cap else weights
        dk = (d_scores.mT @ q).sum(axis=2, keepdims=True)
        dv = (weights.mT @ dy).sum(axis=2, keepdims=True)
        return {"q": by_token(d_scores @ k) * scale, "key": by_token(dk), "value": by_token(dv)}

    return [by_token(y)], backward


@shared_attention.derivative
def _shared_attention_derivative(args: Arguments, sinks: Array | None = None) -> Differentiated:
    sequences, tokens, _, size = args.key.shape
    positions = np.arange(tokens)[:, None, None]
    growth = growth_at(positions, args.scale_growth, args.growth_period).astype(np.float32)
    q = _rotated(args, args.q.reshape(sequences, tokens, args.num_heads, size)) * growth
    (y,), inner = _causal_attention(q, args.key, args.value, args.scale, args.window, args.softcap, sinks)

    def backward(dy: Array) -> dict[str, Array]:
        gradients = inner(dy.reshape(y.shape))
        return gradients | {"q": _rotated(args, gradients["q"] * growth, -1).reshape(args.q.shape)}

    return [y.reshape(sequences, tokens, -1)], backward


@paged_attention.derivative
def _paged_attention_derivative(args: Arguments) -> Differentiated:
    """The keys and values are outputs too, and get gradients from the layers that share them."""
    kv_heads = args.past_key.shape[1]
    heads = args.qkv.reshape(*args.qkv.shape[:2], args.num_heads + 2 * kv_heads, -1)
    q, k, v = np.split(heads, [args.num_heads, args.num_heads + kv_heads], axis=2)
    k = _rotated(args, k)
    (y,), inner = _shared_attention_derivative(Arguments(q=q, key=k, value=v, **vars(args)), args.sinks)

    def backward(dy: Array, dk: Array, dv: Array) -> dict[str, Array]:
        gradients = inner(dy)
        parts = [gradients["q"], _rotated(args, gradients["key"] + dk, -1), gradients["value"] + dv]
        return {"qkv": np.concatenate(parts, axis=2).reshape(args.qkv.shape)}

    return [y, k, v], backward


@latent_append.derivative
def _latent_append_derivative(args: Arguments) -> Differentiated:
    rope_start = [-args.rope_cache.shape[3]]
    q_plain, q_rope = np.split(args.q.reshape(*args.q.shape[:2], args.num_heads, -1), rope_start, axis=-1)
    latents, k_rope = np.split(args.kv[:, :, None], rope_start, axis=-1)

    def backward(dq_plain: Array, dq_rope: Array, d_latents: Array, dk_rope: Array) -> dict[str, Array]:
        dq = np.concatenate([dq_plain.swapaxes(1, 2), _rotated(args, dq_rope, -1)], axis=-1)
        dkv = np.concatenate([d_latents, _rotated(args, dk_rope, -1)], axis=-1)
        return {"q": dq.reshape(args.q.shape), "kv": dkv.reshape(args.kv.shape)}

    return [q_plain.swapaxes(1, 2), _rotated(args, q_rope), latents, _rotated(args, k_rope)], backward


@mla.derivative
def _mla_derivative(args: Arguments) -> Differentiated:
    if args.mask == "none":
        raise NotImplementedError("the mask none")
    q = np.concatenate([args.q, args.q_rope], axis=-1)
    k = np.concatenate([args.kv_cache, args.rope_cache], axis=-1)
    outputs, inner = _causal_attention(q, k, args.kv_cache, args.scale)

    def backward(dy: Array) -> dict[str, Array]:
        gradients = inner(dy)
        dq, dq_rope = np.split(gradients["q"], [args.q.shape[-1]], axis=-1)
        dk, dk_rope = np.split(gradients["key"], [args.q.shape[-1]], axis=-1)
        return {"q": dq, "q_rope": dq_rope, "kv_cache": dk + gradients["value"], "rope_cache": dk_rope}

    return outputs, backward


@attention_post.derivative
def _attention_post_derivative(args: Arguments) -> Differentiated:
    if extras := args.given - {"x", "w_uv", "w_o", "variant"}:
        raise NotImplementedError(", ".join(sorted(extras)))
    u = (args.x.swapaxes(-2, -3) @ args.w_uv).swapaxes(-2, -3)

    def backward(dy: Array) -> dict[str, Array]:
        du = matmul_rows(dy, args.w_o.T).reshape(u.shape)
        return {"x": (du.swapaxes(-2, -3) @ args.w_uv.mT).swapaxes(-2, -3)}

    return [matmul_rows(u.reshape(*u.shape[:-2], -1), args.w_o)], backward
