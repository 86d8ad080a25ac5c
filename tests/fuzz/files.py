"""Spoils options, tuning files, exported folders, checkpoints and GGUF files."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
from cases import pick
from nodes import OneNode, normal, our_session, random_weight, run_on

import catlass_ep
from catlass_ep import InputError
from catlass_ep import custom_ops as ops
from catlass_ep._provider.plugin import describe
from catlass_ep._provider.session import node_records

GGUF_FILES = Path(__file__).parents[1] / "fixtures" / "gguf"
VALUES = (
    *(None, True, -1, 0, 1, 3, 4097, 2**31, 2**63, 10**400, 0.5, 1e-300, 1e308, float("nan")),
    *(
        "",
        "x",
        "../x",
        "/etc/passwd",
        "a\0b",
        "\ud800",
        "%d%s{}",
        "x" * 5000,
        [],
        [[]],
        [0],
        ["x"],
        {},
        {"x": 1},
    ),
)
TEXTS = (*map(str, VALUES), "auto", "cpu", "own", "basic", "reference", "*", "[", "\\", "[[:alpha", " 1", "٣")
KEYS = (
    *(option["key"].partition("<")[0] for option in describe()["options"]),
    *("kernel.op.QuantLinear", "kernel.node.node", ".", ""),
)


def spoil_bytes(rng, data):
    data = bytearray(data)
    for _ in range(pick(rng, 1, 1, 2, 8)):
        at, length = rng.integers(len(data) + 1), pick(rng, 0, 1, 1, 4, 40)
        other = rng.integers(len(data) + 1)
        data[at : at + length] = pick(
            rng,
            b"",
            rng.bytes(length),
            rng.bytes(length),
            data[other : other + 30],
            b"9" * 25,
            b"\n",
            b"\xff" * length,
        )
    return bytes(data if rng.random() < 0.9 else data[: rng.integers(len(data) + 1)])


def spoil_json(rng, content):
    if not isinstance(content, dict | list) or not content or rng.random() < 0.03:
        return pick(rng, *VALUES)
    key = pick(rng, *(content if isinstance(content, dict) else range(len(content))))
    if rng.random() < 0.1:
        del content[key]
    else:
        content[key] = spoil_json(rng, content[key])
    return content


def outcome(job):
    try:
        job()
    except InputError as error:
        assert str(error)
        return "refused"
    return "ran"


def linear_case():
    rng = np.random.default_rng(0)
    return OneNode(ops.quant_linear, x=normal(rng, 2, 64), k=64, **random_weight(rng, 20, 64, 4))


def options_trial(rng, _):
    case = linear_case()
    options = {
        pick(rng, *KEYS) + pick(rng, "", "", pick(rng, *TEXTS)): pick(rng, *TEXTS)
        for _ in range(pick(rng, 1, 2))
    }
    return outcome(lambda: run_on(our_session(case.model, options), case.feeds))


def tuning_trial(rng, folders):
    case, path = linear_case(), folders["scratch"] / "fuzz.tuning"
    (record,) = node_records(our_session(case.model))
    lines = ["catlass_ep_tuning 2", f"cpu {describe()['cpu']}", f"isa {record.isa}"]
    lines += [f"use {kernel} {rows} {record.signature}" for kernel, rows in [("gemv", 1), ("splitk", 64)]]
    lines.append("weights stored " + "".join(f"%{byte:02X}" for byte in record.label.encode()))
    path.write_bytes(spoil_bytes(rng, "\n".join([*lines, "end"]).encode()))
    return outcome(lambda: run_on(our_session(case.model, {"tuning_file": str(path)}), case.feeds))


def spoiled_copy(rng, source, scratch):
    shutil.rmtree(scratch / "copy", ignore_errors=True)
    folder = Path(shutil.copytree(source, scratch / "copy"))
    path = pick(rng, *sorted(folder.iterdir()), *sorted(folder.glob("*config.json")) * 2)
    data, kind = path.read_bytes(), rng.random()
    if kind < 0.05:
        path.unlink()
    elif path.suffix == ".json" and kind < 0.85:
        path.write_text(json.dumps(spoil_json(rng, json.loads(data))))
    else:
        # The structure of the large files is at their start.
        path.write_bytes(spoil_bytes(rng, data[:4000]) + data[4000:])
    return folder


def export_trial(rng, folders):
    folder = spoiled_copy(rng, folders[pick(rng, "export", "paged")], folders["scratch"])
    return outcome(lambda: catlass_ep.LLM(folder, threads=2).generate(["ab", "c"], 3))


def checkpoint_trial(rng, folders):
    source = pick(rng, *sorted(path for name, path in folders.items() if name.startswith("checkpoint")))
    return exported(spoiled_copy(rng, source, folders["scratch"]), folders["scratch"] / "out")


def gguf_trial(rng, folders):
    source, path = pick(rng, *sorted(GGUF_FILES.glob("[!s]*.gguf"))), folders["scratch"] / "fuzz.gguf"
    data = np.fromfile(source, np.uint8)
    # In place, since a shift spoils all that follows. The tokens, in the middle, would take most hits.
    end = gguf.GGUFReader(source).data_offset
    for _ in range(pick(rng, 1, 1, 2)):
        at = pick(rng, rng.integers(1500), end - 1 - rng.integers(1500), rng.integers(end))
        data[at] = pick(rng, 0, 1, 127, 255, rng.integers(256))
    data[: len(data) if rng.random() < 0.95 else rng.integers(len(data))].tofile(path)
    if rng.random() < 0.5:
        return exported(path, folders["scratch"] / "out-gguf")

    def run_in_place():
        with np.errstate(all="ignore"):
            catlass_ep.LLM(path, threads=2).logits([1, 2])

    return outcome(run_in_place)


def exported(source, out):
    def job():
        with np.errstate(all="ignore"):
            catlass_ep.LLM(catlass_ep.export.export_llm(source, out, method="rtn"), threads=2).logits([1, 2])

    return outcome(job)
