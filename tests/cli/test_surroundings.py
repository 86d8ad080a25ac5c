"""Telemetry, a full disk and the progress of a long job."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from full_disk import no_room_past
from models import assert_refused

from catlass_ep._base import progress
from catlass_ep._base.arrays import save_arrays
from catlass_ep._base.files import scratch_folder, write_text
from catlass_ep.export._quantize.calibrated.disk_spill import DiskSpill

# onnxruntime reads the variable as it is imported. This ends the process just before that.
AT_IMPORT = """
import os, runpy, sys
def report(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(report)
"""
COMMAND = str(Path(sys.executable).with_name("catlass-ep"))


@pytest.mark.parametrize(
    ("start", "value"),
    [
        (f"runpy.run_path({COMMAND!r}, run_name='__main__')", "1"),
        ("runpy.run_module('catlass_ep', run_name='__main__')", "1"),
        ("from catlass_ep import LLM", "None"),
    ],
    ids=["command", "module", "library"],
)
def test_only_our_commands_turn_telemetry_off_before_onnxruntime_starts(start, value):
    environment = {key: text for key, text in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", AT_IMPORT + start], env=environment).split() == [
        value.encode()
    ]


def test_an_export_without_room_names_its_folder(cli, tiny_checkpoint, tmp_path):
    with no_room_past(100_000):
        result = cli("export", tiny_checkpoint, tmp_path / "out", "--quant", "none")
    assert_refused(result, str(tmp_path / "out"), "File too large")
    assert not (tmp_path / "out").exists()


def spill(path):
    with scratch_folder(path.parent) as folder:
        DiskSpill(folder).put("a", np.ones(100_000))


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_text(path, "a" * 200_000),
        lambda path: save_arrays(path, {"a": np.ones(100_000)}),
        spill,
    ],
)
def test_other_writes_without_room_name_their_path(tmp_path, write):
    with no_room_past(100_000), pytest.raises(OSError, match=f"File too large: '{tmp_path}"):
        write(tmp_path / "file")


@pytest.mark.parametrize(
    ("elapsed", "done", "words"),
    [
        (50, 0.0004, ""),
        (10, 0.5, "under a minute left"),
        (60, 0.1, "about 9 min left"),
        (2500, 0.25, "about 2 h 5 min left"),
    ],
)
def test_the_time_left_is_in_words_and_waits_for_evidence(elapsed, done, words):
    assert progress.time_left(elapsed, done) == words


def test_a_phase_is_reported_before_its_first_step_ends(monkeypatch):
    lines = []
    has_line = threading.Event()
    monkeypatch.setattr(progress, "_SECONDS_TO_FIRST_LINE", 0)
    monkeypatch.setattr(progress, "note", lambda line: (lines.append(line), has_line.set()))
    meter = progress.Meter(bar=False)
    meter.begin("Reading", 0.5)
    meter.begin("Quantizing", 1)
    with meter:
        assert has_line.wait(60)
    assert lines == ["50%: Quantizing, under a minute left"]
