"""Builds the sdist, and each system's wheels and archive, on one Linux machine and with zig's clang."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import pybind11
import ziglang
from provider_wheel import write_provider_wheel
from targets import PYTHONS, ROOT, TARGETS, UNRELEASED, VERSION, WORK, Target, fetch_python, run
from wheel.wheelfile import WheelFile

ORT_HEADERS = ROOT / "csrc" / "third_party" / "onnxruntime"


def compiled(name: str, versions: list[str]) -> Path:
    """The folder with the plugin, its header and a module for each Python."""
    target, work = TARGETS[name], WORK / name
    pythons = [fetch_python(target, version, work / "headers" / version, "--no-deps") for version in versions]
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_SYSTEM_NAME": target.system,
        "CMAKE_SYSTEM_PROCESSOR": target.processor,
        "CMAKE_CXX_COMPILER": f"{Path(ziglang.__file__).with_name('zig')};c++;-target;{target.triple}",
        "CMAKE_CXX_FLAGS": "-g0",
        "CMAKE_SHARED_LINKER_FLAGS": f"-s {target.link_flags}",
        "CMAKE_MODULE_LINKER_FLAGS": "-s",
        # zig's linker writes no list of dependencies.
        "CMAKE_LINK_DEPENDS_USE_LINKER": "OFF",
        "SKBUILD_PROJECT_VERSION": VERSION,
        "CATLASS_WERROR": "ON",
        "CATLASS_PYTHONS": ";".join(map(str, pythons)),
        "CATLASS_MODULE_SUFFIX": target.module_suffix,
        "PYBIND11_INCLUDE": pybind11.get_include(),
    }
    run(
        "cmake", "-G", "Ninja", "-S", ROOT, "-B", work / "cmake", *(f"-D{k}={v}" for k, v in settings.items())
    )
    run("cmake", "--build", work / "cmake")
    shutil.rmtree(work / "installed", ignore_errors=True)
    run("cmake", "--install", work / "cmake", "--prefix", work / "installed")
    return work / "installed" / "catlass_ep"


def write_wheel(pure: Path, native: Path, target: Target, version: str, out: Path) -> None:
    """``pure`` is a wheel of the Python code alone."""
    digits = version.replace(".", "")
    tag, module = (
        f"cp{digits}-cp{digits}-{target.wheel_tag}",
        f"_native{target.module_suffix.replace('*', digits)}",
    )
    with WheelFile(pure) as source, WheelFile(out / f"catlass_ep-{VERSION}-{tag}.whl", "w") as wheel:
        for path in sorted(native.rglob("*.*")):
            if path.name == module or not path.name.startswith("_native"):
                wheel.write(str(path), path.relative_to(native.parent).as_posix())
        for entry in source.infolist():
            content = source.read(entry)
            if entry.filename.endswith(".dist-info/WHEEL"):
                content = content.replace(b"py3-none-any", tag.encode()).replace(
                    b"Purelib: true", b"Purelib: false"
                )
            if entry.filename != source.record_path:
                wheel.writestr(entry, content)


def write_archive(name: str, native: Path, out: Path) -> None:
    """For C, C# and genai."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, f"catlass_ep-{VERSION}-{name}")
        shutil.copytree(native, folder / "lib", ignore=shutil.ignore_patterns("_native*", "include"))
        shutil.copytree(native / "include", folder / "include")
        shutil.copytree(ORT_HEADERS, folder / "include" / "onnxruntime")
        shutil.copy(ROOT / "LICENSE", folder)
        kind = "zip" if TARGETS[name].system == "Windows" else "gztar"
        shutil.make_archive(str(out / folder.name), kind, scratch, folder.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", choices=TARGETS, help=f"default: all but {UNRELEASED}")
    parser.add_argument("--python", action="append", choices=PYTHONS, help="default: all")
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    arguments = parser.parse_args()
    versions = arguments.python or list(PYTHONS)
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        out = Path(scratch)
        run(sys.executable, "-m", "build", "--no-isolation", "-Cwheel.cmake=false", "--outdir", out, ROOT)
        (pure,) = out.glob("*.whl")
        for name in arguments.target or [name for name in TARGETS if name != UNRELEASED]:
            native = compiled(name, versions)
            write_archive(name, native, out)
            (library,) = native.glob("*catlass_ep.*")
            write_provider_wheel(library, TARGETS[name].wheel_tag, out)
            for version in versions:
                write_wheel(pure, native, TARGETS[name], version, out)
        pure.unlink()
        arguments.out.mkdir(parents=True, exist_ok=True)
        for path in out.iterdir():
            shutil.move(path, arguments.out / path.name)


if __name__ == "__main__":
    main()
