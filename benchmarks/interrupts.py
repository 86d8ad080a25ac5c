"""Times how long the command takes to end after Ctrl-C, at several points of a generation and an export.

Exits with 1 if one takes over two seconds, or leaves a file behind.
"""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import prepare
import shapes

from catlass_ep._cli.shared import print_table

MOST_SECONDS = 2
COMMAND = [sys.executable, "-m", "catlass_ep"]


def seconds_to_start() -> float:
    start = time.perf_counter()
    subprocess.run([*COMMAND, "--version"], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def seconds_to_stop(arguments: list[str], delay: float) -> float:
    """The delay counts from the end of Python's imports, before which there is no job to stop."""
    command, delay = [*COMMAND, *arguments], seconds_to_start() + delay
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as job:
        time.sleep(delay)
        job.send_signal(signal.SIGINT)
        start = time.perf_counter()
        message = job.communicate()[1]
    if job.returncode != 128 + signal.SIGINT or "Traceback" in message:
        sys.exit(f"{arguments[0]} ended with status {job.returncode}: {message}")
    return time.perf_counter() - start


def main() -> int:
    folder = str(prepare.our_export(shapes.LLAMA, prepare.WORK, "w8a8"))
    small = str(prepare.our_export(prepare.SMOLLM, prepare.WORK, "w4a8"))
    with tempfile.TemporaryDirectory() as scratch:
        export = ["export", prepare.SMOLLM, f"{scratch}/out"]
        jobs = {
            "loading 1B": (["generate", folder, "-p", "a"], [0.4]),
            "prefill": (["generate", small, "-p", "word " * 8000], [2.0, 9.0]),
            "decode": (["generate", small, "-p", "a", "-n", "4000", "--ignore-eos"], [2.0]),
            "export by rtn": ([*export, "--method", "rtn"], [1.0, 2.0]),
            "calibrated export": (export, [4.0, 12.0, 60.0]),
        }
        worst = {
            name: max(seconds_to_stop(job, delay) for delay in delays) for name, (job, delays) in jobs.items()
        }
        left = list(Path(scratch).iterdir())
    print_table(
        ["interrupted", "most seconds"], ([name, f"{seconds:.2f}"] for name, seconds in worst.items())
    )
    return int(max(worst.values()) > MOST_SECONDS or bool(left))


if __name__ == "__main__":
    sys.exit(main())
