"""Each way to install, in a clean venv outside the checkout. `make test-packages` runs this on dist/."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from models import SMOLLM_135M

ROOT = Path(__file__).parent.parent
ENTRY_POINTS = {"CreateEpFactories", "ReleaseEpFactory", "RegisterCustomOps"}


def run(*command, cwd=None, status=0):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-2000:]
    return done


def built(pattern):
    (path,) = (ROOT / "dist").glob(pattern)
    return path


def installed(source, folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", source, cwd=folder)
    return folder / "venv/bin"


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_a_base_install_exports_generates_and_compares(way, tmp_path):
    source = {"wheel": built("*.whl"), "sdist": built("*.tar.gz"), "git": f"git+{ROOT.as_uri()}"}[way]
    tools = installed(source, tmp_path)
    packages = {package["name"] for package in json.loads(run(tools / "pip", "list", "--format=json").stdout)}
    assert "onnxruntime" in packages and not packages & {"torch", "transformers", "torch-npu", "torch_npu"}

    def command(*arguments, status=0):
        return run(tools / "catlass-ep", *arguments, cwd=tmp_path, status=status)

    assert json.loads(command("info", "--json").stdout)["library"].startswith(str(tmp_path))
    command("export", SMOLLM_135M, "out", "--quant", "w8a8", "--method", "rtn")
    assert "Paris" in command("generate", "out", "-p", "What is the capital of France?", "-n", 24).stdout
    assert "PASSED" in command("compare", "out", "--tokens", 16, "--html", "report.html").stdout
    assert (
        "install catlass-ep[ascend]"
        in command("generate", "out", "-p", "a", "-o", "backend=ascend", status=2).stderr
    )
    for old in ("1.24.1", "1.20.1") if way == "wheel" else ():
        run(tools / "pip", "install", f"onnxruntime=={old}")
        for arguments in (["info"], ["generate", "out", "-p", "a"], ["explain", "out"], ["compare", "out"]):
            assert f"onnxruntime {old}, but catlass_ep needs 1.25" in command(*arguments, status=2).stderr


def test_the_wheel_is_manylinux_and_exports_only_its_entry_points(tmp_path):
    wheel = built("*.whl")
    audit = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).stdout.split())
    assert re.search(r'platform tag: "(manylinux\w+)"', audit)[1] in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"catlass_ep"}
        archive.extractall(tmp_path)
    exported = {
        path.name.split(".")[0]: set(run("nm", "-D", "--defined-only", "-j", path).stdout.split())
        for path in tmp_path.rglob("*.so")
    }
    private = set(re.findall(r"\bcatlass_\w+(?=\()", (ROOT / "csrc/python/private_api.h").read_text()))
    assert exported == {"libcatlass_ep": ENTRY_POINTS | private, "_native": {"PyInit__native"}}
