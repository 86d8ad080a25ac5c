"""Containers, forked children and the hub's symbolic links."""

import os
import subprocess
import sys

import numpy as np
import pytest

import catlass_ep
from catlass_ep import LLM, InputError
from catlass_ep._provider.machine import default_threads, memory_bytes

GIB = 1 << 30
CONTAINERS = {
    "version 2": ("0::/\n", {"cpu.max": "50000 100000", "memory.max": GIB}),
    "version 2, on a group above": (
        "0::/pod/job\n",
        {"pod/cpu.max": "100000 100000", "pod/memory.max": GIB, "pod/job/cpu.max": "max 100000"},
    ),
    "version 1": (
        "5:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/\n",
        {
            "memory/memory.limit_in_bytes": GIB,
            "cpu,cpuacct/cpu.cfs_quota_us": 100000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        },
    ),
}


def machine(root, groups, files):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": x for n, x in files.items()},
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return default_threads(str(root)), memory_bytes(str(root))


@pytest.mark.parametrize("container", CONTAINERS)
def test_threads_and_memory_fit_the_container(tmp_path, container):
    assert machine(tmp_path, *CONTAINERS[container]) == (1, GIB)


def test_a_group_without_limits_leaves_the_whole_machine(tmp_path):
    files = {
        "cpu.max": "max 100000",
        "memory.max": "max",
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 9,
    }
    cpus, memory = machine(tmp_path, "1:cpu:/\n0::/\n", files)
    assert cpus == len(os.sched_getaffinity(0)) and memory > GIB


CPU = "system/cpu/cpu{}/".format


@pytest.mark.parametrize(
    ("files", "is_hybrid"),
    [
        ({"cpu_core/cpus": "{0}"}, True),
        (
            {
                "system/cpu/online": "{0}-{1}",
                CPU("{0}") + "cpu_capacity": "1024",
                CPU("{1}") + "cpu_capacity": "446",
            },
            True,
        ),
        (
            {
                "system/cpu/online": "{0},{1}",
                CPU("{0}") + "cpu_capacity": "1024",
                CPU("{1}") + "cpu_capacity": "980",
            },
            False,
        ),
        # The process may use only one kind.
        ({"cpu_core/cpus": "0-1023"}, False),
        ({"cpu_core/cpus": "1022,1023"}, False),
    ],
)
def test_the_default_threads_leave_out_slow_cores(tmp_path, files, is_hybrid):
    cpus = sorted(os.sched_getaffinity(0))
    for name, text in files.items():
        (path := tmp_path / "sys/devices" / name.format(cpus[0], cpus[-1])).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(text.format(cpus[0], cpus[-1]) + "\n")
    assert default_threads(str(tmp_path)) == (1 if is_hybrid else len(cpus))


def test_a_forked_child_may_use_and_drop_an_inherited_llm(tiny_export):
    program = """
import gc, os, signal, sys, catlass_ep
llm, other = (catlass_ep.LLM(sys.argv[1], threads=2) for _ in range(2))
expected = llm.generate("a", 3)
if os.fork() == 0:
    signal.alarm(30)
    same = llm.generate("a", 3) == expected
    del llm
    gc.collect()
    sys.exit(not same)
sys.exit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", program, tiny_export], check=True)


def test_an_export_of_symbolic_links_runs_under_a_cpu_ep_rule(tiny_export, tmp_path):
    blobs = tmp_path / "models--our--tiny" / "blobs"
    snapshot = blobs.with_name("snapshots") / "commit"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, path in enumerate(sorted(tiny_export.iterdir())):
        (blobs / str(number)).write_bytes(path.read_bytes())
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    rule = {"kernel.op.RmsNorm": "cpu_ep"}
    np.testing.assert_array_equal(LLM(snapshot, rule).logits([1, 2]), LLM(tiny_export, rule).logits([1, 2]))
    assert catlass_ep.compare(snapshot, tokens=20).passed
    (snapshot / "model.onnx.data").unlink()
    (snapshot / "model.onnx.data").symlink_to(tiny_export / "model.onnx.data")
    with pytest.raises(InputError, match="path"):
        LLM(snapshot, rule)
