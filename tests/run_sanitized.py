"""Runs pytest, with the other arguments, on a sanitized build: run_sanitized.py address|thread FOLDER ..."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

COMPILER = os.environ.get("CXX", "c++")


def runtime(name):
    return subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()


kind, build, *arguments = sys.argv[1:]
preloaded = [runtime(f"lib{kind[0]}san.so"), runtime("libstdc++.so")]
scratch = tempfile.TemporaryDirectory()
if kind == "address":
    preloaded.insert(0, f"{scratch.name}/throwing_new.so")
    source = Path(__file__).with_name("throwing_new.cpp")
    subprocess.run([COMPILER, "-std=c++20", "-shared", "-fPIC", source, "-o", preloaded[0]], check=True)
# An empty venv and a safe path keep the editable install and the checkout from shadowing the sanitized build.
# Unlike the interpreter's flags, they also reach pytest's workers and the processes that tests start.
venv.create(f"{scratch.name}/venv", symlinks=True)
environment = os.environ | {
    "CATLASS_SANITIZED_BUILD": os.path.abspath(build),
    "PYTHONSAFEPATH": "1",
    "PYTHONPATH": os.pathsep.join([os.path.abspath(build), sysconfig.get_path("purelib")]),
    "LD_PRELOAD": " ".join(preloaded),
    # Recording a stack for each of Python's allocations would take most of the time.
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=1024"
    ":malloc_context_size=0:verify_asan_link_order=0",
    "TSAN_OPTIONS": "ignore_noninstrumented_modules=1:halt_on_error=1",
}
python = f"{scratch.name}/venv/bin/python"
command = [python, "-m", "pytest", "-q", "--capture=sys", "-m", "not memory", *arguments]
with scratch:
    sys.exit(subprocess.run(command, env=environment).returncode)
