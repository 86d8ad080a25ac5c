"""Runs the kernel tests on a sanitized build that `make test-full` installed in the given folder."""

import os
import subprocess
import sys
import sysconfig

TESTS = [
    "definitions",
    "edges",
    "library_edges",
    "formats",
    "plugin",
    "repeatability",
    "stock_matmul",
    "stock_attention",
    "onnx_backend",
    "choosing_kernels",
    "tuning",
    "batching",
    "work_sharing",
]


def runtime(name):
    return subprocess.check_output(
        [os.environ.get("CXX", "c++"), f"-print-file-name={name}"], text=True
    ).strip()


environment = os.environ | {
    # -S and -P below keep the editable install and the checkout from shadowing the sanitized build.
    "PYTHONPATH": os.pathsep.join([os.path.abspath(sys.argv[1]), sysconfig.get_path("purelib")]),
    "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
    "ASAN_OPTIONS": "detect_leaks=0",
    "CATLASS_TEST_EXAMPLES": os.environ.get("CATLASS_TEST_EXAMPLES", "200"),
}
files = [f"tests/test_{name}.py" for name in TESTS]
command = [sys.executable, "-S", "-P", "-m", "pytest", "-q", "--capture=sys", "-m", "not memory", *files]
sys.exit(subprocess.run(command, env=environment).returncode)
