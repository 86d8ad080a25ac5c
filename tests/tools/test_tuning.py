import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import assert_refused, tiny_llama
from nodes import OneNode, assert_close, normal, our_session, random_weight, run_ours
from numpy.testing import assert_array_equal
from test_plugin import resident_megabytes

from catlass_ep import LLM, InputError, explain, register_kernel
from catlass_ep import custom_ops as ops
from catlass_ep._engine.engine import Engine
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep._provider.machine import cpu_name
from catlass_ep._provider.plugin import describe
from catlass_ep._provider.session import node_records
from catlass_ep._tools.compare.texts import sample_text
from catlass_ep._tools.tune import run as tuning
from catlass_ep._tools.tune.contest import Contest, hold_weights_once
from catlass_ep._tools.tune.evidence import is_busy, is_faster
from catlass_ep._tools.workload import Workload
from catlass_ep.export import export_llm

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def version_1():
    """The stored file, as if this CPU had written it."""
    return (FIXTURES / "tuning_v1.txt").read_text().replace("Example CPU (family 1, model 1)", cpu_name())


def tuned(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return {"tuning_file": str(path), "isa": "portable"}


def test_tune_checks_and_times_every_candidate(cli, tiny_export, tmp_path):
    path = tmp_path / "my choices.tuning"
    status, out, _ = cli("tune", tiny_export, "--out", path, "--prefill", 40, "--repeats", 1, "--json")
    contests = json.loads(out)["contests"]
    assert status == 0 and {contest["rows"] for contest in contests} == {1, 40}
    for contest in contests:
        names = (
            {"auto", "flash", "splitkv"}
            if "Attention" in contest["signature"]
            else {"auto", "basic", "gemv", "splitk"}
        )
        # Attention in 8 bits may round a weight the other way.
        allowed = 2 / 127 if "Attention" in contest["signature"] and "int8" in contest["signature"] else 1e-4
        assert set(contest["seconds"]) == names and all(
            0 < error < allowed for error in contest["errors"].values()
        )
        assert f"use {contest['winner']} {contest['rows']} {contest['signature']}\n" in path.read_text()
    options = {"tuning_file": str(path), "compute": "fp32"}
    assert all("@" in node.kernel for node in explain(tiny_export, options) if node.op_type == "QuantLinear")
    assert_close(
        LLM(tiny_export, options).logits([1, 2, 3]),
        LLM(tiny_export, {"compute": "fp32"}).logits([1, 2, 3]),
        1e-3,
    )
    assert "Wrote" in cli("tune", tiny_export, "--out", path, "--prefill", 4, "--repeats", 1)[1]


def test_a_wrong_kernel_is_measured_and_cannot_win(rng):
    register_kernel(
        "QuantLinear", "off", lambda *inputs, **attributes: 1.01 * ops.quant_linear(*inputs, **attributes)
    )
    case = OneNode(ops.quant_linear, x=normal(rng, 3, 64), k=64, **random_weight(rng, 20, 64, 4))
    session = our_session(case.model, {"kernel.op.QuantLinear": "off", "_check": 1})
    run_ours(session, case.feeds)
    (record,) = node_records(session)
    assert record.error == pytest.approx(0.01, rel=1e-3)
    contest = Contest(record.signature, "run", 3, 1, "auto", errors={"off": record.error, "auto": 1e-6})
    assert (contest.is_right("off"), contest.is_right("auto")) == (False, True)


@pytest.mark.parametrize(("rows", "kernel"), [(1, "splitk"), (9, "splitk"), (11, "basic"), (500, "basic")])
def test_run_takes_the_choice_for_the_nearest_row_count(rng, tmp_path, rows, kernel):
    case = OneNode(ops.quant_linear, x=normal(rng, rows, 256), k=256, **random_weight(rng, 32, 256, 4))
    signature = node_records(our_session(case.model))[0].signature
    header = f"catlass_ep_tuning 1\ncpu {cpu_name()}\nisa portable\n"
    text = f"{header}use splitk 1 {signature}\nuse basic 100 {signature}\nend"
    found = case.run(**tuned(tmp_path / "t", text))[0]
    expected = {
        name: case.run(isa="portable", **{"kernel.op.QuantLinear": name})[0] for name in ("splitk", "basic")
    }
    assert_array_equal(found, expected.pop(kernel))
    assert (found != expected.popitem()[1]).any()


@pytest.mark.parametrize(
    "save",
    [str, lambda text: "\ufeff# mine\n" + text.replace("\n", " \r\n\r\n")],
    ids=["as written", "edited on Windows"],
)
def test_version_1_opens_and_a_rule_beats_it(version_1, tmp_path, save):
    options = tuned(tmp_path / "t", save(version_1)) | {"kernel.node.lm_head": "gemv"}
    found = {node.name: node.kernel for node in explain(FIXTURES / "export_v1", options)}
    assert found["model.layers.0.self_attn.qkv_proj"] == "splitk@1,basic@128"
    assert found["model.layers.0.self_attn"] == "splitkv@1"
    assert found["lm_head"] == "gemv"


@pytest.mark.parametrize(
    "inputs",
    [
        "CachedAttention float32 float16 float16 int64",
        "PagedAttention float32 float16 float16 int32 int64 int64",
    ],
)
def test_a_released_line_for_attention_serves_the_paged_graph(tmp_path, inputs):
    folder = export_llm(tiny_llama(), tmp_path / "out", method="rtn")
    line = f"use splitkv 1 {inputs} float32[6] num_heads=6"
    options = tuned(tmp_path / "t", f"catlass_ep_tuning 1\ncpu {cpu_name()}\nisa portable\n{line}\nend")
    kernels = {node.kernel for node in explain(folder, options) if node.op_type == "PagedAttention"}
    assert kernels == {"splitkv@1"}


@pytest.mark.parametrize(("older", "newer"), [("avx2", "avx512"), ("avx512vnni", "amx")])
def test_a_file_from_before_a_cpu_had_its_own_tiles_opens(version_1, tmp_path, older, newer):
    if newer not in describe()["isas"]:
        pytest.skip(f"needs {newer}")
    options = tuned(tmp_path / "t", version_1.replace("isa portable", f"isa {older}")) | {"isa": newer}
    assert "splitk@1,basic@128" in {node.kernel for node in explain(FIXTURES / "export_v1", options)}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace(cpu_name(), "Other"), "from another CPU, Other"),
        (
            lambda text: text.replace("isa portable", "isa neon"),
            "for isa neon, but this session uses portable",
        ),
        (lambda text: text.replace("tuning 1", "tuning 3"), "version 3"),
        (lambda text: text[:-30], "cut short"),
        (lambda text: "", "cut short"),
        (lambda text: text.replace(" 128 ", " many "), "damaged: line 6"),
        (lambda text: text + text, "comes after 'end'"),
        (lambda text: "\0" + text, "not printable ASCII in line 1"),
        (lambda text: text.replace("splitkv", "turbo"), "tuning file asks for the kernel 'turbo'"),
    ],
)
def test_foreign_or_damaged_file(version_1, tmp_path, damage, message):
    with pytest.raises(InputError, match=message):
        explain(FIXTURES / "export_v1", tuned(tmp_path / "t", damage(version_1)))


def test_bad_arguments(cli, tiny_export, tmp_path):
    assert_refused(
        cli("explain", tiny_export, "-o", f"tuning_file={tmp_path}/absent"), "cannot read", "absent"
    )
    assert_refused(cli("tune", tiny_export, "--out", tmp_path / "no" / "file"), "folder that exists")
    assert_refused(cli("tune", tiny_export, "-o", "kernel.op.Gemm=basic"), "chooses the kernels itself")


@pytest.mark.memory
def test_a_general_matmul_holds_its_weight_once_however_many_kernels_are_chosen(rng, tmp_path):
    case = OneNode(ops.matmul, a=normal(rng, 4, 2048), b=normal(rng, 2048, 4096))
    path, plain = tmp_path / "model.onnx", our_session(case.model, {"isa": "portable"})
    onnx.save(case.model, path, save_as_external_data=True)
    (record,) = node_records(plain)
    uses = [
        f"use {kernel} {rows} {record.signature}"
        for kernel, rows in [("basic", 1), ("splitk", 4), ("streamk", 64)]
    ]
    options = tuned(
        tmp_path / "t", "\n".join(["catlass_ep_tuning 1", f"cpu {cpu_name()}", "isa portable", *uses, "end"])
    )
    before = resident_megabytes()
    session = our_session(path, options)
    # A copy for each of the three kernels would add 100 MB.
    assert resident_megabytes() - before < 20 and node_records(session)[0].kernel.count("@") == 3
    assert_close(run_ours(session, case.feeds)[0], case.reference()[0], 1e-5)


@pytest.mark.parametrize(("gemv_in_prefill", "winners"), [(3, ["basic", "basic"]), (1, ["gemv", "gemv"])])
def test_tune_never_mixes_a_kernel_that_packs_the_weight_with_one_that_does_not(gemv_in_prefill, winners):
    errors = dict.fromkeys(["auto", "basic", "padding", "gemv"], 0.0)
    contests = [
        Contest(
            "Matmul float32",
            "",
            rows,
            1,
            "auto",
            {"auto": [4] * 9, "basic": [2] * 9, "gemv": [seconds] * 9},
            errors,
        )
        for rows, seconds in [(1, 1), (128, gemv_in_prefill)]
    ]
    hold_weights_once(contests)
    assert [contest.winner() for contest in contests] == winners


def test_noise_alone_seldom_looks_like_a_gain_and_a_real_one_is_seen(rng):
    def verdicts(gain, noise):
        times = np.exp(noise * rng.standard_normal((2000, 2, 11)))
        return np.mean([is_faster(before, after / gain, 1.03) for before, after in times])

    assert verdicts(1, 0.3) < 0.015 and verdicts(0.9, 0.3) < 0.003 and verdicts(1.02, 0.001) == 0
    assert verdicts(1.2, 0.05) > 0.95


def test_a_busy_machine_is_noticed():
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as other:
        try:
            other.stdout.readline()
            # As many threads as CPUs, and the other program, cannot all run.
            assert np.mean([is_busy(2 * len(os.sched_getaffinity(0))) for _ in range(9)]) > 0.5
        finally:
            other.kill()


@pytest.mark.parametrize(
    ("whole_model", "busy", "winner", "words"),
    [
        (0.5, False, "splitk", "2.00 times as fast"),
        (1.1, False, "auto", "no sure gain"),
        (0.5, True, "auto", "Other programs"),
    ],
)
def test_a_winner_stays_only_if_the_whole_model_gains(
    whole_model, busy, winner, words, cli, rng, tmp_path, monkeypatch
):
    """The clock is scripted: splitk halves its node's time."""

    def take_turn(entrant):
        (node,) = node_records(entrant.session)
        entrant.node_seconds.append(
            {(node.signature, "run", node.kernel): 1e6 / (1 + (node.kernel == "splitk"))}
        )
        entrant.seconds["run"].append(whole_model if "@" in node.kernel else 1)

    monkeypatch.setattr(tuning._Entrant, "take_turn", take_turn)
    monkeypatch.setattr(tuning, "is_busy", lambda threads: busy)
    case = OneNode(ops.quant_linear, x=normal(rng, 3, 64), k=64, **random_weight(rng, 20, 64, 4))
    onnx.save(case.model, tmp_path / "model.onnx")
    status, out, _ = cli("tune", tmp_path / "model.onnx", "--out", tmp_path / "t")
    assert status == 0 and words in out and f"use {winner} 3 " in (tmp_path / "t").read_text()


def test_a_decoder_is_timed_on_real_text(tiny_export, monkeypatch):
    prompts, request = [], Engine.request
    monkeypatch.setattr(
        Engine,
        "request",
        lambda engine, ids, *rest, **named: prompts.append(ids) or request(engine, ids, *rest, **named),
    )
    Workload(tiny_export, 40).open({})[1]["prefill 40"]()
    assert prompts == [Tokenizer(tiny_export).encode(sample_text(), False, None)[:40]]
