"""The C++ folders are layers: a file includes only from its own folder and from those below it."""

import graphlib
import re
from pathlib import Path

SOURCES = Path(__file__).parents[1] / "csrc"
LAYERS = [
    *("python", "ep", "backends", "nodes", "guessing", "sampling", "quantizing"),
    *(
        "cpu/kernels",
        "registry",
        "cpu",
        "cpu/block",
        "cpu/schedule",
        "cpu/tile",
        "cpu/epilogue",
        "platform",
        "ops",
        "formats",
        "core",
        "include",
    ),
]
INCLUDES = {
    path.relative_to(SOURCES).as_posix(): [
        name for name in re.findall(r'#include "(.+)"', path.read_text()) if (SOURCES / name).exists()
    ]
    for path in SOURCES.rglob("*")
    if path.suffix in (".h", ".cpp", ".inl", ".cu", ".cuh") and "third_party" not in path.parts
}


def depth(file):
    return LAYERS.index(max((layer for layer in LAYERS if file.startswith(f"{layer}/")), key=len))


def test_includes_run_one_way():
    pairs = [(file, name) for file, names in INCLUDES.items() for name in names]
    assert len(pairs) > 100 and [(file, name) for file, name in pairs if depth(name) < depth(file)] == []
    graphlib.TopologicalSorter(INCLUDES).prepare()


def test_only_the_platform_folder_includes_a_systems_headers():
    system = re.compile(r"#include <(?!immintrin|arm_neon|std\w+\.h|pybind11|onnxruntime).+\.h>")
    users = {file for file in INCLUDES if system.search((SOURCES / file).read_text())}
    assert users == {f"platform/{name}.cpp" for name in ("linux", "macos", "posix", "windows", "x86")}


def test_only_the_provider_includes_onnxruntime():
    users = [file for file in INCLUDES if re.search(r"#include .onnxruntime", (SOURCES / file).read_text())]
    assert users and all(file.startswith("ep/") for file in users)
