"""Native kernels from a user's library. tests/test_manual.py builds and runs the manual's example too."""

import ctypes
import gc
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from models import edit_json
from nodes import OneNode, normal
from test_manual import ROOT, blocks

import catlass_ep
from catlass_ep import LLM, InputError, compare, explain
from catlass_ep import custom_ops as ops
from catlass_ep._provider.machine import cpu_name

SOURCE = Path(__file__).parents[1] / "kernel_library.c"


def build(source, library, *flags):
    environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
    command = [
        "cc",
        "-std=c99",
        "-Wall",
        "-Werror",
        "-shared",
        "-fPIC",
        f"-I{catlass_ep.get_include()}",
        *flags,
    ]
    subprocess.run([*command, source, "-o", library, "-lm"], check=True, env=environment)
    return str(library)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build(SOURCE, tmp_path_factory.mktemp("my kernels") / "faults.so", "-Wextra", "-pedantic")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    source = tmp_path_factory.mktemp("example") / "mine.c"
    source.write_text(blocks(ROOT / "docs" / "own-kernels.md", "c")[0])
    return build(source, source.with_suffix(".so"))


@pytest.fixture
def gate(rng):
    return OneNode(ops.gated_activation, gate=normal(rng, 300, 999), up=normal(rng, 300, 999))


def test_the_example_is_right_and_tune_times_it(example, tiny_export, tmp_path, cli):
    options = {"kernel_library": example, "kernel.op.RmsNorm": "mine"}
    result = compare(tiny_export, options=options, tokens=40)
    assert result.passed and {node.kernel for node in result.nodes if node.op_type == "RmsNorm"} == {"mine"}
    logits = [
        LLM(tiny_export / "model.onnx", own | {"compute": "fp32"}).logits([1, 2, 3]) for own in (options, {})
    ]
    np.testing.assert_allclose(*logits, atol=2e-3)
    out = cli(
        "tune",
        tiny_export,
        "-o",
        f"kernel_library={example}",
        "--out",
        tmp_path / "t",
        "--prefill",
        8,
        "--json",
    )[1]
    norms = [contest for contest in json.loads(out)["contests"] if contest["signature"].startswith("RmsNorm")]
    assert norms and all(set(contest["seconds"]) == {"basic", "mine"} for contest in norms)


def test_a_kernel_takes_its_nodes_and_is_prepared_and_released_once(library, tiny_export, cli):
    options, counts = {"kernel_library": library, "kernel.op.RmsNorm": "sevens"}, ctypes.CDLL(library)
    prepared, released = (ctypes.c_int.in_dll(counts, name) for name in ("prepared", "released"))
    llm = LLM(tiny_export, options)
    assert len(set(llm.stream([1, 2], 5, True))) == 1 and (prepared.value, released.value) == (1, 0)
    del llm
    gc.collect()
    assert (prepared.value, released.value) == (1, 1)
    norms = {node.name: node for node in explain(tiny_export, options) if node.op_type == "RmsNorm"}
    assert norms.pop("model.norm").kernel == "sevens"
    assert {(node.kernel, node.note) for node in norms.values()} == {
        ("basic", "the kernel 'sevens' declines it: it is not the last")
    }
    assert (
        "4 of those keep their default"
        in cli("explain", tiny_export, *(f"-o{k}={v}" for k, v in options.items()))[1]
    )
    assert compare(tiny_export, options=options, tokens=20).first_bad.name == "model.norm"


def test_a_kernel_may_use_our_threads_also_in_a_direct_call(library, gate):
    options = {"kernel_library": library, "kernel.op.GatedActivation": "sevens", "threads": 2}
    assert (catlass_ep.kernels.gated_activation(**gate.arguments, options=options) == 7).all()
    seen = ctypes.c_int.in_dll(ctypes.CDLL(library), "threads_seen")
    assert any((gate.run(**options)[0] == 7).all() and seen.value == 3 for _ in range(50))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("picky", "finds no node .* 'node', the kernel 'picky' declines it: it is not the last"),
        ("confused", "'node': the kernel asks for the attribute 'activation' as an integer"),
        ("unprepared", "'node': the kernel 'unprepared' failed to prepare: no table"),
        ("failing", "'node': the kernel 'failing' failed: it broke"),
        ("idle", "'node': the kernel 'idle' did not ask for output 0"),
        ("twice", "'node': the kernel asks for output 0, which the node lacks or has got already"),
        ("sevns", "did you mean 'sevens'"),
    ],
)
def test_a_failing_kernel_is_a_clear_error(library, gate, kernel, message):
    with pytest.raises(Exception, match=message):
        gate.run(kernel_library=library, **{"kernel.op.GatedActivation": kernel})


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("-DANOTHER_VERSION", "built with version 99 of catlass_kernel.h, but this release needs version 1"),
        ("-Dcatlass_kernels=other", "has no function catlass_kernels"),
        ('-DFIRST="RMSNorm","a"', "for the op 'RMSNorm'; did you mean"),
        ('-DFIRST="RmsNorm","basic"', "RmsNorm has a kernel 'basic' already"),
        ('-DFIRST="RmsNorm","a b"', "only letters, digits and underscores"),
        ('-DFIRST="GatedActivation","idle"', "lists 'idle' twice"),
        ('-DFIRST=0,"a"', "lacks an op type"),
    ],
)
def test_a_bad_library_is_refused(tmp_path, gate, flag, message):
    with pytest.raises(InputError, match=f"option kernel_library is .*bad.so.*{message}"):
        gate.run(kernel_library=build(SOURCE, tmp_path / "bad.so", flag))


def test_a_file_that_is_no_library_is_refused(gate, tmp_path):
    for path, message in [
        (tmp_path / "absent.so", "no such file"),
        (SOURCE, "invalid ELF header"),
        ("libm.so.6", "no such"),
    ]:
        with pytest.raises(InputError, match=message):
            gate.run(kernel_library=path)


def test_a_library_that_is_cut_short_is_refused(library, gate, tmp_path):
    whole = Path(library).read_bytes()
    for size in (0, 30, 100, 1000, 5000, len(whole) // 2):
        (path := tmp_path / f"{size}.so").write_bytes(whole[:size])
        with pytest.raises(InputError, match=f"{size}.so.*(short|cannot read file data)"):
            gate.run(kernel_library=path)


UNDER_GENAI = """
import sys, onnxruntime_genai as genai, catlass_ep
genai.register_execution_provider_library(catlass_ep.get_ep_name(), catlass_ep.get_library_path())
try:
    model = genai.Model(sys.argv[1])
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens([1, 2])
    generator.generate_next_token()
    print(len(generator.get_sequence(0)))
except RuntimeError as error:
    print(error)
print("loaded" if "planted.so" in open("/proc/self/maps").read() else "clean")
"""


def test_no_folder_and_no_tuning_file_loads_a_library(example, tiny_export, tmp_path):
    folder, copy = (
        shutil.copytree(tiny_export, tmp_path / "out"),
        shutil.copy(example, tmp_path / "planted.so"),
    )
    planted = {catlass_ep.get_ep_name(): {"kernel_library": str(copy), "kernel.op.RmsNorm": "mine"}}
    edit_json(
        folder / "genai_config.json",
        lambda file: file["model"]["decoder"].update(session_options={"provider_options": [planted]}),
    )
    LLM(folder).logits([1])
    signature = "RmsNorm float32 float32[72]"
    (tmp_path / "t").write_text(
        f"catlass_ep_tuning 1\ncpu {cpu_name()}\nisa portable\nuse mine 1 {signature}\nend"
    )
    with pytest.raises(InputError, match=r"kernel 'mine', .* needs the option kernel_library"):
        LLM(folder, {"tuning_file": tmp_path / "t", "isa": "portable"})
    assert "planted.so" not in Path("/proc/self/maps").read_text()

    def under_genai(**environment):
        command = [sys.executable, "-c", UNDER_GENAI, folder]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment).stdout

    assert "also set the environment variable" in (refusal := under_genai()) and "clean" in refusal
    assert under_genai(CATLASS_EP_KERNEL_LIBRARY=str(copy)).split() == ["3", "loaded"]
