"""tune --max-error, and the lines that it writes."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from float_models import WIDTH, distance, residual_blocks
from models import assert_refused
from nodes import StockNode, make_model, normal, run_on, stock_session
from onnx import TensorProto, helper
from onnx.helper import make_node

import catlass_ep
from catlass_ep import InputError, create_session, explain, tune
from catlass_ep._provider.session import node_records
from catlass_ep._tools.tune import parts, plans

VERSION_2 = Path(__file__).parents[1] / "fixtures" / "tuning_v2.txt"
SECONDS = {"stored": 1.0, "bf16": 0.6, "int8": 0.3, "int4": 0.2}


@pytest.fixture
def clock(monkeypatch):
    """Scripts the time of every node that runs, by its precision."""
    seconds = dict(SECONDS)
    measure = parts._profile_once

    def scripted(session, inputs):
        found = measure(session, inputs)
        records = node_records(session)
        times = [seconds.get(record.weights, 0) if record.runs else 0 for record in records]
        on_cpu_provider = sum(record.op_type == "MatMul" and not record.weights for record in records)
        total = 1 + sum(times) + on_cpu_provider * seconds["stored"]
        return replace(found, seconds=total, node_seconds=times)

    monkeypatch.setattr(parts, "_profile_once", scripted)
    return seconds


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def precisions_under(model, options):
    return {node.name: node.weights for node in explain(model, options) if node.weights}


def true_error(model, feeds):
    """Through onnxruntime's own API, and against the CPU provider."""
    provider = catlass_ep.register_provider({"tuning_file": "catlass.tuning"})
    session = ort.InferenceSession(model.SerializeToString(), providers=[provider], enable_fallback=False)
    return distance(run_on(session, feeds)[0], run_on(stock_session(model), feeds)[0])


@pytest.mark.parametrize(
    ("max_error", "weighty", "slight"),
    [(0.5, "int4", "int4"), (0.02, "int8", "int4"), (0.005, "bf16", "int4"), (1e-4, "stored", "int8")],
)
def test_a_node_that_matters_more_keeps_more_bits(clock, max_error, weighty, slight):
    model, feeds = residual_blocks([0.003, 1, 0.003])
    tuned = tune(model, feeds, max_error=max_error, repeats=1)
    choices = [slight, weighty, slight]
    expected = {f"block.{index}.{name}": choices[index] for index in range(3) for name in ("up", "down")}
    assert tuned.precisions == expected == precisions_under(model, {"tuning_file": tuned.file})
    assert true_error(model, feeds) == pytest.approx(tuned.error, rel=0.01) and tuned.error <= max_error
    assert tuned.speed_up == pytest.approx(4 / (1 + sum(SECONDS[name] for name in choices)))


def test_a_precision_that_is_no_faster_is_not_taken(clock):
    clock["int4"] = 0.299
    tuned = tune(*residual_blocks([1, 1]), max_error=0.9, repeats=1)
    assert set(tuned.precisions.values()) == {"int8"}


def test_the_error_holds_on_every_input_and_not_only_the_timed_ones(clock, monkeypatch):
    monkeypatch.setattr("catlass_ep._tools.tune.precisions._SAMPLE_SECONDS", 1e-9)
    model, feeds = residual_blocks([0.1] * 6)
    # The blocks add as much as before to a smaller x, so their errors count for more.
    harder = {"x": feeds["x"][:1, :7] / 10}
    tuned = tune(model, [feeds, harder], max_error=0.01, repeats=1)
    assert true_error(model, feeds) < 0.005 < true_error(model, harder) <= 0.01
    assert set(tuned.precisions.values()) != {"stored"}


def test_an_output_of_indices_stays_equal(clock):
    model, feeds = residual_blocks([1, 0.001], shape=(4, 64, WIDTH))
    model.graph.node.append(make_node("ArgMax", ["y"], ["best"], axis=-1))
    model.graph.output[0].name = "best"
    tuned = tune(model, feeds, max_error=0.5, repeats=1)
    assert true_error(model, feeds) == 0 and tuned.uniform["int4"].error > 1
    assert tuned.precisions["block.1.up"] != "stored"


def test_nodes_in_branches_are_tuned_where_the_inputs_reach_them(clock, rng):
    def branch(name):
        output = helper.make_tensor_value_info("out", TensorProto.FLOAT, None)
        return helper.make_graph([make_node("MatMul", ["x", "w"], ["out"], name)], name, [], [output])

    choice = make_node("If", ["flag"], ["y"], then_branch=branch("first"), else_branch=branch("second"))
    arrays = {"x": normal(rng, 9, WIDTH), "w": normal(rng, WIDTH, WIDTH), "flag": np.array(True)}
    model, feeds = make_model([choice], arrays, ["w"], ["y"])
    tuned = tune(model, feeds, max_error=0.03, repeats=1)
    assert tuned.precisions == {"first": "int8", "second": "stored"} and tuned.unreached == ["second"]
    tuned = tune(model, [feeds, feeds | {"flag": np.array(False)}], max_error=0.03, repeats=1)
    assert tuned.precisions == {"first": "int8", "second": "int8"}


@pytest.mark.parametrize("name", ["", " 50% of Zoë's\n*", "#3"])
def test_any_name_survives_the_file(clock, name):
    model, feeds = residual_blocks([1])
    model.graph.node[1].name = name
    tuned = tune(model, feeds, max_error=0.05, repeats=1)
    found = precisions_under(model, {"tuning_file": tuned.file})
    assert found == {name or "block.0.b": "int8", "block.0.down": "int8"}


def test_the_search_comes_near_the_best_of_all_plans(rng):
    """Here errors add up to half more than the search expects."""
    shortfalls = []
    for _ in range(10):
        candidates = [parts.Part(set(), [], ("", 0)) for _ in range(6)]
        for part in candidates:
            size, sensitivity = np.exp(rng.standard_normal(2))
            part.seconds = {name: size * seconds for name, seconds in SECONDS.items()}
            part.effects = dict(zip(SECONDS, sensitivity * np.array([0, 0.001, 0.004, 0.04]), strict=True))

        def error_of(plan):
            return 1.5 * sum(part.effects[name] ** 2 for part, name in plan.items()) ** 0.5

        every = (dict(zip(candidates, names, strict=True)) for names in itertools.product(SECONDS, repeat=6))
        best = min(plans._seconds_of(plan) for plan in every if error_of(plan) <= 0.01)
        found = plans.search(candidates, 0.01, error_of)
        assert error_of(found) <= 0.01
        shortfalls.append(plans._seconds_of(found) / best)
    assert np.mean(shortfalls) < 1.03


def test_the_command_takes_a_folder_of_inputs(cli):
    model, feeds = residual_blocks([1, 1])
    onnx.save(model, "model.onnx")
    Path("my inputs").mkdir()
    np.savez("my inputs/long.npz", **feeds)
    np.savez("my inputs/short.npz", x=feeds["x"][:1, :3])
    Path("my inputs/._long.npz").write_text("macOS")
    arguments = ["tune", "model.onnx", "--inputs", "my inputs", "--max-error", "2%", "--repeats", 1]
    status, out, _ = cli(*arguments)
    assert status == 0 and "within 2%" in out and "weights=int4" in out and true_error(model, feeds) <= 0.02
    found = json.loads(cli(*arguments, "--json")[1])
    assert (
        found["precisions"] == precisions_under(model, {"tuning_file": found["file"]})
        and found["error"] <= 0.02
    )
    assert cli("compare", "model.onnx", "-o", "tuning_file=catlass.tuning")[0] == 0


def test_bad_arguments(cli, rng):
    model, feeds = residual_blocks([1])
    onnx.save(model, "model.onnx")
    np.savez("x.npz", **feeds)
    np.savez("wrong.npz", y=feeds["x"])
    Path("empty").mkdir()
    for arguments, words in [
        (["--max-error", 0.01], "needs real inputs"),
        (["--inputs", "x.npz", "--max-error", 5], "below 1; 0.01 is 1%"),
        (["--inputs", "x.npz", "--max-error", "nan"], "above 0"),
        (["--inputs", "x.npz", "--max-error", "0,01"], "invalid fraction value: '0,01'"),
        (["--inputs", "empty", "--max-error", 0.01], "no .npz file"),
        (["--inputs", "wrong.npz", "--max-error", 0.01], "wrong.npz: the model has no input 'y'"),
        (["--inputs", "x.npz", "--max-error", 0.01, "-o", "weights=int8"], "chooses the precisions itself"),
    ]:
        assert_refused(cli("tune", "model.onnx", *arguments), words)
    case = StockNode("Relu", {"x": normal(rng, 3)})
    with pytest.raises(InputError, match="no float weights"):
        tune(case.model, case.feeds, max_error=0.01)
    model.opset_import[0].version = 21
    model.graph.node.append(make_node("RandomNormalLike", ["y"], ["noise"]))
    model.graph.output.add(name="noise")
    with pytest.raises(InputError, match="'noise' of the model changes from run to run"):
        tune(model, feeds, max_error=0.01)
    assert not Path("catlass.tuning").exists()


@pytest.fixture
def model_of_version_2():
    model, _ = residual_blocks([1, 1])
    next(node for node in model.graph.node if node.name == "block.1.down").name = "50% of Zoë"
    return model


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_version_2_opens_on_any_cpu_and_ranks_between_rules_and_the_option(model_of_version_2, encoding):
    Path("t").write_text(VERSION_2.read_text(), encoding, newline="\r\n")
    expected = {"block.0.up": "stored", "block.0.down": "bf16", "block.1.up": "int8", "50% of Zoë": "int4"}
    assert precisions_under(model_of_version_2, {"tuning_file": "t"}) == expected
    options = {"tuning_file": "t", "weights.node.block.1.*": "bf16"}
    assert precisions_under(model_of_version_2, options) == expected | {"block.1.up": "bf16"}
    Path("t").write_text(VERSION_2.read_text().replace("weights bf16 block.0.down", ""))
    options = {"tuning_file": "t", "weights": "int8"}
    assert precisions_under(model_of_version_2, options) == expected | {"block.0.down": "int8"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tuning 2", "tuning 1", "damaged: line 4"),
        ("int8", "int7", "line 6 should be 'weights PRECISION NODE', with one of stored, bf16, int8, int4"),
        (" block.1.up", "", "damaged: line 6"),
        ("%AB", "%A", "damaged: line 7"),
        ("%25", "%", "damaged: line 7"),
        ("block.1.up", "block.0.up", "'block.0.up' a second precision in line 6"),
        ("block.1.up", "block.9.up", "names the node 'block.9.up', which the model lacks"),
        ("end", "use basic 1 MatMul float32\nend", "from another CPU"),
    ],
)
def test_a_damaged_or_foreign_version_2(model_of_version_2, old, new, message):
    Path("t").write_text(VERSION_2.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        create_session(model_of_version_2, {"tuning_file": "t"})
