"""Shows, for each kernel that has a rival, a shape on which it is the fastest. Exits with 1 if one is not."""

import argparse
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from op_sessions import THREADS, normal, with_kernel
from turns import median_ratio

from catlass_ep import custom_ops as ops
from catlass_ep._provider.machine import cpu_name
from catlass_ep._provider.plugin import describe
from catlass_ep.custom_ops._definition import Op

_random = np.random.default_rng(0)


class Shape(NamedTuple):
    kernel: str
    title: str
    op: Op
    arguments: dict[str, Any]
    has_constants: bool = True


def product(kernel: str, m: int, n: int, k: int, dtype: Any, is_constant: bool, trans_b: int = 0) -> Shape:
    shapes = {"a": (m, k), "b": (n, k) if trans_b else (k, n)}
    title = (
        f"{m} x {n} x {k}, {np.dtype(dtype)}, B {'constant' if is_constant else 'an input'}"
        + " and transposed" * trans_b
    )
    if dtype == np.int8:
        codes = {name: _random.integers(-99, 99, shape, np.int8) for name, shape in shapes.items()}
        return Shape(
            kernel, title, ops.quant_matmul, {**codes, "out_dtype": 6, "trans_b": trans_b}, is_constant
        )
    floats = {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}
    return Shape(kernel, title, ops.matmul, {**floats, "trans_b": trans_b}, is_constant)


def shapes() -> Iterator[Shape]:
    yield product("basic", 264, 4096, 2048, np.int8, False)
    yield product("padding", 1056, 2048, 1800, np.int8, False)
    yield product("splitk", 16, 64, 65536, np.float32, True)
    yield product("single_core_splitk", 8, 4096, 2048, np.float16, False)
    yield product("full_load_a", 4000, 64, 1024, np.float32, True)
    yield product("gemv", 1, 4096, 4096, np.float32, False, 1)
    for kernel, m, n, k in [("basic", 256, 2048, 2048), ("gemv", 1, 4096, 4096)]:
        weight = {"weight": _random.integers(0, 256, (n, k // 64, 33), np.uint8), "scales": normal(n, 1)}
        yield Shape(
            kernel, f"{m} x {n} x {k}, rotated", ops.quant_linear, {"x": normal(m, k), "k": k, **weight}
        )
    floats = {"x": normal(36, 65536), "k": 65536, "weight": normal(16, 65536)}
    yield Shape("splitk", "36 x 16 x 65536, float32", ops.quant_linear, floats)
    for kernel, queries, keys, heads in [("flash", 512, 512, 8), ("splitkv", 1, 32768, 1)]:
        sizes = {"q": (4 * heads, queries), "k": (heads, keys), "v": (heads, keys)}
        given: dict[str, Any] = {name: normal(1, *own, 64, dtype=np.float16) for name, own in sizes.items()}
        given |= {"q_lens": np.array([queries]), "kv_lens": np.array([keys]), "layout": "BNSD"}
        yield Shape(kernel, f"queries: {queries}, keys: {keys}, KV heads: {heads}", ops.attention, given)
    for kernel, m, n, k in [("fused", 512, 1024, 64), ("four_pass", 64, 256, 8192)]:
        sizes = {"a": (m, k), "b": (k, n)}
        given = {
            f"{x}_{part}": normal(*sizes[x], dtype=np.float16) for x in "ab" for part in ("real", "imag")
        }
        yield Shape(kernel, f"{m} x {n} x {k}", ops.complex_matmul, given)
    for kernel, m, n, batch in [("deterministic", 65536, 16, 4096), ("atomic", 4096, 1024, 128)]:
        given = {
            "x": normal(m, n),
            "logit": normal(m),
            "row_index": _random.integers(0, batch, m),
            "batch": batch,
        }
        yield Shape(kernel, f"{m} x {n} into {batch} rows", ops.finalize_routing, given)


def race(shape: Shape, seconds: float) -> dict[str, list[float]]:
    """`auto` only picks one of the others."""
    kernels = next(
        op["kernels"] for op in describe()["ops"] if (op["domain"], op["type"]) == (ops.DOMAIN, shape.op.name)
    )
    names = [
        own["name"] for own in kernels if not own["alias_of"] and own["name"] not in ("auto", "reference")
    ]
    runs = {name: with_kernel(shape.op, name, shape.has_constants, shape.arguments) for name in names}
    times: dict[str, list[float]] = {name: [] for name in names}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[shape.kernel]) < 9:
        for name in _random.permutation(names):
            runs[name]()
            start = time.perf_counter()
            runs[name]()
            times[name].append(time.perf_counter() - start)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each shape")
    seconds, missed = parser.parse_args().seconds, False
    print(f"{cpu_name()}, {THREADS} threads\n")
    print("| Op | Kernel | Shape | ms | Best rival | Ratio |\n| --- | --- | --- | --- | --- | --- |")
    for shape in shapes():
        times = race(shape, seconds)
        own = times.pop(shape.kernel)
        ratio, rival = min((median_ratio(theirs, own), name) for name, theirs in times.items())
        missed |= ratio <= 1
        cells = [
            shape.op.name,
            f"`{shape.kernel}`",
            shape.title,
            f"{1e3 * statistics.median(own):.2g}",
            f"`{rival}`",
        ]
        print("|", " | ".join(cells), f"| {ratio:.2f}{', missed' * (ratio <= 1)} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
