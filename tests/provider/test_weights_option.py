"""The option `weights`, which rounds a graph's float weights as its session opens."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from cases import pick, seeds
from hypothesis import given
from layer_graphs import WIDTH, Graph, feed_forward, relative_error
from nodes import assert_close, kernels_of, normal, quiet_options, run_on, run_ours, stock_session
from numpy.testing import assert_array_equal

import catlass_ep
from catlass_ep import InputError
from catlass_ep._provider.plugin import ep_device
from catlass_ep._provider.session import node_records

# The relative error of one product of normal numbers lies between these.
ERRORS = {"stored": (0, 1e-6), "bf16": (1e-3, 3e-3), "int8": (5e-3, 1.2e-2), "int4": (6e-2, 1e-1)}
ROUNDED = ["bf16", "int8", "int4"]


def open_model(model, options):
    return catlass_ep.create_session(model, options, quiet_options())


def errors_of(session, model, feeds):
    expected = run_on(stock_session(model, optimized=False), feeds)
    return [relative_error(*pair) for pair in zip(run_on(session, feeds), expected, strict=True)]


def precisions_of(session, model, feeds):
    """For each output, the precision that its error shows."""
    return [
        next((name for name, (least, most) in ERRORS.items() if least <= error <= most), error)
        for error in errors_of(session, model, feeds)
    ]


def one_product(rng, k=WIDTH, n=WIDTH, dtype=np.float32):
    graph = Graph(rng, dtype)
    return graph.model(graph.linear(graph.input(2, 20, k), k, n, bias=False, name="product"))


def with_weight(model, change):
    weight = onnx.numpy_helper.to_array(model.graph.initializer[0]).copy()
    change(weight)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(weight, model.graph.initializer[0].name))
    return model


@pytest.mark.parametrize("weights", ROUNDED)
@pytest.mark.parametrize(("k", "n"), [(32, 70), (129, 17), (2200, 65)])
def test_each_precision_has_its_error(rng, isa, weights, k, n):
    model, feeds = one_product(rng, k, n)
    session = open_model(model, {"weights": weights, "isa": isa})
    run_ours(session, feeds)
    least, most = ERRORS[weights]
    # Where K is padded to a whole rotation, the padding takes its share of the error.
    assert least / 2 < errors_of(session, model, feeds)[0] < most
    assert [node.weights for node in node_records(session)] == [weights]


@pytest.mark.parametrize(("weights", "bits"), [("bf16", 16), ("int8", 8), ("int4", 4)])
def test_a_weight_takes_its_bits(rng, weights, bits):
    (node,) = node_records(open_model(one_product(rng, 512, 128)[0], {"weights": weights}))
    assert bits <= 8 * node.packed_bytes / (512 * 128) < bits + 0.25


@pytest.mark.parametrize("weights", ROUNDED)
def test_all_kernels_give_one_result(rng, weights):
    graph = Graph(rng)
    model, feeds = graph.model(graph.op("Gelu", graph.linear(graph.input(2, 9, 300), k=300)))
    results = {
        kernel: run_ours(open_model(model, {"weights": weights, "kernel.op.MatMul": kernel}), feeds)[0]
        for kernel in kernels_of("MatMul")
    }
    for found in results.values():
        assert_close(found, results["reference"], 2e-4)


def test_under_compute_fp32_only_the_weight_is_rounded(rng, isa):
    model, feeds = one_product(rng)
    weight = onnx.numpy_helper.to_array(model.graph.initializer[0]).astype(ml_dtypes.bfloat16)
    (found,) = run_ours(open_model(model, {"weights": "bf16", "compute": "fp32", "isa": isa}), feeds)
    assert_close(found, feeds["x0"] @ weight.astype(np.float64), 1e-6)
    session = open_model(model, {"weights": "int8", "compute": "fp32", "isa": isa})
    ((rounded,),) = run_ours(session, {"x0": np.eye(WIDTH, dtype=np.float32)[None]})
    assert_close(run_ours(session, feeds)[0], feeds["x0"] @ rounded.astype(np.float64), 1e-5)


@pytest.mark.parametrize("weights", ROUNDED)
@given(seed=seeds)
def test_fusing_adds_no_error(weights, seed):
    graph = Graph(rng := np.random.default_rng(seed))
    x = graph.input(*pick(rng, (2, 7), (3, 90)), WIDTH)
    model, feeds = graph.model(feed_forward(graph, x), fixed_sizes=pick(rng, True, False))
    fused, apart = (open_model(model, {"weights": weights, "fuse": fuse}) for fuse in (1, 0))
    assert [node.weights for node in node_records(fused) if node.kernel] == [weights]
    assert errors_of(fused, model, feeds) == pytest.approx(errors_of(apart, model, feeds), rel=0.1)


def test_a_few_large_channels_cost_little(rng):
    model, feeds = one_product(rng, 512, 64)
    feeds["x0"][..., 5] *= 100
    model = with_weight(model, lambda weight: weight[5].fill(0))
    # Without the rotation, the error would be 0.2.
    assert errors_of(open_model(model, {"weights": "int8"}), model, feeds)[0] < 0.06


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_weights_of_16_bits_are_rounded_too(rng, dtype):
    model, feeds = one_product(rng, dtype=dtype)
    (found,) = run_ours(open_model(model, {"weights": "int8"}), feeds)
    weight = onnx.numpy_helper.to_array(model.graph.initializer[0])
    least, most = ERRORS["int8"]
    assert least < relative_error(found, feeds["x0"].astype(float) @ weight.astype(float)) < most


@pytest.mark.parametrize("attributes", [{"transB": 1}, {"alpha": 0.5, "beta": 0.1}, {"transA": 1}], ids=str)
def test_a_gemm_is_rounded_with_any_attributes(rng, attributes):
    graph = Graph(rng)
    bias = graph.constant(normal(rng, WIDTH) / 8)
    model, feeds = graph.model(
        graph.op("Gemm", graph.input(WIDTH, WIDTH), graph.weight(WIDTH, WIDTH), bias, **attributes)
    )
    assert precisions_of(open_model(model, {"weights": "int8"}), model, feeds) == ["int8"]


def test_stored_is_the_default_and_rounds_nothing(rng):
    graph = Graph(rng)
    model, feeds = graph.model(feed_forward(graph, graph.input(2, 20, WIDTH)))
    default = open_model(model, None)
    assert precisions_of(default, model, feeds) == ["stored"]
    assert_array_equal(
        run_ours(default, feeds)[0], run_ours(open_model(model, {"weights": "stored"}), feeds)[0]
    )


def projections(rng):
    """Three MatMuls and a Gemm, all of one input and one weight."""
    graph = Graph(rng)
    x = graph.input(40, WIDTH)
    weight = graph.weight(WIDTH, WIDTH)
    products = [graph.op("MatMul", x, graph.weight(WIDTH, WIDTH), name=f"attention/{name}") for name in "qk"]
    products += [graph.op("MatMul", x, weight, name="tied"), graph.op("Gemm", x, weight, name="head")]
    return graph.model(*products)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"weights": "int8"}, "int8 int8 int8 int8"),
        ({"weights.op.Gemm": "int4"}, "stored stored stored int4"),
        ({"weights": "int8", "weights.op.MatMul": "bf16"}, "bf16 bf16 bf16 int8"),
        ({"weights": "int8", "weights.node.attention/k": "stored"}, "int8 stored int8 int8"),
        ({"weights.op.MatMul": "int8", "weights.node.attention/*": "int4"}, "int4 int4 int8 stored"),
        (
            {"weights.node.*": "int4", "weights.node.att*": "bf16", "weights.node.attention/q": "int8"},
            "int8 bf16 int4 int4",
        ),
        ({"weights": "int8", "kernel.node.tied": "cpu_ep"}, "int8 int8 stored int8"),
    ],
)
def test_rules_set_each_nodes_precision(rng, options, expected):
    model, feeds = projections(rng)
    session = open_model(model, options)
    assert precisions_of(session, model, feeds) == expected.split()
    recorded = {node.name: node.weights or "stored" for node in node_records(session)}
    assert [recorded[node.name] for node in model.graph.node] == expected.split()


def test_a_rule_splits_a_feed_forward_layer(rng):
    graph = Graph(rng)
    hidden = graph.op("Relu", graph.linear(graph.input(2, 20, WIDTH), bias=False, name="up"))
    model, feeds = graph.model(graph.linear(hidden, bias=False, name="down"))
    for name in ("up", "down"):
        session = open_model(model, {f"weights.node.{name}": "int4"})
        assert precisions_of(session, model, feeds) == ["int4"]
        assert [node.name for node in node_records(session) if node.weights == "int4"] == [name]


def test_other_readers_of_a_weight_get_it_unrounded(rng):
    graph = Graph(rng)
    table = graph.weight(WIDTH, WIDTH)
    graph.feeds["ids"] = np.int64([[3, 1, 4, 15, 9, 26]])
    embedded = graph.op("Gather", table, "ids")
    model, feeds = graph.model(embedded, graph.op("Relu", graph.op("MatMul", embedded, table)))
    assert precisions_of(open_model(model, {"weights": "int8"}), model, feeds) == ["stored", "int8"]


def saved(model, tmp_path, external):
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=external)
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_both_branches_of_an_if_round_the_outer_graphs_weight(rng, tmp_path, external, has_bias):
    graph = Graph(rng)
    x = graph.input(2, 20, WIDTH)
    weight = graph.weight(WIDTH, WIDTH)
    branches = {}
    for name in ("then_branch", "else_branch"):
        first = len(graph.nodes)
        y = graph.op("MatMul", x, weight, name=name)
        branches[name] = graph.subgraph(first, [graph.op("Add", y, graph.row(WIDTH)) if has_bias else y])
    graph.feeds["flag"] = np.array(True)
    model, feeds = graph.model(graph.op("If", "flag", **branches))
    path = saved(model, tmp_path, external)
    session = open_model(path, {"weights": "int8", "weights.node.else_branch": "bf16"})
    assert precisions_of(session, path, feeds) == ["int8"]
    assert precisions_of(session, path, feeds | {"flag": np.array(False)}) == ["bf16"]


@pytest.mark.parametrize("external", [False, True])
def test_a_loops_body_is_rounded(rng, tmp_path, external):
    graph = Graph(rng)
    x = graph.input(2, 20, WIDTH)
    declare = onnx.helper.make_tensor_value_info
    carried = [
        declare("turn", onnx.TensorProto.INT64, []),
        declare("goes_on", onnx.TensorProto.BOOL, []),
        declare("state", onnx.TensorProto.FLOAT, [None, None, WIDTH]),
    ]
    body = graph.subgraph(0, [graph.op("Identity", "goes_on"), feed_forward(graph, "state")], carried)
    model, feeds = graph.model(graph.op("Loop", graph.constant(3, np.int64), "", x, body=body))
    path = saved(model, tmp_path, external)
    session = open_model(path, {"weights": "int8"})
    assert 1e-3 < errors_of(session, path, feeds)[0] < 0.03
    assert [(node.weights, node.runs) for node in node_records(session) if node.kernel] == [("int8", 3)]


@given(seed=seeds)
def test_a_convolution_is_a_product_of_its_windows(isa, seed):
    graph = Graph(rng := np.random.default_rng(seed))
    axes = pick(rng, 1, 2)
    channels = pick(rng, 32, 45)
    filters = pick(rng, 1, 17, 70)
    weight = normal(rng, filters, channels, *rng.integers(1, 4, axes), dtype=ml_dtypes.bfloat16)
    inputs = [
        graph.input(pick(rng, 1, 3), channels, *([150] if axes == 1 else [9, 12])),
        graph.constant(weight),
    ]
    settings = {
        "strides": rng.integers(1, 4, axes).tolist(),
        "dilations": rng.integers(1, 4, axes).tolist(),
        "pads": rng.integers(0, 3, 2 * axes).tolist(),
    }
    inputs += [graph.row(filters)] * pick(rng, 0, 1)
    y = graph.op("Conv", *inputs, **settings)
    model, feeds = graph.model(
        pick(rng, lambda: y, lambda: graph.activation(y, pick(rng, "Relu", "erf_gelu")))()
    )
    # The weight fits bf16, so nothing is lost.
    session = open_model(model, {"weights.op.Conv": "bf16", "compute": "fp32", "isa": isa})
    assert_close(run_ours(session, feeds)[0], run_on(stock_session(model), feeds)[0], 1e-5)


def convolutions(rng, sizes, kernels, **settings):
    graph = Graph(rng)
    x = graph.input(2, 32, *sizes)
    for kernel in kernels:
        x = graph.op("Tanh", graph.op("Conv", x, normal(rng, 32, 32, *kernel) / 32, **settings))
    return graph.model(x)


def rounded_convolutions(model):
    nodes = node_records(open_model(model, {"weights": "int8", "_may_decline": 1}))
    return [node.weights == "int8" for node in nodes if node.op_type == "Conv"]


def test_without_a_rule_only_the_convolutions_that_make_tokens_are_rounded(rng):
    assert rounded_convolutions(convolutions(rng, [50], [[3]] * 3)[0]) == [True, True, False]
    assert rounded_convolutions(convolutions(rng, [16, 16], [[3, 3]])[0]) == [False]
    patches, feeds = convolutions(rng, [16, 16], [[4, 4]], strides=[4, 4])
    assert precisions_of(open_model(patches, {"weights": "int8"}), patches, feeds) == ["int8"]


@pytest.mark.parametrize(
    ("settings", "reason"), [({"auto_pad": "SAME_UPPER"}, "auto_pad"), ({"group": 2}, "group")]
)
def test_other_convolutions_are_refused_with_a_reason(rng, settings, reason):
    graph = Graph(rng)
    x = graph.input(1, 32 * settings.get("group", 1), 50)
    model, _ = graph.model(graph.op("Conv", x, normal(rng, 8, 32, 3), name="first", **settings))
    with pytest.raises(InputError, match=f"weights.op.Conv changes no node.*'first'.*{reason}"):
        open_model(model, {"weights.op.Conv": "int8"})


@pytest.mark.parametrize("weights", ROUNDED)
@pytest.mark.parametrize("value", [np.nan, -np.inf, 3e38])
def test_a_weight_that_cannot_be_rounded_stays_as_it_is(rng, weights, value):
    model, feeds = projections(rng)
    model = with_weight(model, lambda weight: weight[:1, :1].fill(value))
    session = open_model(model, {"weights": weights})
    notes = {node.name: node.weights_note for node in node_records(session) if node.weights_note}
    assert sorted(notes) == ["head", "tied"] and "a NaN, an infinity" in notes["tied"]
    assert_close(run_on(session, feeds)[2][:, 1:], run_on(stock_session(model), feeds)[2][:, 1:], 1e-5)


@pytest.mark.parametrize("weights", ROUNDED)
@pytest.mark.parametrize("factor", [0, 1e-25, 1e25])
def test_a_columns_size_does_not_matter(rng, weights, factor):
    model, feeds = one_product(rng)
    (usual,) = run_ours(open_model(model, {"weights": weights}), feeds)
    model = with_weight(model, lambda weight: np.multiply(weight[:, :8], factor, out=weight[:, :8]))
    (found,) = run_ours(open_model(model, {"weights": weights}), feeds)
    assert_array_equal(found[..., 8:], usual[..., 8:])
    assert_close(found[..., :8], usual[..., :8] * factor, 0.01)


@pytest.mark.parametrize("weights", ROUNDED)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_only_its_row(rng, isa, weights, value):
    graph = Graph(rng)
    model, feeds = graph.model(graph.linear(graph.op("Gelu", graph.linear(graph.input(1, 20, WIDTH)))))
    feeds["x0"][0, 3, 70] = value
    ((found,),) = run_ours(open_model(model, {"weights": weights, "isa": isa}), feeds)
    assert np.isnan(found[3]).all() and np.isfinite(np.delete(found, 3, 0)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int9"}, "option weights is 'int9'.*int8"),
        ({"weights": ""}, "option weights is ''.*stored"),
        ({"weight": "int8"}, "unknown option 'weight'.*weights"),
        ({"weights.node.product": "fp32"}, "option weights.node.product is 'fp32'.*stored"),
        ({"weights.op.matmul": "int8"}, "option weights.op.matmul names an op.*MatMul"),
        ({"weights.op.Gemm": "int8"}, "option weights.op.Gemm matches no node"),
        ({"weights.node.prodcut": "int8"}, "matches no node.*did you mean 'product'"),
    ],
)
def test_a_wrong_option_is_refused(rng, options, message):
    with pytest.raises(InputError, match=message):
        open_model(one_product(rng)[0], options)


def test_an_option_that_changes_nothing_is_refused(rng):
    with pytest.raises(InputError, match=r"weights changes no node.*'product', its weight has K=16"):
        open_model(one_product(rng, k=16)[0], {"weights": "int8"})


def plain_session(model, options, through):
    """As a program or a library makes it that knows only onnxruntime."""
    device = ep_device()
    sess_options = ort.SessionOptions()
    # Warnings are the default, but a command that another test ran in this process has turned them off.
    sess_options.log_severity_level = 2
    providers = None
    if through == "device":
        sess_options.add_provider_for_devices([device], options)
    elif through == "providers":
        providers = [(device.ep_name, options)]
    else:
        providers = [device.ep_name]
        for key, value in options.items():
            sess_options.add_session_config_entry(f"ep.catlassexecutionprovider.{key}", value)
    return ort.InferenceSession(model.SerializeToString(), sess_options, providers, enable_fallback=False)


@pytest.mark.parametrize("through", ["device", "providers", "config"])
def test_plain_onnxruntime_passes_the_option_and_its_rules(rng, through):
    model, feeds = projections(rng)
    session = plain_session(model, {"weights": "int8", "weights.node.attention/k": "int4"}, through)
    assert precisions_of(session, model, feeds) == ["int8", "int4", "int8", "int8"]


def test_another_back_end_refuses_the_option(rng):
    with pytest.raises(Exception, match=r"option weights .* cannot go with backend=ascend"):
        plain_session(one_product(rng)[0], {"weights": "int8", "backend": "ascend"}, "device")


def test_plain_onnxruntime_warns_once_of_an_option_that_changes_nothing(rng, capfd):
    model, feeds = one_product(rng, k=16)
    session = plain_session(model, {"weights": "int8"}, "device")
    for _ in range(2):
        session.run(None, feeds)
    log = capfd.readouterr().err
    assert log.count("weights=int8 changes no node") == 1 and "K=16" in log
