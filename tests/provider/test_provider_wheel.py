"""The wheel of onnxruntime-ep-catlass, made from the library that is built already."""

import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from nodes import StockNode, normal
from systems import provider_wheel

import catlass_ep
from catlass_ep import InputError

USE_THIN = """
import numpy as np, onnxruntime as ort, onnxruntime_ep_catlass as thin
provider = thin.register_provider({"strict": True, "compute": "fp32"})
sess_options = ort.SessionOptions()
sess_options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
session = ort.InferenceSession("model.onnx", sess_options, [provider])
assert session.get_providers()[0] == thin.get_ep_name() and thin.get_ep_names() == [thin.get_ep_name()]
np.save("y.npy", session.run(None, dict(np.load("x.npz")))[0])
"""
USE_FULL = """
import catlass_ep
assert [node.kernel for node in catlass_ep.explain("model.onnx", {"strict": 1})] == ["auto"]
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return provider_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("Zoë's packages")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-index", "--target", folder, wheel], check=True
    )
    return folder


@pytest.fixture
def case(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = StockNode("MatMul", {"x": normal(rng, 2, 64), "w": normal(rng, 64, 8)}, "w")
    onnx.save(case.model, "model.onnx")
    np.savez("x.npz", **case.feeds)
    return case


def run(program, *folders, flags=()):
    program = f"import sys; sys.path += {list(map(str, folders))}\n{program}"
    return subprocess.run([sys.executable, *flags, "-c", program], capture_output=True, text=True)


def test_the_wheel_is_for_any_python_and_depends_on_nothing(wheel):
    assert wheel.name.startswith(f"onnxruntime_ep_catlass-{catlass_ep.__version__}-py3-none-")
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (archive.read(name) for name in archive.namelist() if name.endswith("METADATA"))
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert not any(field.startswith("Requires") for field in message_from_bytes(metadata))
    library = Path(catlass_ep.get_library_path()).name
    assert files == {f"onnxruntime_ep_catlass/{name}" for name in ("__init__.py", "py.typed", library)}


def test_its_helpers_need_no_other_package(installed):
    program = "import onnxruntime_ep_catlass as thin; print(thin.get_library_path(), *thin.get_ep_names())"
    done = run(program, installed, flags=["-I", "-S"])
    assert done.stdout == f"{next(installed.glob('*/*.so'))} CatlassExecutionProvider\n", done.stderr


def test_it_runs_with_onnxruntime_alone_and_refuses_a_wrong_option(installed, case, tmp_path):
    (others := tmp_path / "others").mkdir()
    for module in (np, ort):
        for path in Path(module.__file__).parents[1].glob(f"{module.__name__}*"):
            (others / path.name).symlink_to(path)
    done = run(USE_THIN + "thin.register_provider({'weight': 'int8'})", installed, others, flags=["-I", "-S"])
    np.testing.assert_array_equal(np.load("y.npy"), case.run(strict=1)[0])
    assert "unknown option 'weight'; did you mean 'weights'" in done.stderr


@pytest.mark.parametrize(
    "program", [USE_THIN + USE_FULL, USE_FULL + USE_THIN], ids=["thin first", "thin last"]
)
class TestBesideCatlassEp:
    def test_the_two_share_one_library(self, program, installed, case):
        done = run(program + "assert thin.get_library_path() == catlass_ep.get_library_path()", installed)
        assert done.returncode == 0, done.stderr

    def test_two_versions_are_refused_in_one_process(self, program, installed, case, tmp_path):
        newer = shutil.copytree(installed, tmp_path / "newer")
        (metadata,) = newer.glob("*/METADATA")
        metadata.write_text(
            metadata.read_text().replace(f"\nVersion: {catlass_ep.__version__}", "\nVersion: 99")
        )
        assert "onnxruntime-ep-catlass 99 cannot be used in one process" in run(program, newer).stderr


def test_catlass_ep_refuses_to_run_on_a_second_copy_of_the_library(installed, case):
    register = f"ort.register_execution_provider_library('copy', {str(next(installed.glob('*/*.so')))!r})"
    done = run(f"import onnxruntime as ort; from catlass_ep import _native; {register}{USE_FULL}")
    assert "register catlass_ep.get_library_path()" in done.stderr


def test_catlass_ep_has_the_same_helper(case):
    provider = catlass_ep.register_provider({"strict": True})
    assert provider == ("CatlassExecutionProvider", {"strict": "1"})
    with pytest.raises(InputError, match="weights is 'int7'"):
        catlass_ep.register_provider({"weights": "int7"})
