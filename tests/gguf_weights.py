"""Seeded weights in the block types of GGUF, and nodes that use them."""

import numpy as np
from cases import ACTIVATIONS, maybe, pick
from nodes import OneNode, normal

from catlass_ep import custom_ops as ops
from catlass_ep.custom_ops._formats.gguf import GGUF_TYPES, Half


def with_scales(kind, blocks, scales):
    known = GGUF_TYPES[kind]
    if known.is_e2m1:
        blocks[..., 0] = np.frexp(scales)[1] + 127
    for factor in (*known.scale, *known.minimum):
        if isinstance(factor, Half):
            blocks[..., factor.offset : factor.offset + 2] = np.float16(scales)[..., None].view(np.uint8)
            scales = np.roll(scales, 1)
    return blocks.view(known.tensor_type)


def random_blocks(rng, kind, rows, k):
    """Any codes and sub-scales, with scales of either sign, some of them subnormal."""
    known = GGUF_TYPES[kind]
    blocks = rng.integers(0, 256, (rows, k // known.size, known.bytes), np.uint8)
    return with_scales(kind, blocks, rng.normal(0, 1e-3, blocks.shape[:2]))


def gguf_case(rng):
    """An embedding, experts or a linear layer, with ragged sizes and a type for each weight."""
    k = pick(rng, 32, 96, 256, 256, 768, 1280)
    n = pick(rng, 1, 15, 16, 17, 70)
    kinds = [kind for kind, known in GGUF_TYPES.items() if k % known.size == 0]

    def weight(rows):
        return random_blocks(rng, pick(rng, *kinds), rows, k)

    op = pick(rng, ops.quant_embedding, ops.expert_linear, ops.quant_linear, ops.quant_linear)
    if op is ops.quant_embedding:
        return OneNode(op, ids=rng.integers(0, n, (2, 5)), weight=weight(n), k=k)
    tokens = pick(rng, 1, 2, 3, 4, 7, 13, 150)
    given = {
        "constant": rng.random() < 0.8,
        # Random blocks hold large weights, and the products should stay near 1.
        "x": normal(rng, tokens, k) / 32,
        "k": k,
        "compute": pick(rng, "int8", "int8_fp4", "fp32"),
        "activation": pick(rng, *ACTIVATIONS),
    }
    if op is ops.expert_linear:
        weights = {"weight": weight(3 * n), "weight_2": maybe(rng, weight(3 * n))}
        return OneNode(op, experts=rng.integers(0, 3, (tokens, 2)), num_experts=3, **weights, **given)
    if rng.random() < 0.3:
        return OneNode(op, weight=weight(n), weight_2=weight(n), gated=1, **given)
    return OneNode(op, weight=weight(n), weight_2=maybe(rng, weight(33)), **given)
