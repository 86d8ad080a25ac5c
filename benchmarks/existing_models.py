"""Measures other people's ONNX files on this provider, on the CPU provider alone, and on OpenVINO.

It reports speed, error, opening time and memory, and exits with 1 if a target is missed.
"""

import argparse
import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnx_files
import onnxruntime as ort
import prepare
from onnx_accuracy import AccuracyReport
from onnx_opening import OpeningReport
from onnx_speed import SpeedReport
from onnx_subjects import STOCK_FLOAT, SUBJECTS
from report import Targets

from catlass_ep._base.progress import note
from catlass_ep._provider.machine import cpu_name


def main() -> None:
    models = list(dict.fromkeys(subject.model for subject in SUBJECTS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=prepare.WORK, help="where the files are kept")
    parser.add_argument("--model", nargs="+", choices=models, default=models)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    files = {
        subject: subject.files(arguments.work) for subject in SUBJECTS if subject.model in arguments.model
    }
    targets = Targets()
    speed = SpeedReport(targets, arguments.threads, arguments.turns, arguments.work)
    accuracy = AccuracyReport(targets)
    opening = OpeningReport(targets, arguments.threads)
    for subject, paths in files.items():
        note(f"Measuring {subject.name}")
        sessions = subject.open(paths, arguments.threads)
        inputs = subject.inputs(sessions[STOCK_FLOAT], paths["float"].parent)
        speed.measure(subject, paths["float"], sessions, inputs)
        accuracy.measure(subject, sessions, inputs)
        del sessions
        if subject.int8_target:
            opening.measure(subject, paths["float"], next(iter(inputs.timed.values())))
    if "whisper" in arguments.model:
        accuracy.transcribe(onnx_files.float_folder("whisper", arguments.work), arguments.threads)
    print(f"{cpu_name()}; {arguments.threads} threads; onnxruntime {ort.__version__}")
    speed.print()
    accuracy.print()
    opening.print()
    targets.print_and_exit()


if __name__ == "__main__":
    main()
