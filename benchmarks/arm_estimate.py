"""Estimates the speed of the Arm tiles for rotated weights, on a machine that has no such CPU.

It cross-compiles the tiles, and has llvm-mca simulate each inner loop on models of Neoverse cores. Those
models know the pipes and latencies, but take every load to hit the L1 cache. The script needs Debian's
g++-aarch64-linux-gnu and llvm-19.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

TARGET = 0.85
SOURCES = Path(__file__).parents[1] / "csrc"
# As in CMakeLists.txt.
FLAGS = ("-std=c++20", "-O3", "-DNDEBUG", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi")
ARCHITECTURES = {"neon": "armv8.2-a+dotprod", "i8mm": "armv8.2-a+dotprod+i8mm"}
CORES = {"neon": ("neoverse-n1", "neoverse-v2"), "i8mm": ("neoverse-n2", "neoverse-v1", "neoverse-v2")}
# The multiply-adds of each instruction, and a loop of nothing else, which gives a core's peak.
PRODUCTS = {"sdot": 16, "smmla": 32}
PEAK_LOOPS = {
    "sdot": [f"sdot v{i}.4s, v30.16b, v31.16b" for i in range(16)],
    "smmla": [f"smmla v{i}.4s, v30.16b, v31.16b" for i in range(16)],
}
PREFILL = "prefill"
# Parts of each tile's mangled name.
TILES = {
    PREFILL: r"12UnpackedTile.*3runILi4E",
    **{
        f"{bits} bits, rows: {rows}": rf"10PackedTile.*7RotatedILi{bits}E.*3runILi{rows}E"
        for bits in (4, 5, 6)
        for rows in (1, 4)
    },
}
_ITERATIONS = 100


def output_of(*command: str | Path, text: str = "") -> str:
    try:
        result = subprocess.run(command, input=text, capture_output=True, text=True)
    except FileNotFoundError:
        sys.exit(f"{command[0]} is not installed")
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def multiply_adds(loop: list[str]) -> int:
    return sum(PRODUCTS.get(line.split()[0], 0) for line in loop)


def inner_loop(assembly: str, name: str) -> list[str]:
    """Of the function's loops without a label inside, the one that multiplies most."""
    function = re.search(rf"^_Z\S*{name}\S*:\n((?s:.*?))\t\.cfi_endproc", assembly, re.MULTILINE)
    if function is None:
        sys.exit(f"no function matches {name}")
    loops = re.findall(r"^(\.L\d+):\n((?:(?!\.L).*\n)*?\t(?:b|cb)\S*\t.*\1\n)", function[1], re.MULTILINE)
    bodies = [re.findall(r"^\t([a-z].*)", body, re.MULTILINE) for _, body in loops]
    return max(bodies, key=multiply_adds)


def multiply_adds_per_cycle(loop: list[str], core: str, mca: str) -> float:
    options = ("-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_ITERATIONS}", "-all-views=false")
    report = output_of(mca, *options, "-summary-view", text="\n".join(loop))
    cycles = int(re.findall(r"Total Cycles: +(\d+)", report)[0])
    return multiply_adds(loop) * _ITERATIONS / cycles


def report_tiles(isa: str, assembly: str, mca: str) -> bool:
    """Returns whether prefill meets the target on every core."""
    meets_target = True
    for core in CORES[isa]:
        peak = multiply_adds_per_cycle(PEAK_LOOPS["sdot"], core, mca)
        print(f"{isa} on {core}, whose sdot peak is {peak:.0f} multiply-adds a cycle")
        for tile, name in TILES.items():
            rate = multiply_adds_per_cycle(inner_loop(assembly, name), core, mca)
            line = f"  {tile}: {rate:.1f}, {rate / peak:.0%} of that"
            if tile == PREFILL and isa == "i8mm":
                line += f", {rate / multiply_adds_per_cycle(PEAK_LOOPS['smmla'], core, mca):.0%} of smmla's"
            if tile == PREFILL and rate < TARGET * peak:
                line += ", MISSED"
                meets_target = False
            print(line)
    return meets_target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", default="aarch64-linux-gnu-g++")
    parser.add_argument("--mca", default="llvm-mca-19", help="earlier releases lack some of the cores")
    arguments = parser.parse_args()
    results = []
    for isa, architecture in ARCHITECTURES.items():
        source = SOURCES / "cpu" / "tile" / "arm" / f"{isa}.cpp"
        options = (*FLAGS, f"-march={architecture}", f"-I{SOURCES}", "-S", "-o", "-")
        results.append(report_tiles(isa, output_of(arguments.compiler, *options, source), arguments.mca))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
