"""Float matmuls with the nodes around them, against the CPU provider running them node by node."""

import numpy as np
import pytest
from cases import pick, seeds
from hypothesis import given, settings
from layer_graphs import ACTIVATIONS, WIDTH, Graph, feed_forward, relative_error, tangle
from nodes import ORT_VERSION, assert_close, normal, quiet_options, run_on, run_ours, stock_session
from numpy.testing import assert_array_equal

import catlass_ep
from catlass_ep._provider.session import node_records


def run_both(model, feeds, options=None):
    """Checks our outputs. Gives the ops of our kernels, and those that are left to the CPU provider."""
    session = catlass_ep.create_session(model, options, quiet_options())
    nodes = node_records(session)
    kernels = sorted(node.op_type for node in nodes if node.kernel)
    found = (run_ours if kernels else run_on)(session, feeds)
    for ours, theirs in zip(found, run_on(stock_session(model, optimized=False), feeds), strict=True):
        assert_close(ours, theirs, 2e-5)
    return kernels, sorted(node.op_type for node in nodes if not node.kernel and not node.fused_into)


@given(seed=seeds)
def test_a_feed_forward_layer_is_one_kernel(isa, seed):
    graph = Graph(rng := np.random.default_rng(seed))
    x = graph.input(*pick(rng, (1, 1), (2, 7), (3, 90)), WIDTH)
    model, feeds = graph.model(feed_forward(graph, x), fixed_sizes=pick(rng, True, False))
    kernels, left = run_both(model, feeds, {"isa": isa, "threads": pick(rng, 1, 2, 3)})
    assert len(kernels) == 1 and left == []


@pytest.mark.parametrize("form", [*ACTIVATIONS, "com.microsoft.BiasGelu", "com.microsoft.FastGelu"])
def test_each_activation_is_fused(rng, form):
    graph = Graph(rng)
    z = graph.linear(graph.op("Mul", graph.input(2, 9, WIDTH), 3), bias=form in ACTIVATIONS)
    y = graph.activation(z, form) if form in ACTIVATIONS else graph.op(form, z, graph.row(WIDTH))
    assert run_both(*graph.model(y)) == (["MatMul"], ["Mul"])


@pytest.mark.parametrize("number", [2**0.5, 1.0, 0.5])
def test_a_curve_that_only_resembles_gelu_is_left(rng, number):
    graph = Graph(rng)
    y = graph.activation(graph.linear(graph.input(2, 9, WIDTH)), "erf_gelu")
    (name,) = (name for name, value in graph.constants.items() if np.array_equal(value, np.float32(number)))
    graph.constants[name] = np.float32(number * 1.001)
    assert "Erf" in run_both(*graph.model(y))[1]


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize(("products", "kernels"), [(2, 1), (3, 1), (5, 2)])
def test_three_products_of_one_input_are_one_kernel(rng, rows, products, kernels):
    graph = Graph(rng)
    x = graph.input(1, rows, WIDTH)
    outputs = [graph.linear(x, n=130 + 9 * index, bias=index != 1) for index in range(products)]
    assert run_both(*graph.model(*outputs)) == (["MatMul"] * kernels, [])


def test_a_fused_norm_still_gives_its_result_to_other_nodes(rng):
    graph = Graph(rng)
    normed = graph.norm(graph.input(2, 70, WIDTH))
    outputs = [graph.linear(normed), graph.linear(normed), graph.op("Neg", normed), normed]
    assert run_both(*graph.model(*outputs)) == (["MatMul"], ["Neg"])


@pytest.mark.parametrize("step", range(6))
def test_a_value_within_a_layer_may_be_an_output(rng, step):
    graph = Graph(rng)
    x = graph.input(2, 9, WIDTH)
    y = graph.op("Add", graph.linear(graph.op("Relu", graph.linear(graph.norm(x)))), x)
    kernels, _ = run_both(*graph.model(y, graph.nodes[step].output[0]))
    assert "MatMul" in kernels


@pytest.mark.parametrize("step", range(6))
def test_a_value_within_a_layer_may_be_read_in_a_subgraph(rng, step):
    graph = Graph(rng)
    x = graph.input(2, 9, WIDTH)
    y = graph.op("Add", graph.linear(graph.op("Relu", graph.linear(graph.norm(x)))), x)
    read = graph.nodes[step].output[0]
    then, otherwise = (graph.subgraph(len(graph.nodes), [graph.op(op, read)]) for op in ("Neg", "Abs"))
    graph.feeds["flag"] = np.array(True)
    kernels, _ = run_both(*graph.model(y, graph.op("If", "flag", then_branch=then, else_branch=otherwise)))
    assert "MatMul" in kernels


@pytest.mark.parametrize("unread", range(3))
def test_a_product_may_have_no_reader(rng, unread):
    graph = Graph(rng)
    normed = graph.norm(graph.input(2, 9, WIDTH))
    outputs = [graph.linear(normed) for _ in range(3)]
    del outputs[unread]
    run_both(*graph.model(*outputs))
    run_both(*graph.model(outputs[0]))


@settings(max_examples=5 * settings().max_examples)
@given(seed=seeds)
def test_layers_that_share_their_values_keep_their_results(seed):
    graph = Graph(rng := np.random.default_rng(seed))
    outputs = tangle(graph, graph.input(2, pick(rng, 3, 60), WIDTH))
    run_both(*graph.model(*outputs, fixed_sizes=pick(rng, True, False)))


@pytest.mark.parametrize("shape", [(1, 9, WIDTH), (2, 1, WIDTH), (1, 1, WIDTH)])
@pytest.mark.parametrize("repeats_product", [False, True])
def test_a_residual_may_turn_out_to_broadcast(rng, shape, repeats_product):
    graph = Graph(rng)
    x, residual = [graph.input(*shape), graph.input(2, 9, WIDTH)][:: 1 if repeats_product else -1]
    assert run_both(*graph.model(graph.op("Add", graph.linear(x), residual))) == (["MatMul"], [])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 9, WIDTH), (2, 8, WIDTH)], r"'product': the residual has shape \[2, 8, 136\]"),
        ([(2, 9, 100), (2, 9, WIDTH)], r"'product': .* shape \[2, 9, 100\].*K=136"),
    ],
)
def test_shapes_that_do_not_fit_are_named(rng, shapes, message):
    graph = Graph(rng)
    x, residual = (graph.input(*shape) for shape in shapes)
    model, feeds = graph.model(graph.op("Add", graph.linear(x, name="product"), residual))
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "width"
    with pytest.raises(Exception, match=message):
        catlass_ep.create_session(model, None, quiet_options()).run(None, feeds)


def test_no_rows_give_no_rows(rng):
    graph = Graph(rng)
    model, feeds = graph.model(feed_forward(graph, graph.input(2, 0, WIDTH)))
    assert run_ours(catlass_ep.create_session(model), feeds)[0].shape == (2, 0, WIDTH)


@pytest.mark.parametrize("attributes", [{"transB": 1}, {"alpha": 0.5}, {"beta": 2.0}, {"transA": 1}], ids=str)
def test_a_gemm_keeps_its_attributes(rng, attributes):
    graph = Graph(rng)
    product = graph.op(
        "Gemm", graph.input(WIDTH, WIDTH), graph.weight(WIDTH, WIDTH), graph.row(WIDTH), **attributes
    )
    kernels, _ = run_both(*graph.model(graph.op("Relu", product)))
    assert kernels == (["Gemm"] if "transB" in attributes else [])


def test_a_norm_over_two_axes_is_not_taken_for_one_over_rows(rng):
    graph = Graph(rng)
    scale = graph.constant(normal(rng, 9, WIDTH))
    normed = graph.op("LayerNormalization", graph.input(2, 9, WIDTH), scale, axis=1)
    assert run_both(*graph.model(graph.linear(normed))) == (["LayerNormalization", "MatMul"], [])


@pytest.mark.skipif(ORT_VERSION < (1, 30), reason="as it fuses a norm, onnxruntime drops an fp16 epsilon")
@given(seed=seeds)
def test_a_layer_in_fp16(seed):
    results = []
    for dtype in (np.float16, np.float32):
        graph = Graph(np.random.default_rng(seed), dtype)
        model, feeds = graph.model(feed_forward(graph, graph.input(2, 60, WIDTH)))
        session = catlass_ep.create_session(model, None, quiet_options())
        results += run_ours(session, feeds)
    assert results[0].dtype == np.float16
    assert relative_error(*results) < 2e-3


@pytest.mark.parametrize("weights", ["stored", "bf16", "int8", "int4"])
def test_a_rows_bits_depend_neither_on_the_threads_nor_on_other_rows(rng, isa, weights):
    graph = Graph(rng)
    model, feeds = graph.model(feed_forward(graph, graph.input(1, 301, WIDTH)))
    results = []
    for threads, rows in [(1, 301), (3, 301), (2, 40), (2, 7), (2, 1)]:
        session = catlass_ep.create_session(model, {"weights": weights, "isa": isa, "threads": threads})
        results += run_ours(session, {"x0": feeds["x0"][:, :rows]})
    for found in results[1:]:
        assert_array_equal(found, results[0][:, : found.shape[1]])
