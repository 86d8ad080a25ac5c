import os
import subprocess
import sys
from pathlib import Path

import pytest
from models import assert_refused

from catlass_ep import InputError, explain

TESTS = Path(__file__).parents[1]


def python(*arguments, library):
    """onnxruntime asks for our devices once, so each library needs a process of its own."""
    environment = os.environ | {"CATLASS_EP_CUDA_LIBRARY": str(library)}
    return subprocess.run([sys.executable, "-m", *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_on_a_fake_gpu(tmp_path):
    fake, sources = tmp_path / "fake.so", TESTS.parent / "csrc"
    build = ["c++", "-std=c++20", "-shared", "-fPIC", "-Wall", "-Werror", f"-I{sources}", "-o", fake]
    subprocess.run([*build, TESTS / "cuda" / "fake_gpu.cpp"], check=True)
    done = python("pytest", "-q", "-pno:cacheprovider", TESTS / "cuda" / "on_fake.py", library=fake)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-1000:]


@pytest.mark.parametrize(
    ("content", "words"), [(None, "this release has none"), (b"text", "cannot load its library")]
)
def test_a_missing_or_broken_library_is_named(content, words, tiny_export, tmp_path):
    library = tmp_path / "libcatlass_cuda.so"
    if content:
        library.write_bytes(content)
    done = python("catlass_ep", "generate", tiny_export, "--prompt=a", "-obackend=cuda", library=library)
    assert_refused((done.returncode, done.stdout, done.stderr), words, str(library))


def test_what_serves_only_the_cpu_is_refused(tiny_export, cli):
    for key, value in [("compute", "fp32"), ("tuning_file", "any.json")]:
        with pytest.raises(InputError, match="backend=cuda"):
            explain(tiny_export, {"backend": "cuda", key: value})
    with pytest.raises(InputError, match="QuantLinear is 'cuda_gemm'"):
        explain(tiny_export, {"kernel.op.QuantLinear": "cuda_gemm"})
    assert_refused(cli("tune", tiny_export, "-obackend=cuda"), "tune", "backend=cuda")
    assert_refused(cli("explain", tiny_export, "--profile", "-obackend=cuda"), "--profile", "backend=cuda")
