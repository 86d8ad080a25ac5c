"""Runs pytest, with the other arguments, on a sanitized build: run_sanitized.py address|thread FOLDER ..."""

import os
import subprocess
import sys
import sysconfig


def runtime(name):
    return subprocess.check_output(
        [os.environ.get("CXX", "c++"), f"-print-file-name={name}"], text=True
    ).strip()


kind, build, *arguments = sys.argv[1:]
environment = os.environ | {
    # -S and -P below keep the editable install and the checkout from shadowing the sanitized build.
    "PYTHONPATH": os.pathsep.join([os.path.abspath(build), sysconfig.get_path("purelib")]),
    "LD_PRELOAD": f"{runtime(f'lib{kind[0]}san.so')} {runtime('libstdc++.so')}",
    # Recording a stack for each of Python's allocations would take most of the time.
    "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=1024"
    ":malloc_context_size=0",
    "TSAN_OPTIONS": "ignore_noninstrumented_modules=1:halt_on_error=1",
}
command = [sys.executable, "-S", "-P", "-m", "pytest", "-q", "--capture=sys", "-m", "not memory", *arguments]
sys.exit(subprocess.run(command, env=environment).returncode)
