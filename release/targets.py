"""The systems that we build for, and their Pythons."""

import subprocess
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
VERSION = PROJECT["version"]
WORK = ROOT / "build" / "release"
# Those that onnxruntime has wheels for.
PYTHONS = ("3.11", "3.12", "3.13", "3.14")


@dataclass(frozen=True)
class Target:
    system: str  # as CMake names it
    processor: str
    triple: str  # for zig. On Linux it ends in the oldest glibc, which is onnxruntime's too.
    wheel_tag: str
    conda_platform: str
    module_suffix: str  # * stands for Python's version
    link_flags: str = ""


TARGETS = {
    "linux-x86_64": Target(
        "Linux",
        "x86_64",
        "x86_64-linux-gnu.2.28",
        "manylinux_2_28_x86_64",
        "linux-64",
        ".cpython-*-x86_64-linux-gnu.so",
        # zig's runtime would replace glibc's memset and mathematics with slower ones.
        "-rtlib=none",
    ),
    "linux-aarch64": Target(
        "Linux",
        "aarch64",
        "aarch64-linux-gnu.2.28",
        "manylinux_2_28_aarch64",
        "linux-aarch64",
        ".cpython-*-aarch64-linux-gnu.so",
    ),
    "windows-x86_64": Target(
        "Windows", "AMD64", "x86_64-windows-gnu", "win_amd64", "win-64", ".cp*-win_amd64.pyd"
    ),
    "macos-arm64": Target(
        "Darwin", "arm64", "aarch64-macos.14.0", "macosx_14_0_arm64", "osx-arm64", ".cpython-*-darwin.so"
    ),
}
# It compiles and links, but has never run.
UNRELEASED = "macos-arm64"


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def fetch_python(target: Target, version: str, folder: Path, *more: str) -> Path:
    """conda-forge's, which has one for each system. ``more`` goes to micromamba."""
    if not (done := folder / "fetched").exists():
        # Not the free-threaded build, whose name ends in t.
        build = "*_cpython" if version < "3.13" else f"*_cp{version.replace('.', '')}"
        place = ("--platform", target.conda_platform, "--prefix", folder, "--channel", "conda-forge")
        run("micromamba", "create", "--quiet", "--yes", *place, f"python={version}.*={build}", *more)
        done.touch()
    return folder
