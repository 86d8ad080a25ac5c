"""A fresh Python for each system that we release for. Windows' runs under Wine, and Arm's under qemu."""

import contextlib
import os
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

from catlass_ep._provider.system import locked

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "release"))
from targets import TARGETS, WORK, fetch_python  # noqa: E402

_WINE = {
    "WINEPREFIX": str(WORK / "wine"),
    "WINEDEBUG": "-all",
    # No Mono, browser or debugger, and the C runtime that came with Python.
    "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;"
    "ucrtbase,msvcp140,msvcp140_1,vcruntime140,vcruntime140_1=n,b",
    "LC_ALL": "C.UTF-8",
}


_NEOVERSE_N1 = """processor\t: {}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x3
CPU part\t: 0xd0c
CPU revision\t: 1

"""
# Rust's library, and so tokenizers, needs this function of Windows 10. Wine has it only from 8.13 on.
_RANDOM = """
unsigned char SystemFunction036(void*, unsigned);
__declspec(dllexport) int ProcessPrng(void* data, unsigned size) { return SystemFunction036(data, size); }
"""


# Python 3.12 and later use two more that Wine 8 lacks, but can do without them.
_START_UP = "import sys, _winapi; vars(_winapi).pop('CopyFile2', None); sys.modules['_wmi'] = None"


def _prepare_wine(environment, python):
    (python / "Lib/sitecustomize.py").write_text(_START_UP)
    (WORK / "wine").mkdir(exist_ok=True)
    # Wine's own processes start here and stay a while. Started by a command, they would hold its pipes open.
    quiet = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run(["wineserver", "-p300"], **quiet)
    subprocess.run(["wine", "winecfg", "-v", "win10"], check=True, **quiet)
    if not (library := WORK / "wine/drive_c/windows/system32/bcryptprimitives.dll").exists():
        (source := WORK / "wine/random.c").write_text(_RANDOM)
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]
        subprocess.run([*compiler, "-O2", "-shared", source, "-ladvapi32", "-o", library], check=True)


def _arm_root():
    """qemu looks here first for any absolute path. onnxruntime crashes on an x86 CPU's description."""
    (root := WORK / "arm-root").joinpath("proc").mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    (root / "proc/cpuinfo").write_text("".join(map(_NEOVERSE_N1.format, range(os.cpu_count()))))
    return root


def provider_wheel(out):
    """That of onnxruntime-ep-catlass, as `make provider-wheel` writes it."""
    command = [sys.executable, ROOT / "release" / "provider_wheel.py", "--out", out]
    subprocess.run(command, check=True)
    (path,) = out.iterdir()
    return path


def built(pattern):
    (path,) = (ROOT / "dist").glob(pattern)
    return path


class System:
    """Commands run in ``folder``, where `venv` is a new environment."""

    def __init__(self, name, version, folder):
        self.target, self.version, self.folder = TARGETS[name], version, folder
        self.is_windows, self.is_native = name.startswith("windows"), name == "linux-x86_64"
        self.wheel = built(f"*-cp{version.replace('.', '')}-{self.target.wheel_tag}.whl")
        self.provider_wheel = built(f"onnxruntime_ep_catlass-*-py3-none-{self.target.wheel_tag}.whl")
        self.environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
        # Two tests may run at once.
        with locked(WORK, waits=True):
            base = self._base = fetch_python(self.target, version, WORK / name / "python" / version)
            if self.is_windows:
                self.environment |= _WINE | {"WINEPATH": str(base / "Library/bin")}
                _prepare_wine(self.environment, base)
        if self.is_windows:
            self.python, self.command = (["wine", f"venv/Scripts/{x}.exe"] for x in ("python", "catlass-ep"))
            self._packages, base_python = folder / "venv/Lib/site-packages", ["wine", base / "python.exe"]
        else:
            emulator = [] if self.is_native else ["qemu-aarch64", "-L", _arm_root(), "-cpu", "neoverse-n1"]
            self.python = [*emulator, folder / "venv/bin/python"]
            self.command = [*self.python, "venv/bin/catlass-ep"]
            self._packages = folder / f"venv/lib/python{version}/site-packages"
            base_python = [*emulator, base / "bin/python"]
        self.run(*base_python, "-m", "venv", "--without-pip", "venv")

    def run(self, *command, status=0):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=self.environment,
            capture_output=True,
            input="",
            encoding="utf-8",
            errors="replace",
        )
        assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
        return done

    def add(self, *requirements):
        """This machine's pip is quicker than an emulated one, and knows the way to the index."""
        tags = [self.target.wheel_tag]
        if not self.is_windows:
            tags = [
                f"manylinux{x}_{self.target.processor}" for x in ("2014", *(f"_2_{n}" for n in range(17, 37)))
            ]
        platform = [f"--platform={tag}" for tag in tags] + [
            f"--python-version={self.version}",
            "--only-binary=:all:",
        ]
        self.run(
            sys.executable,
            "-m",
            "pip",
            "install",
            "--no-compile",
            "--target",
            self._packages,
            *platform,
            *requirements,
        )

    def install_wheel(self):
        with zipfile.ZipFile(self.wheel) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("METADATA"))
            needed = [
                x
                for x in message_from_bytes(archive.read(name)).get_all("Requires-Dist")
                if "extra ==" not in x
            ]
        # pip reads markers for the machine that it runs on.
        self.add("pip", *needed, *["colorama"] * self.is_windows)
        if not (self.is_native or self.is_windows):
            # Bytecode is the same everywhere, and qemu would take minutes to make it.
            with locked(WORK, waits=True):
                native = fetch_python(
                    TARGETS["linux-x86_64"], self.version, WORK / "linux-x86_64/python" / self.version
                )
            unused = "/tests?/|transformers/models/(?!auto|llama|gpt2|__init__)"
            folders = self._packages, self._base / f"lib/python{self.version}"
            subprocess.run([native / "bin/python", "-m", "compileall", "-qq", "-x", unused, *folders])
        # The system's own pip must accept the wheel's tag, and find its requirements met.
        self.run(*self.python, "-m", "pip", "install", "--no-index", "--no-compile", self.wheel)
