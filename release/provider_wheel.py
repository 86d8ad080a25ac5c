"""Writes the wheel of onnxruntime-ep-catlass: the plugin library alone, for any Python."""

import argparse
import sysconfig
from pathlib import Path

from targets import PROJECT, ROOT, VERSION
from wheel.wheelfile import WheelFile

_PACKAGE = "onnxruntime_ep_catlass"
_HELPERS = ROOT / "catlass_ep" / "_provider" / "library.py"
_METADATA = f"""\
Metadata-Version: 2.4
Name: onnxruntime-ep-catlass
Version: {VERSION}
Summary: CatlassExecutionProvider, a plugin with fast quantized kernels for onnxruntime 1.25 or later
License-Expression: {PROJECT["license"]}
"""
_WHEEL = """\
Wheel-Version: 1.0
Generator: catlass_ep
Root-Is-Purelib: false
"""


def write_provider_wheel(library: Path, platform_tag: str, out: Path) -> Path:
    tag = f"py3-none-{platform_tag}"
    path = out / f"{_PACKAGE}-{VERSION}-{tag}.whl"
    unfinished = out / "unfinished" / path.name
    unfinished.parent.mkdir(parents=True, exist_ok=True)
    licenses = PROJECT["license-files"]
    with WheelFile(unfinished, "w") as wheel:
        wheel.write(str(_HELPERS), f"{_PACKAGE}/__init__.py")
        wheel.write(str(library), f"{_PACKAGE}/{library.name}")
        wheel.writestr(f"{_PACKAGE}/py.typed", "")
        for name in licenses:
            wheel.write(str(ROOT / name), f"{wheel.dist_info_path}/licenses/{name}")
        license_lines = "".join(f"License-File: {name}\n" for name in licenses)
        wheel.writestr(f"{wheel.dist_info_path}/METADATA", _METADATA + license_lines)
        wheel.writestr(f"{wheel.dist_info_path}/WHEEL", f"{_WHEEL}Tag: {tag}\n")
    unfinished.replace(path)
    unfinished.parent.rmdir()
    return path


def main() -> None:
    """Packs the library of the installed catlass_ep, which was built for this machine's system."""
    import catlass_ep

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "provider")
    platform_tag = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    print(write_provider_wheel(Path(catlass_ep.get_library_path()), platform_tag, parser.parse_args().out))


if __name__ == "__main__":
    main()
