"""Builds empty stand-ins for CANN's libraries in the given folder, so that the real torch_npu loads.

With them its schemas and Meta kernels work. Moving a tensor to the device crashes.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

EMPTY = ["hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel"]
FROM_CANN = re.compile(r"(acl|rt[A-Z]|Msprof|Hccl|_ZN?K?2ge)\w*")
RETURN_NULL = {"aclrtGetSocName", "aclAppLog"}


def undefined_symbols():
    package = Path(importlib.util.find_spec("torch_npu").origin).parent
    listing = subprocess.check_output(["nm", "-D", "-u", *package.rglob("*.so")], text=True)
    return sorted({word for word in listing.split() if FROM_CANN.fullmatch(word)})


def build(folder):
    folder.mkdir(parents=True, exist_ok=True)
    failing = [f"long {name}() {{ return {int(name not in RETURN_NULL)}; }}" for name in undefined_symbols()]
    for name, source in {"ascendcl": "\n".join(failing), **dict.fromkeys(EMPTY, "")}.items():
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / f"lib{name}.so"]
        subprocess.run(command, input=source, text=True, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
