"""Each way to install, in a clean venv outside the checkout. `make test-packages` runs this on dist/."""

import json
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import time
import urllib.request
import zipfile

import numpy as np
import onnx
import pytest
from huggingface_hub import snapshot_download
from models import SMOLLM_135M
from nodes import StockNode, normal
from systems import ROOT, TARGETS, System, built

from catlass_ep._tools.compare.distance import overall_error

ENTRY_POINTS = {"CreateEpFactories", "ReleaseEpFactory", "RegisterCustomOps"}
QUESTION = "What is the capital of France?"
KERNEL_TESTS = (
    "chains definitions edges formats int8_attention library_edges repeatability rotated shortcuts "
    "stock_attention stock_layers stock_matmul tall_products"
)
# These need the docs, torch, the hub or fork.
NEED_MORE = "not (reference_page or padded_batch or real_model or after_a_fork)"
IS_INSTALLED = """import os, pathlib, sys
assert any(os.path.samefile(folder, "venv") for folder in pathlib.Path(sys.argv[1]).parents)"""

USE_BOTH = """import catlass_ep, onnxruntime_ep_catlass
onnxruntime_ep_catlass.register_provider()
assert any(node.kernel for node in catlass_ep.explain("out"))"""


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "Zoë's 模型 folder").mkdir()
    yield path
    shutil.rmtree(path)


def served(system, model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*system.command, "serve", model, "--port", str(port)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    server = subprocess.Popen(command, cwd=system.folder, env=system.environment, **pipes)
    body = {
        "model": model,
        "messages": [{"role": "user", "content": QUESTION}],
        "max_tokens": 24,
        "temperature": 0,
    }
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    try:
        for _ in range(300):
            try:
                with urllib.request.urlopen(request) as response:
                    return json.load(response)["choices"][0]["message"]["content"]
            except OSError as error:
                assert server.poll() is None, server.stdout.read()
                assert not hasattr(error, "code"), error
                time.sleep(1)
        raise AssertionError("the server never answered")
    finally:
        # On Windows, the command's launcher has children.
        subprocess.run(["pkill", "-KILL", "-f", f"serve {model} --port {port}"])
        server.wait()


def use(system, checkpoint, knows_paris, *export):
    def command(*arguments, status=0):
        return system.run(*system.command, *arguments, status=status)

    library = json.loads(command("info", "--json").stdout)["library"]
    # The system's own Python reads the path, which on Windows is a short name.
    system.run(*system.python, "-c", IS_INSTALLED, library)
    shutil.copytree(checkpoint, system.folder / "checkpoint")
    # The second export replaces the first.
    command("export", "checkpoint", "out", "--quant", "w8a8", "--method", "rtn")
    command("export", "checkpoint", "out", *export)
    assert not list(system.folder.glob("out/.catlass-*"))
    answer = command("generate", "out", "-p", QUESTION, "-n", 24).stdout.strip()
    assert ("Paris" in answer or not knows_paris) and served(system, "out").split() == answer.split()
    assert "PASSED" in command("compare", "out", "--tokens", 16, "--html", "report.html").stdout
    return command


@pytest.fixture(scope="session")
def smollm_checkpoint():
    return snapshot_download(SMOLLM_135M, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"])


@pytest.mark.parametrize("name", ["linux-x86_64", "windows-x86_64"])
def test_a_wheel_exports_answers_serves_and_compares(name, folder, smollm_checkpoint):
    system = System(name, "3.11", folder)
    system.install_wheel()
    # The two distributions share no file, and either may register the provider for the other.
    system.run(*system.python, "-m", "pip", "install", "--no-index", system.provider_wheel)
    command = use(system, smollm_checkpoint, True)
    system.run(*system.python, "-c", USE_BOTH)
    (folder / "prompts.txt").write_text("Où est Paris ?\r\n你好\r\n", "utf-8")
    for _ in range(2):
        command("generate", "out", "--prompts", "prompts.txt", "--output", "réponses.jsonl", "-n", 4)
    assert len((folder / "réponses.jsonl").read_bytes().splitlines()) == 2
    command("tune", "out", "--out", "réglé.tuning")
    command("generate", "out", "-p", "a", "-n", 2, "-o", "tuning_file=réglé.tuning")
    refusal = command("generate", "out", "-p", "a", "-o", "backend=ascend", status=2).stderr
    assert "install catlass-ep[ascend]" in refusal


@pytest.mark.parametrize(
    ("name", "version"),
    [(name, f"3.{minor}") for name in ("linux-x86_64", "windows-x86_64") for minor in (12, 13, 14)]
    + [("linux-aarch64", f"3.{minor}") for minor in (11, 12, 13, 14)],
)
def test_each_other_wheel_does_so_with_a_tiny_model(name, version, folder, tiny_checkpoint):
    system = System(name, version, folder)
    system.install_wheel()
    # Calibrating would take minutes under qemu.
    use(system, tiny_checkpoint, False, *["--method", "rtn"] if "aarch64" in name else ["--verify"])


@pytest.mark.parametrize("name", ["linux-x86_64", "windows-x86_64", "linux-aarch64"])
def test_the_kernel_tests_pass_on_a_wheel(name, folder):
    system = System(name, "3.11", folder)
    if "aarch64" in name:
        # Even so, qemu takes about ten minutes.
        system.environment["CATLASS_TEST_EXAMPLES"] = "3"
    system.install_wheel()
    system.add("pytest", "hypothesis")
    shutil.copytree(ROOT / "tests", folder / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    files = [f"tests/operators/test_{name}.py" for name in KERNEL_TESTS.split()]
    print(
        system.run(
            *system.python,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-m",
            "not slow and not memory",
            "-k",
            NEED_MORE,
            *files,
        ).stdout[-200:]
    )


USE_THE_PROVIDER_ALONE = """
import numpy as np, onnxruntime as ort, onnxruntime_ep_catlass as catlass
provider = catlass.register_provider({"weights": "int8"})
session = ort.InferenceSession("model.onnx", providers=[provider], enable_fallback=False)
np.save("y.npy", session.run(None, dict(np.load("x.npz")))[0])
"""


@pytest.mark.parametrize("version", ["3.11", "3.14"])
@pytest.mark.parametrize("name", ["linux-x86_64", "windows-x86_64", "linux-aarch64"])
def test_the_provider_alone_needs_only_onnxruntime(name, version, folder, rng):
    system = System(name, version, folder)
    system.add("pip", "onnxruntime")
    system.run(*system.python, "-m", "pip", "install", "--no-index", system.provider_wheel)
    case = StockNode("MatMul", {"x": normal(rng, 9, 256), "w": normal(rng, 256, 64)}, "w")
    onnx.save(case.model, folder / "model.onnx")
    np.savez(folder / "x.npz", **case.feeds)
    system.run(*system.python, "-c", USE_THE_PROVIDER_ALONE)
    # The CPU provider would be exact.
    assert 1e-3 < overall_error(np.load(folder / "y.npy"), case.run_stock()[0]) < 2e-2


@pytest.mark.parametrize("name", ["linux-x86_64", "windows-x86_64", "linux-aarch64"])
def test_both_distributions_hold_the_same_library(name):
    libraries = []
    for pattern in ("catlass_ep-*-cp311-cp311", "onnxruntime_ep_catlass-*-py3-none"):
        with zipfile.ZipFile(built(f"{pattern}-{TARGETS[name].wheel_tag}.whl")) as archive:
            (member,) = filter(re.compile(r"catlass_ep\.(so|dll)$").search, archive.namelist())
            libraries.append(archive.read(member))
    assert libraries[0] == libraries[1]


@pytest.mark.parametrize("way", ["sdist", "git"])
def test_an_install_from_source_works(way, folder, tiny_checkpoint):
    system = System("linux-x86_64", "3.11", folder)
    source = built("catlass_ep-*[0-9].[0-9].tar.gz") if way == "sdist" else f"git+{ROOT.as_uri()}"
    pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python"]
    system.run(*pip, "install", "--no-compile", source)
    packages = {x["name"] for x in json.loads(system.run(*pip, "list", "--format=json").stdout)}
    assert "onnxruntime" in packages and not packages & {"torch", "torch-npu", "torch_npu"}
    command = use(system, tiny_checkpoint, False)
    for old in ("1.24.1", "1.20.1") if way == "sdist" else ():
        system.run(*pip, "install", f"onnxruntime=={old}")
        for arguments in (["info"], ["generate", "out", "-p", "a"], ["explain", "out"], ["compare", "out"]):
            assert f"onnxruntime {old}, but catlass_ep needs 1.25" in command(*arguments, status=2).stderr


def output_of(*command):
    return subprocess.check_output(list(map(str, command)), text=True)


@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
def test_a_linux_wheel_is_manylinux_and_exports_only_its_entry_points(processor, tmp_path):
    wheel = built(f"*-cp311-manylinux*{processor}.whl")
    audit = " ".join(output_of(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert int(re.search(r'platform tag: "manylinux_2_(\d+)', audit)[1]) <= 28
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"catlass_ep"}
        archive.extractall(tmp_path)
    exported = {
        path.name.split(".")[0]: set(output_of("nm", "-D", "--defined-only", "-j", path).split())
        for path in tmp_path.rglob("*.so")
    }
    private = set(re.findall(r"\bcatlass_\w+(?=\()", (ROOT / "csrc/python/private_api.h").read_text()))
    assert exported == {"libcatlass_ep": ENTRY_POINTS | private, "_native": {"PyInit__native"}}


def test_each_archive_has_the_library_and_the_headers():
    for name in ("linux-x86_64", "linux-aarch64", "windows-x86_64"):
        path = built(f"*-{name}.*")
        with (zipfile.ZipFile if "windows" in name else tarfile.open)(path) as archive:
            names = {
                x.partition("/")[2] for x in (archive.namelist() if "windows" in name else archive.getnames())
            }
        library = "lib/catlass_ep.dll" if "windows" in name else "lib/libcatlass_ep.so"
        assert {
            library,
            "include/catlass_kernel.h",
            "include/onnxruntime/onnxruntime_c_api.h",
            "LICENSE",
        } < names
        assert not any("_native" in x for x in names)
