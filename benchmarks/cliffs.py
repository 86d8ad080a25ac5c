"""Sweeps the rows of a quantized matmul from 1 to 512, here and on the CPU provider.

Exits with 1 if a cell is slower here, or if one more row costs far more than its share.
"""

import argparse
import itertools
import sys
import time
from typing import Any

import numpy as np
import numpy.typing as npt
from onnx.helper import make_node
from single_nodes import codes, normal, serialized
from turns import PAUSE_SECONDS, Rivals

from catlass_ep._base.progress import track
from catlass_ep._cli.shared import add_option_arguments, options_of, print_table
from catlass_ep._provider.machine import cpu_name

# K and N in SmolLM2-360M and in Llama-3.2-1B.
SHAPES = [(960, 1600), (960, 2560), (2560, 960), (2048, 3072), (2048, 8192), (8192, 2048)]
ACTIVATIONS = {"int8": (4, "float32"), "int8 from fp16": (4, "float16"), "fp32": (0, "float32")}
# Every height of a tile and every change of schedule, and both sides of the edges of row blocks.
ROWS = [*range(1, 20), 32, 33, 48, 49, 128, 129, 264, 265, 511, 512]
# From M to M + 1, time may grow by (M + 1) / M, and by this besides.
LARGEST_JUMP = 1.25
# A pool that has slept takes this long to run at full speed.
WARM_UP_SECONDS = 0.02

Times = npt.NDArray[np.float64]


def rivals_for(
    k: int, n: int, bits: int, has_zeros: bool, activations: str, options: dict[str, str]
) -> Rivals:
    (level, dtype), blocks = ACTIVATIONS[activations], k // 32
    weights = {
        "b": codes(256, n, blocks, 4 * bits),
        "scales": normal(n, blocks, dtype="float16").astype(dtype),
    }
    weights |= {"zeros": codes(256, n, blocks * bits // 8)} if has_zeros else {}
    attributes: dict[str, Any] = {"K": k, "N": n, "bits": bits, "block_size": 32, "accuracy_level": level}
    node = make_node("MatMulNBits", ["x", *weights], ["y"], domain="com.microsoft", **attributes)
    return Rivals(serialized([node], {"x": normal(1, k, dtype=dtype)}, weights, any_rows=True), options)


def sweep(session: Any, x: npt.NDArray[Any], rows: list[int]) -> Times:
    """The best time of a few runs at each height."""
    time.sleep(PAUSE_SECONDS)
    best, warm = np.full(len(rows), np.inf), time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm:
        session.run(None, {"x": x[:1]})
    for index, count in enumerate(rows):
        spent = 0.0
        while spent < 0.002:
            start = time.perf_counter()
            session.run(None, {"x": x[:count]})
            best[index] = min(best[index], taken := time.perf_counter() - start)
            spent += taken
    return best


def measure(rivals: Rivals, x: npt.NDArray[Any], rows: list[int], retries: int) -> tuple[Times, Times]:
    """The speed ratio at each height, and the jump to it. Noise only adds time, so suspects run again."""
    times, heights = np.full((2, len(rows)), np.inf), np.array(rows)
    suspect = np.ones(len(rows), bool)
    for _ in range(retries + 1):
        for own, session in zip(times, (rivals.stock, rivals.ours), strict=True):
            own[suspect] = np.minimum(own[suspect], sweep(session, x, heights[suspect].tolist()))
        per_row = times[1] / heights
        ratios, jumps = (
            times[0] / times[1],
            np.append(1, np.where(np.diff(heights) == 1, per_row[1:] / per_row[:-1], 1)),
        )
        suspect = (ratios < 1.1) | (jumps > 1.1) | (np.roll(jumps, -1) > 1.1)
        if not suspect.any():
            break
    return ratios, jumps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-row", action="store_true", help="all 512 heights, which takes hours")
    parser.add_argument("--retries", type=int, default=6)
    add_option_arguments(parser)
    arguments = parser.parse_args()
    options, rows = (
        {"threads": "2"} | options_of(arguments),
        list(range(1, 513)) if arguments.every_row else ROWS,
    )
    table, failed = [], False
    for bits, has_zeros, activations in track(
        list(itertools.product((4, 8), (False, True), ACTIVATIONS)), "Timing"
    ):
        cells = []
        for k, n in SHAPES:
            x = normal(max(rows), k, dtype=ACTIVATIONS[activations][1])
            found = measure(
                rivals_for(k, n, bits, has_zeros, activations, options), x, rows, arguments.retries
            )
            cells += [(ratio, jump, f"{m} x {k} x {n}") for ratio, jump, m in zip(*found, rows, strict=True)]
        (lowest, _, slowest), (_, jump, steepest) = min(cells), max(cells, key=lambda cell: cell[1])
        slower = sum(cell[0] < 1 for cell in cells)
        failed |= slower > 0 or jump > LARGEST_JUMP
        median = np.median([cell[0] for cell in cells])
        table.append(
            [
                bits,
                "yes" if has_zeros else "no",
                activations,
                f"{median:.2f}",
                f"{lowest:.2f} at {slowest}",
                slower,
                f"{jump:.2f} at {steepest}",
            ]
        )
    print(f"{cpu_name()}; {options['threads']} threads; {len(SHAPES) * len(rows)} cells in each row\n")
    print_table(
        ["bits", "zero points", "activations", "median ratio", "lowest", "slower cells", "largest jump"],
        table,
    )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
