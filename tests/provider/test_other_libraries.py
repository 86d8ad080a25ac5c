"""The manual's lines for other libraries, each on onnxruntime-ep-catlass in a venv of its own."""

import json
import re
import subprocess
import sys
import sysconfig
from collections import Counter
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from systems import ROOT, provider_wheel

pytestmark = pytest.mark.slow

MANUALS_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SAME_IN_ONNX = "Xenova/all-MiniLM-L6-v2"
TORCH = f"torch=={metadata.version('torch')}"
# Without the limit on transformers, pip takes many minutes to find a version that optimum-onnx accepts.
REQUIREMENTS = {
    "fastembed": ["fastembed"],
    "sentence_transformers": ["sentence-transformers[onnx]", "transformers<4.58", "huggingface_hub<1", TORCH],
    "optimum": ["optimum-onnx[onnxruntime]", TORCH],
}
# fastembed knows only the models in its own list.
LIST_THE_MODEL = f"""
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
source = ModelSource(hf={SAME_IN_ONNX!r})
TextEmbedding.add_custom_model(source.hf, PoolingType.MEAN, True, source, 384)
"""
# Each library makes its own sessions, so their profiler is turned on behind its back.
PROFILE_SESSIONS = """
import importlib.util, numpy, onnxruntime
assert not importlib.util.find_spec("catlass_ep")
sessions = []
class Profiled(onnxruntime.InferenceSession):
    def __init__(self, model, sess_options=None, *arguments, **named):
        sess_options = sess_options or onnxruntime.SessionOptions()
        sess_options.enable_profiling = True
        super().__init__(model, sess_options, *arguments, **named)
        sessions.append(self)
onnxruntime.InferenceSession = Profiled
"""
ON_THE_CPU_PROVIDER = 'name, options = "CPUExecutionProvider", {}\n'
REPORT = """
numpy.save("vectors.npy", numpy.asarray(vectors))
print(sessions[-1].end_profiling())
"""


def manual_lines(containing):
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/getting-started.md").read_text(), re.M | re.S)
    (block,) = (block for block in blocks if containing in block)
    return block.replace(MANUALS_MODEL, SAME_IN_ONNX)


def new_venv(folder, requirements):
    """It borrows torch, which is large, and nothing else."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    (borrowed := folder / "borrowed").mkdir()
    for name in {file.parts[0] for file in metadata.files("torch")} - {".."}:
        (borrowed / name).symlink_to(metadata.distribution("torch").locate_file(name))
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
    (packages / "borrowed.pth").write_text(str(borrowed))
    python = folder / "venv/bin/python"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements],
        check=True,
    )
    return python


@pytest.mark.parametrize("library", REQUIREMENTS)
def test_the_library_runs_our_int8_kernels(library, tmp_path):
    python = new_venv(tmp_path, [provider_wheel(tmp_path / "wheel"), *REQUIREMENTS[library]])

    def run(choice):
        """The vectors, and the op types of the nodes that ran on each provider."""
        start = PROFILE_SESSIONS + (LIST_THE_MODEL if library == "fastembed" else "")
        program = start + choice + manual_lines(f"from {library}") + REPORT
        printed = subprocess.check_output([python, "-c", program], cwd=tmp_path, text=True)
        events = json.loads((tmp_path / printed.split()[-1]).read_text())
        nodes = [event["args"] for event in events if event["cat"] == "Node"]
        return np.load(tmp_path / "vectors.npy"), Counter(
            (node["provider"], node["op_name"]) for node in nodes
        )

    expected, _ = run(ON_THE_CPU_PROVIDER)
    found, nodes = run(manual_lines("register_provider"))
    assert any(provider == "CatlassExecutionProvider" for provider, _ in nodes)
    assert not [
        op for provider, op in nodes if provider == "CPUExecutionProvider" and re.search("MatMul|Gemm", op)
    ]
    # Float kernels would agree to 1e-6.
    assert np.linalg.norm(found - expected) > 1e-3 * np.linalg.norm(expected)
    cosines = np.vecdot(found, expected) / np.linalg.norm(found, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert cosines.min() > 0.999
