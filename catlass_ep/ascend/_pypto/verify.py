"""Runs the kernels through PyPTO's compiler passes and CPU interpreter, and reads the verdicts."""

import csv
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from catlass_ep._base.cache import cache_dir
from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import note
from catlass_ep.ascend._pypto.tiles import Tiles

# The worker calls into it below its public surface.
_VERSION = "0.2.0"
_AGAINST_GOLDEN = "tensor_graph"
_PASSES = (
    "ExpandFunction",
    "SplitK",
    "L1CopyInReuseMerge",
    "InferDynShape",
    "InferParamIndex",
    "CodegenPreproc",
)


@dataclass(frozen=True)
class Verdict:
    op: str
    checks: int
    failed: list[str]  # the stages that failed or gave no verdict, in order
    catches_wrong_golden: bool
    message: str  # PyPTO's, if it gave up

    @property
    def passed(self) -> bool:
        return not self.failed and self.catches_wrong_golden and not self.message


def verify(op: str, tiles: Tiles) -> Verdict:
    calculator = _calculator()
    rows, message = _run(op, tiles, calculator, spoils=False)
    results = {
        stage: {row["verifyResult"] for row in rows if row["passName"].endswith(stage)}
        for stage in (_AGAINST_GOLDEN, *_PASSES)
    }
    control, _ = _run(op, tiles, calculator, spoils=True)
    return Verdict(
        op,
        len(rows),
        [stage for stage, found in results.items() if found != {"PASS"}],
        any(row["passName"] == _AGAINST_GOLDEN and row["verifyResult"] == "FAILED" for row in control),
        message,
    )


def _run(op: str, tiles: Tiles, calculator: Path, spoils: bool) -> tuple[list[dict[str, str]], str]:
    """A failed verification raises nothing, and its file is complete only when the process has ended."""
    job = json.dumps({"op": op, "tiles": asdict(tiles), "calculator": str(calculator), "spoils": spoils})
    # With CANN in sight, PyPTO would go on to build for a device.
    environment = {key: value for key, value in os.environ.items() if key != "ASCEND_HOME_PATH"}
    environment |= {
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    with tempfile.TemporaryDirectory() as work:
        done = subprocess.run(
            [sys.executable, "-m", f"{__package__}.worker", job],
            # PyPTO writes under both of these.
            cwd=work,
            env=environment | {"HOME": work},
            capture_output=True,
            text=True,
            errors="replace",
        )
        files = Path(work).rglob("verify_result_brief.csv")
        rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
        logs = "".join(file.read_text(errors="replace") for file in Path(work).rglob("*.log"))
    if not done.returncode:
        return rows, ""
    if refusal := re.search(r"Run pass <(\w+)> failed", logs):
        return rows, f"REFUSED by the pass {refusal[1]}; try smaller tiles"
    return rows, next(
        iter(re.findall(r"^\w+Error.*", done.stderr, re.MULTILINE)), f"exit status {done.returncode}"
    )


def _installed(name: str) -> importlib.metadata.Distribution:
    try:
        return importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        raise InputError(f"verifying the kernels needs {name}: install catlass-ep[ascend]") from None


def _calculator() -> Path:
    """The interpreter's arithmetic, which PyPTO ships as source and would compile in every process."""
    pypto, torch = _installed("pypto"), _installed("torch")
    if pypto.version != _VERSION:
        raise InputError(f"this is pypto {pypto.version}, but verifying the kernels needs {_VERSION}")
    kept = cache_dir() / "pypto" / f"calculator-{pypto.version}-torch-{torch.version}.so"
    if kept.is_file():
        return kept
    cmake = shutil.which(
        "cmake", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    )
    if not cmake:
        raise InputError("PyPTO's interpreter must be compiled once, which needs cmake and a C++ compiler")
    note("Compiling PyPTO's interpreter, once. It takes a minute or so.")
    kept.parent.mkdir(parents=True, exist_ok=True)
    settings = {
        "VERSION": torch.version,
        "ROOT_PATH": torch.locate_file("torch"),
        "C_GLIBCXX_USE_CXX11_ABI": 1,
    }
    with tempfile.TemporaryDirectory(dir=kept.parent) as work:
        configure = ["-S", str(pypto.locate_file("pypto/lib/calculator")), "-B", work, "-DCMAKE_CXX_FLAGS=-w"]
        configure += [f"-DPY3_MOD_TORCH_{key}={value}" for key, value in settings.items()]
        for arguments in (configure, ["--build", work]):
            done = subprocess.run([cmake, *arguments], capture_output=True, text=True)
            if done.returncode:
                raise InputError(f"PyPTO's interpreter does not compile: {done.stderr[-500:].strip()}")
        os.replace(Path(work, "libtile_fwk_calculator.so"), kept)
    return kept
