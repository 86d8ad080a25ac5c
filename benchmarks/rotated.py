"""Prefill matmuls with rotated weights, as shares of the int8 peak. Name instruction sets to time those."""

import statistics
import sys
from functools import partial

import numpy as np
import op_sessions
import operator_rows as rows
from turns import time_in_turns

from catlass_ep import custom_ops as ops
from catlass_ep._provider.machine import cpu_name, measure_limits

TARGET, AMX_TARGET, TURNS = 0.75, 2.5, 5
# Of each SmolLM2: hidden size, the columns of Q, K and V together, the MLP's width, and its usual bits.
MODELS = {"135M": (576, 960, 1536, 5), "360M": (960, 1600, 2560, 5), "1.7B": (2048, 6144, 8192, 4)}


def product(n: int, k: int, bits: int, isa: str, gated: bool = False) -> op_sessions.Run:
    """With its rotation of the activations, and its epilogue."""
    op_sessions.OPTIONS["isa"] = isa
    codes = np.random.default_rng(0).integers(0, 256, (n, k // 64, 8 * bits + 1), np.uint8)
    weight = {"weight": codes, "scales": op_sessions.normal(n, 1) / 1000}
    up = {"weight_2": ~codes, "scales_2": op_sessions.normal(n, 1) / 1000, "gated": 1, "activation": "silu"}
    return op_sessions.node(
        ops.quant_linear, x=op_sessions.normal(rows.M, k), k=k, **weight, **(up if gated else {})
    )


def layer(model: str, isa: str) -> list[op_sessions.Run]:
    hidden, qkv, width, bits = MODELS[model]
    make = partial(product, bits=bits, isa=isa)
    return [make(qkv, hidden), make(hidden, hidden), make(width, hidden, gated=True), make(hidden, width)]


def main(isas: list[str]) -> int:
    print(f"{cpu_name()}, {op_sessions.THREADS} threads, a layer's four products on {rows.M} rows")
    missed = False
    for model, (hidden, qkv, width, _) in MODELS.items():
        operations, runs = (
            2e-9 * rows.M * hidden * (qkv + hidden + 3 * width),
            [layer(model, isa) for isa in isas],
        )
        rates, peaks = [], []
        for _ in range(TURNS):
            rates.append([operations / np.sum(time_in_turns(products, 1)) for products in runs])
            peaks.append([measure_limits(op_sessions.THREADS, isa)["int8_gop_per_s"] for isa in isas])
        best = dict(zip(isas, map(statistics.median, zip(*rates, strict=True)), strict=True))
        for isa, share in zip(isas, np.median(np.divide(rates, peaks), axis=0), strict=True):
            against_vnni = isa == "amx" and "avx512vnni" in isas
            misses = best[isa] < AMX_TARGET * best["avx512vnni"] if against_vnni else share < TARGET
            print(f"{model} {isa}: {best[isa]:.0f} GOP/s, {share:.0%} of the peak{', MISSED' * bool(misses)}")
            missed |= bool(misses)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ["auto"]))
