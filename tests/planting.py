"""Kernels that are right but for one planted fault."""

import itertools

import numpy as np

import catlass_ep
from catlass_ep.custom_ops._formats.weight import Weight

HEAD = 12
# The part of an output [batch, tokens, columns] that is spoiled.
PLACES = {
    "a late row": lambda y: y[:, 500:501],
    "from row 64 on": lambda y: y[:, 64:],
    "the last column": lambda y: y[..., -1:],
    "one head": lambda y: y[..., HEAD : 2 * HEAD],
    "one batch row": lambda y: y[2:3],
    "an odd length": lambda y: y[:, -1:] if y.shape[1] > 1 and y.shape[1] % 2 else y[:0],
    "only in decode": lambda y: y if y.shape[1] == 1 else y[:0],
}
FACTORS = {"NaN": np.nan, "a flipped sign": -1, "2% too large": 1.02}
names = (f"planted_{number}" for number in itertools.count())


def planted(op_type, right, place, factor):
    def kernel(*inputs, **attributes):
        results = right(*inputs, **attributes)
        y = results[0] if isinstance(results, tuple) else results
        place(y if y.ndim == 3 else y[None])[...] *= factor
        return results

    catlass_ep.register_kernel(op_type, name := next(names), kernel)
    return name


def matmul_nbits(a, b, scales, *_, K, N, block_size, **attributes):
    return a @ Weight(b, scales.reshape(N, -1)).decode(K, block_size, np.float32).T


def layer_norm(x, scale, bias=None, *, epsilon, **attributes):
    centered = x - x.mean(-1, keepdims=True, dtype=np.float64)
    y = centered / np.sqrt(np.square(centered).mean(-1, keepdims=True) + epsilon) * scale
    return y if bias is None else y + bias
