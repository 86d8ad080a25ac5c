"""Graphs in which we fuse a matmul with its neighbours."""

import numpy as np
import pytest
from nodes import assert_close, make_model, normal, quiet_options, run_ours, stock_session
from onnx.helper import make_node

import catlass_ep
from catlass_ep._provider.session import node_records


def dynamic_products(rng, count):
    """Side by side, as quantize_dynamic writes them."""
    nodes = [make_node("DynamicQuantizeLinear", ["x"], ["codes", "scale", "zero"])]
    arrays = {"x": normal(rng, 3, 32)}
    for i in range(count):
        arrays[f"w{i}"] = rng.integers(0, 256, (32, 16), np.uint8)
        nodes += [
            make_node("MatMulInteger", ["codes", f"w{i}", "zero"], [f"whole{i}"]),
            make_node("Cast", [f"whole{i}"], [f"floats{i}"], to=1),
            make_node("Mul", [f"floats{i}", "scale"], [f"y{i}"]),
        ]
    return make_model(nodes, arrays, set(arrays) - {"x"}, [f"y{i}" for i in range(count)])


def dequantized_product(rng, _):
    nodes = [make_node("DequantizeLinear", ["b", "s"], ["w"]), make_node("MatMul", ["a", "w"], ["y"])]
    arrays = {"a": normal(rng, 2, 32), "b": rng.integers(-9, 9, (32, 16), np.int8), "s": normal(rng, 16)}
    return make_model(nodes, arrays, "bs", ["y"])


@pytest.mark.parametrize("build", [dynamic_products, dequantized_product])
def test_the_optimized_model_can_be_saved(rng, tmp_path, build):
    (model, feeds), options = build(rng, 1), quiet_options(**{"session.qdq_matmulnbits_accuracy_level": "1"})
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    (found,) = catlass_ep.create_session(model, None, options).run(None, feeds)
    assert_close(found, stock_session(model, optimized=False).run(None, feeds)[0], 1e-5)
    assert_close(stock_session(tmp_path / "saved.onnx", optimized=False).run(None, feeds)[0], found, 1e-5)


def test_a_large_graph_fuses_only_some_tiny_products_but_runs_them_all(rng):
    model, feeds = dynamic_products(rng, 300)
    session = catlass_ep.create_session(model, None, quiet_options())
    assert_close(np.array(run_ours(session, feeds)), np.array(stock_session(model).run(None, feeds)), 1e-6)
    records = node_records(session)
    # The products that are not fused share one DynamicQuantizeLinear.
    assert sum(bool(record.kernel) for record in records) == 301
    assert 50 < len({record.fused_into for record in records} - {""}) < 150
