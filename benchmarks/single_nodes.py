"""Times single stock nodes against the CPU provider, and looks for cliffs between neighbouring cases.

Exits with 1 if a node is over 5% slower here, or a one-row case takes twice as long as its neighbour.
"""

import argparse
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import ml_dtypes
import numpy as np
import onnx
from onnx.helper import make_node
from turns import Rivals

from catlass_ep._cli.shared import add_option_arguments, options_of, print_table
from catlass_ep._provider.machine import cpu_name

SIDE = 2048
BLOCKS = SIDE // 32
RANDOM = np.random.default_rng(0)

Arrays = dict[str, Any]
Case = tuple[str, list[onnx.NodeProto], Arrays, Arrays]  # a name, the nodes, the feeds and the constants


def normal(*shape: int, dtype: str = "float32") -> Any:
    return RANDOM.standard_normal(shape).astype(dtype)


def codes(count: int, *shape: int, dtype: Any = np.uint8) -> Any:
    return RANDOM.integers(0, count, shape).astype(dtype)


def nbits_cases(rows: int) -> Iterator[Case]:
    for level, dtype, zeros in itertools.product((4, 0), ("float32", "float16"), (False, True)):
        weights = {"b": codes(256, SIDE, BLOCKS, 16), "scales": normal(SIDE, BLOCKS, dtype=dtype)}
        weights |= {"zeros": codes(256, SIDE, BLOCKS // 2)} if zeros else {}
        attributes: dict[str, Any] = {"K": SIDE, "N": SIDE, "block_size": 32, "accuracy_level": level}
        node = make_node("MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", **attributes)
        name = f"MatMulNBits level {level} {dtype}{' zero points' * zeros}"
        yield name, [node], {"x": normal(rows, SIDE, dtype=dtype)}, weights


def other_cases(rows: int) -> Iterator[Case]:
    x, matmul = {"x": normal(rows, SIDE)}, make_node("MatMul", ["x", "w"], ["y"])
    half = {"x": normal(rows, SIDE, dtype="float16")}
    yield "MatMul float16", [matmul], half, {"w": normal(SIDE, SIDE, dtype="float16")}
    dequantize = make_node("DequantizeLinear", ["b", "scales"], ["w"], axis=0, block_size=32)
    blocked = {"b": codes(7, SIDE, SIDE, dtype=ml_dtypes.int4), "scales": normal(BLOCKS, SIDE)}
    yield "MatMul of int4 blocks", [dequantize, matmul], x, blocked
    per_column = {"b": codes(99, SIDE, SIDE, dtype=np.int8), "scales": normal(SIDE)}
    yield (
        "MatMul of int8 columns",
        [make_node("DequantizeLinear", ["b", "scales"], ["w"]), matmul],
        x,
        per_column,
    )
    for norm in ("LayerNormalization", "RMSNormalization"):
        yield norm, [make_node(norm, ["x", "w"], ["y"])], x, {"w": normal(SIDE)}
    heads = {"q": normal(1, 12, rows, 64), "k": normal(1, 12, 512, 64), "v": normal(1, 12, 512, 64)}
    heads = {name: array.astype(np.float16) for name, array in heads.items()}
    yield "Attention float16 over 512 keys", [make_node("Attention", list(heads), ["y"])], heads, {}


def serialized(
    nodes: list[onnx.NodeProto], feeds: Arrays, constants: Arrays, any_rows: bool = False
) -> bytes:
    helper = onnx.helper
    inputs = [
        helper.make_tensor_value_info(
            n, helper.np_dtype_to_tensor_dtype(a.dtype), ["rows", *a.shape[1:]] if any_rows else a.shape
        )
        for n, a in feeds.items()
    ]
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "case", inputs, [onnx.ValueInfoProto(name="y")], weights)
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    add_option_arguments(parser)
    arguments = parser.parse_args()
    options = {"threads": "2"} | options_of(arguments)
    table, slow, one_row = [], [], []
    for rows in (1, 128):
        for name, nodes, feeds, constants in itertools.chain(nbits_cases(rows), other_cases(rows)):
            rivals = Rivals(serialized(nodes, feeds, constants), options)
            timing = rivals.time(feeds, arguments.turns)
            times = [f"{1e6 * seconds:.0f}" for seconds in (timing.stock_seconds, timing.our_seconds)]
            table.append([name, rows, "ours" if rivals.claimed else "CPU EP", *times, f"{timing.ratio:.2f}"])
            slow += [f"{name} at {rows} rows"] * (rivals.claimed > 0 and timing.ratio < 0.95)
            one_row += [timing.our_seconds] * (rows == 1 and name.startswith("MatMulNBits"))
    # Neighbours share an accuracy level.
    step = max(max(level) / min(level) for level in (one_row[:4], one_row[4:]))
    print(f"{cpu_name()}; {options['threads']} threads; K = N = {SIDE}\n")
    print_table(["node", "rows", "runs on", "CPU EP us", "our us", "speed ratio"], table)
    print(f"\nlargest step between neighbours: {step:.2f}")
    print(f"slower than the CPU provider: {', '.join(slow) or 'none'}")
    return int(bool(slow) or step >= 2)


if __name__ == "__main__":
    sys.exit(main())
