"""Seeded random uses of each decoder op, with ragged sizes."""

from functools import partial

import ml_dtypes
import numpy as np
from hypothesis import strategies as st
from nodes import OneNode, normal, random_weight

from catlass_ep import custom_ops as ops
from catlass_ep.custom_ops._attention.kv_cache import stored

ACTIVATIONS = ["none", "relu", "silu", "gelu", "gelu_erf", "sigmoid", "tanh"]
seeds = st.integers(0, 2**32 - 1)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def maybe(rng, value):
    return pick(rng, None, value)


def any_weight(rng, n, k, block_size):
    form = pick(rng, 4, 4, 4, 8, 8, np.float32, np.float16, ml_dtypes.bfloat16, "fp8", "mxfp8", "mxfp4")
    flags = {"per_channel": rng.random() < 0.25, "zero_points": pick(rng, False, False, True, "floats")}
    return random_weight(rng, n, k, form, block_size, **flags, scale_type=pick(rng, np.float16, np.float32))


def quant_linear(rng):
    rows = pick(rng, (), (1,), (2,), (3,), (5,), (1, 7), (13,), (2, 17), (int(rng.integers(1, 300)),))
    k, block_size = (
        pick(rng, 1, 16, 33, 64, 200, int(rng.integers(1, 600))),
        pick(rng, 16, 32, 32, 64, 128, 256),
    )
    gated = int(rng.random() < 0.3)
    widths = [pick(rng, 1, 15, 16, 17, 63, 65, int(rng.integers(1, 200))) for _ in range(rng.integers(1, 4))]
    widths = [widths[0]] * 2 if gated else widths
    compute = pick(rng, "int8", "int8", "int8_fp4", "fp32", "fp32", "int8_token")
    weight = partial(random_weight, form=8, per_channel=True) if compute == "int8_token" else any_weight
    weights = {
        port + suffix: array
        for suffix, n in zip(["", "_2", "_3"], widths, strict=False)
        for port, array in weight(rng, n, k, block_size=block_size).items()
    }
    activation = pick(rng, *ACTIVATIONS)
    # A bounded result is judged on a scale of 1, where the fp32 rounding of a sum near 100 would look wrong.
    size = 1 / 16 if activation in ("tanh", "sigmoid") else 1
    return OneNode(
        ops.quant_linear,
        constant=rng.random() < 0.8,
        x=normal(rng, *rows, k) * size,
        bias=maybe(rng, normal(rng, sum(widths))),
        residual=maybe(rng, normal(rng, *rows, sum(widths) >> gated)),
        k=k,
        block_size=block_size,
        compute=compute,
        activation=activation,
        gated=gated,
        **weights,
    )


def quant_embedding(rng):
    n, k, block_size = int(rng.integers(1, 70)), int(rng.integers(1, 300)), pick(rng, 16, 32, 128)
    ids = np.asarray(rng.integers(0, n, pick(rng, (1,), (2, 5), (3, 1, 40))), pick(rng, np.int32, np.int64))
    return OneNode(
        ops.quant_embedding, ids=ids, k=k, block_size=block_size, **any_weight(rng, n, k, block_size)
    )


def rms_norm(rng):
    shape = (*pick(rng, (), (1,), (3, 40)), int(rng.integers(1, 700)))
    residual = pick(rng, None, normal(rng, *shape), normal(rng, *shape[-2:]))
    weight, epsilon = normal(rng, shape[-1]), pick(rng, None, 0.1)
    return OneNode(ops.rms_norm, x=normal(rng, *shape), weight=weight, residual=residual, epsilon=epsilon)


def gated_activation(rng):
    shape = (*pick(rng, (), (3, 40)), int(rng.integers(1, 700)))
    gate = normal(rng, *shape) * pick(rng, 1, 10, 1000)
    return OneNode(
        ops.gated_activation, gate=gate, up=normal(rng, *shape), activation=pick(rng, *ACTIVATIONS)
    )


def dot_product_attention(rng):
    batch, kv_heads, group = pick(rng, 1, 2), pick(rng, 1, 3), pick(rng, 1, 2, 7)
    queries, keys = pick(rng, 1, 5, 17, 140), pick(rng, 1, 16, 129, 300)
    size, value_size = pick(rng, 1, 24, 64), pick(rng, 7, 32, 80)
    shape = (
        *pick(rng, (), (queries,), (batch, 1, 1), (kv_heads * group, queries), (batch, 1, queries)),
        keys,
    )
    return OneNode(
        ops.dot_product_attention,
        q=normal(rng, batch, kv_heads * group, queries, size),
        k=normal(rng, batch, kv_heads, keys, size),
        v=normal(rng, batch, kv_heads, keys, value_size),
        mask=pick(rng, None, rng.random(shape) < 0.6, normal(rng, *shape)),
        scale=maybe(rng, 0.3),
        causal=pick(rng, 0, 1),
    )


def attention_settings(rng, batch, size):
    shapes = [(size // 2,), (max(1, size // 4),), (batch, size // 2)]
    return {
        "frequencies": pick(rng, None, *(rng.random(shape, np.float32) for shape in shapes)),
        "scale": maybe(rng, 0.2),
        "window": pick(rng, 0, 0, 1, 5, 130),
        "softcap": pick(rng, 0.0, 0.0, 2.0, 50.0),
        "rotary_interleaved": pick(rng, 0, 1),
        "rotary_scale": maybe(rng, 1.2),
        **pick(rng, {}, {}, {"scale_growth": 0.3, "growth_period": 7}),
    }


def caches(rng, *shape):
    dtype = pick(rng, np.float32, np.float16, np.int8)
    return {name: stored(normal(rng, *shape), dtype) for name in ("past_key", "past_value")}


def cached_attention(rng):
    batch, kv_heads, group, size = (
        pick(rng, 1, 3),
        pick(rng, 1, 2),
        pick(rng, 1, 3, 8),
        pick(rng, 2, 20, 64, 80),
    )
    tokens, past = pick(rng, 1, 1, 2, 16, 17, 150), pick(rng, 0, 1, 127, 128, 300)
    slots = past + tokens
    mask = np.ones((batch, slots), np.int64)
    for row in mask:
        cut = int(rng.integers(slots + 1))
        row[pick(rng, slice(0), slice(0), slice(cut), slice(cut, None), rng.random(slots) < 0.3)] = 0
    shape = (batch, kv_heads, pick(rng, past, slots, slots + 9), size)
    return OneNode(
        ops.cached_attention,
        qkv=normal(rng, batch, tokens, kv_heads * (group + 2) * size),
        attention_mask=mask,
        sinks=maybe(rng, 3 * normal(rng, kv_heads * group)),
        num_heads=kv_heads * group,
        **caches(rng, *shape),
        **attention_settings(rng, batch, size),
    )


def paged_batch(rng):
    """The inputs that place the sequences, and the pool's pages and their size. Unused entries are -1."""
    batch, page = pick(rng, 1, 2, 5), pick(rng, 1, 16, 100, 128, 256)
    q_lens = np.array([pick(rng, 0, 1, 1, 2, 17, 150) for _ in range(batch)])
    q_lens[0] += q_lens.sum() == 0
    kv_lens = q_lens + [pick(rng, 0, 1, 127, 128, 300) for _ in range(batch)]
    counts = -(-kv_lens // page)
    table = np.full((batch, counts.max() + 1), -1, np.int32)
    table[np.arange(table.shape[1]) < counts[:, None]] = rng.permutation(counts.sum() + 2)[2:]
    return {"block_table": table, "q_lens": q_lens, "kv_lens": kv_lens}, counts.sum() + 2, page


def random_parents(rng, tokens):
    """A tree with both long branches and forks, some of them at the cached tokens."""
    return [pick(rng, token - 1, int(rng.integers(-1, token))) for token in range(tokens)]


def absent_or(rng, array):
    return pick(rng, None, array[:0], array, array)


def tree_or_images(rng, parents, q_lens, settings):
    """Tokens that see ahead go with neither a tree nor a growing scale."""
    if "scale_growth" in settings or rng.random() < 0.6:
        return {"parents": absent_or(rng, parents)}
    ahead = np.array([rng.integers(later + 1) for tokens in q_lens for later in range(tokens)[::-1]])
    return {"parents": pick(rng, None, parents[:0]), "ahead": absent_or(rng, ahead)}


def image_places(rng, tokens, frequencies):
    places = None if frequencies is None else absent_or(rng, rng.integers(0, 60, (tokens, 2)))
    return (
        {} if places is None else {"places": places, "pair_axes": rng.integers(0, 3, frequencies.shape[-1])}
    )


def paged_attention(rng):
    kv_heads, group, size = pick(rng, 1, 2), pick(rng, 1, 3, 8), pick(rng, 2, 20, 64, 80)
    places, pages, page = paged_batch(rng)
    parents = np.array([parent for tokens in places["q_lens"] for parent in random_parents(rng, tokens)])
    settings = attention_settings(rng, len(places["q_lens"]), size)
    return OneNode(
        ops.paged_attention,
        **tree_or_images(rng, parents, places["q_lens"], settings),
        **image_places(rng, len(parents), settings["frequencies"]),
        positions=absent_or(rng, rng.integers(0, 500, len(parents))),
        qkv=normal(rng, places["q_lens"].sum(), kv_heads * (group + 2) * size),
        num_heads=kv_heads * group,
        sinks=maybe(rng, 3 * normal(rng, kv_heads * group)),
        **places,
        **caches(rng, pages, kv_heads, page, size),
        **settings,
    )


def latent_append(rng):
    heads, plain, rope, latent = pick(rng, 1, 5), pick(rng, 1, 24), pick(rng, 2, 16, 18), pick(rng, 7, 64)
    (places, pages, page), dtype = paged_batch(rng), pick(rng, np.float32, np.float16)
    tokens = places["q_lens"].sum()
    return OneNode(
        ops.latent_append,
        positions=absent_or(rng, rng.integers(0, 500, tokens)),
        q=normal(rng, tokens, heads * (plain + rope)),
        kv=normal(rng, tokens, latent + rope),
        kv_cache=normal(rng, pages, page, 1, latent, dtype=dtype),
        rope_cache=normal(rng, pages, page, 1, rope, dtype=dtype),
        frequencies=rng.random(pick(rng, 1, rope // 2, (len(places["q_lens"]), rope // 2)), np.float32),
        num_heads=heads,
        rotary_interleaved=pick(rng, 0, 1),
        rotary_scale=maybe(rng, 1.2),
        **places,
    )


def head_norm(rng):
    weight = normal(rng, pick(rng, 1, 7), pick(rng, 1, 20, 64))
    x = normal(rng, *pick(rng, (), (1,), (3, 40)), weight.size + pick(rng, 0, 5, 128))
    return OneNode(
        ops.head_norm,
        x=x,
        weight=weight,
        epsilon=maybe(rng, 0.1),
        start=pick(rng, 0, x.shape[-1] - weight.size),
    )


def route_tokens(rng):
    groups, size = pick(rng, 1, 1, 4), pick(rng, 2, 7, 32)
    top_groups = int(rng.integers(groups)) + 1
    logits = normal(rng, *pick(rng, (), (1,), (3, 40)), groups * size)
    # Rounding makes ties, but sums of tied scores would depend on the precision.
    return OneNode(
        ops.route_tokens,
        logits=np.round(logits) if groups == 1 and rng.random() < 0.3 else logits,
        bias=maybe(rng, normal(rng, groups * size) / 10),
        top_k=int(rng.integers(min(8, top_groups * size))) + 1,
        scoring=pick(rng, "softmax", "sigmoid"),
        normalize=pick(rng, 0, 1),
        scale=maybe(rng, 2.5),
        groups=groups,
        top_groups=top_groups,
        group_top_k=pick(rng, 1, 2),
    )


def expert_linear(rng):
    count, n, k = pick(rng, 1, 3, 8), pick(rng, 1, 16, 17, 70), pick(rng, 1, 33, 64, 200)
    tokens, chosen = pick(rng, (), (1,), (5,), (2, 40)), pick(rng, 1, 2, 4)
    block_size, compute = pick(rng, 16, 32, 128), pick(rng, "int8", "int8", "int8_fp4", "fp32", "int8_token")
    weight = partial(random_weight, form=8, per_channel=True) if compute == "int8_token" else any_weight
    weights = {
        port + suffix: array
        for suffix in pick(rng, [""], ["", "_2"])
        for port, array in weight(rng, count * n, k, block_size=block_size).items()
    }
    mixed = rng.random() < 0.5
    return OneNode(
        ops.expert_linear,
        constant=rng.random() < 0.8,
        x=normal(rng, *tokens, *[chosen] * mixed, k),
        experts=rng.integers(pick(rng, 0, 0, count - 1), count, (*tokens, chosen)),
        mix=normal(rng, *tokens, chosen) if mixed else None,
        residual=maybe(rng, normal(rng, *tokens, n)) if mixed else None,
        num_experts=count,
        k=k,
        block_size=block_size,
        compute=compute,
        bias=maybe(rng, normal(rng, count, n << ("weight_2" in weights))),
        **(
            pick(rng, *({"activation": "silu", "alpha": 1.7, "beta": 1.0, "limit": x} for x in (0.0, 2.0)))
            if "weight_2" in weights and rng.random() < 0.5
            else {"activation": pick(rng, *ACTIVATIONS)}
        ),
        **weights,
    )


def shared_attention(rng):
    """It reads what one of the two other ops has written."""
    writer = pick(rng, cached_attention, paged_attention)(rng)
    _, key, value = writer.reference()
    only_for_writing = ("qkv", "past_key", "past_value", "sinks", "places", "pair_axes")
    arguments = {k: x for k, x in writer.arguments.items() if k not in only_for_writing}
    q = normal(rng, *writer.node.outputs[0].shape)
    if "q_lens" in arguments and rng.random() < 0.7:
        arguments["rows"] = rng.permutation(len(q))[: pick(rng, 0, 1, 3, len(q))]
        q = q[arguments["rows"]]
    return OneNode(ops.shared_attention, q=q, key=key, value=value, **arguments)


def int8_attention(rng):
    """One of the three ops above, with integer products."""
    while True:
        case = pick(rng, cached_attention, paged_attention, shared_attention)(rng)
        if case.node.inputs[1].dtype.numpy() == np.int8:
            return OneNode(case.op, compute="int8", **case.arguments)


def encoder_attention(rng):
    lengths = np.array([pick(rng, 1, 17, 140), *(pick(rng, 0, 1, 30) for _ in range(rng.integers(3)))])
    kv_heads = pick(rng, 1, 3)
    heads = kv_heads * pick(rng, 1, 1, 2)
    size = pick(rng, 1, 24, 32)
    frequencies = maybe(rng, rng.random(size // 2, np.float32)) if size > 1 else None
    return OneNode(
        ops.encoder_attention,
        qkv=normal(rng, lengths.sum(), (heads + 2 * kv_heads) * size),
        q_lens=lengths,
        frequencies=frequencies,
        **image_places(rng, lengths.sum(), frequencies),
        distance_bias=maybe(rng, normal(rng, heads, pick(rng, 1, 9, 301))),
        num_heads=heads,
        scale=maybe(rng, 0.3),
        kv_heads=kv_heads if heads > kv_heads else None,
        causal=maybe(rng, 1),
        window=maybe(rng, pick(rng, 1, 5, 65)),
        rotary_scale=maybe(rng, 1.2),
    )


def token_rows(rng):
    """The number of sequences, the axes of their tokens, and the input that places them."""
    batch, tokens = pick(rng, 1, 3), pick(rng, 1, 1, 2, 17, 70)
    if rng.random() < 0.4:
        lengths = np.array([tokens, *(pick(rng, 0, 1, 20) for _ in range(batch - 1))])
        return batch, [lengths.sum()], {"q_lens": lengths}
    mask = rng.random((batch, tokens + pick(rng, 0, 5))) < pick(rng, 1, 0.9, 0.3)
    return batch, [batch, tokens], {"attention_mask": maybe(rng, mask.astype(np.int64))}


def guess_parents(rng, lengths, guess_counts):
    """Each sequence is a chain, and then a random tree of guesses."""
    return np.array(
        [
            token - 1 if token < length - count else rng.integers(length - count - 1, token)
            for length, count in zip(lengths, guess_counts, strict=True)
            for token in range(length)
        ],
        np.int64,
    )


def maybe_guesses(rng, places, width):
    """The inputs for guesses of a recurrent op, which saves `width` floats for each."""
    if "q_lens" not in places or rng.random() < 0.2:
        return {}
    lengths = places["q_lens"]
    saved = pick(rng, (0, 0), (len(lengths), 3), (len(lengths), 12), (len(lengths), 12))
    counts = np.minimum(lengths, rng.integers(saved[1] + 1, size=len(lengths)))
    empty = np.zeros(0, np.int64)
    return {
        "parents": guess_parents(rng, lengths, counts) if rng.random() < 0.8 else empty,
        "guess_counts": counts if counts.any() else empty,
        "accepted": rng.integers(2, size=saved),
        "past_guesses": normal(rng, *saved, width),
    }


def causal_conv(rng):
    (batch, axes, places), taps, channels = (
        token_rows(rng),
        pick(rng, 1, 2, 3, 4, 20),
        pick(rng, 1, 16, 40, 300),
    )
    gated = pick(rng, 0, 1)
    return OneNode(
        ops.causal_conv,
        x=normal(rng, *axes, channels * (1 + 2 * gated) + pick(rng, 0, 7)),
        weight=normal(rng, taps, channels),
        past=normal(rng, batch, taps - 1, channels),
        bias=maybe(rng, normal(rng, channels)),
        activation=pick(rng, "none", "silu"),
        gated=gated,
        **places,
        **maybe_guesses(rng, places, channels * (1 + 2 * gated)),
    )


def linear_attention(rng):
    (batch, axes, places), key_heads, rule = (
        token_rows(rng),
        pick(rng, 1, 2),
        pick(rng, "gated_delta", "mamba2"),
    )
    heads, key_size, value_size = key_heads * pick(rng, 1, 3), pick(rng, 5, 16, 40), pick(rng, 7, 16, 80, 128)
    qkv = normal(rng, *axes, 2 * key_heads * key_size + heads * value_size)
    gates = normal(rng, *axes, heads << (rule == "gated_delta"))
    return OneNode(
        ops.linear_attention,
        qkv=qkv,
        gates=gates,
        past=normal(rng, batch, heads, key_size, value_size),
        decay_factors=-np.exp(2 * normal(rng, heads) - 1),
        step_bias=normal(rng, heads),
        skip=maybe(rng, normal(rng, heads)),
        key_heads=key_heads,
        rule=rule,
        **places,
        **maybe_guesses(rng, places, qkv.shape[-1] + gates.shape[-1]),
    )


def gated_norm(rng):
    rows, weight = pick(rng, (), (1,), (3, 40)), normal(rng, pick(rng, 1, 7), pick(rng, 2, 20, 64))
    return OneNode(
        ops.gated_norm,
        x=normal(rng, *rows, weight.size),
        gate=normal(rng, *rows, weight.size + pick(rng, 0, 5)),
        weight=weight,
        epsilon=maybe(rng, 0.1),
        gate_first=pick(rng, 0, 1),
    )


DECODER_CASES = {
    "QuantLinear": quant_linear,
    "QuantEmbedding": quant_embedding,
    "RmsNorm": rms_norm,
    "GatedActivation": gated_activation,
    "DotProductAttention": dot_product_attention,
    "CachedAttention": cached_attention,
    "PagedAttention": paged_attention,
    "LatentAppend": latent_append,
    "HeadNorm": head_norm,
    "RouteTokens": route_tokens,
    "ExpertLinear": expert_linear,
    "SharedAttention": shared_attention,
    "EncoderAttention": encoder_attention,
    "CausalConv": causal_conv,
    "LinearAttention": linear_attention,
    "GatedNorm": gated_norm,
}
