"""Graphs that onnxruntime's own quantizers write, against the CPU provider running them node by node."""

import numpy as np
import onnx
import pytest
from cases import maybe, pick, seeds
from hypothesis import given
from nodes import (
    StockNode,
    assert_close,
    kernels_of,
    make_model,
    normal,
    quiet_options,
    run_ours,
    stock_session,
)
from numpy.testing import assert_array_equal
from onnx.helper import make_node
from onnxruntime import quantization
from onnxruntime.quantization import QuantType

import catlass_ep
from catlass_ep._provider.session import node_records

K, N = 70, 90


def random_bytes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape, dtype)


def layer(rng, tail, residual_shape=(2, 29, N)):
    """A float MatMul with a bias and then these steps, and its feeds."""
    arrays = {"x": normal(rng, 2, 29, K), "w": normal(rng, K, N) / 8, "bias": normal(rng, N)}
    nodes = [make_node("MatMul", ["x", "w"], ["z"], "product"), make_node("Add", ["z", "bias"], ["t0"])]
    for index, step in enumerate(tail):
        inputs = [f"t{index}", "residual"] if step == "Add" else [f"t{index}"]
        nodes.append(make_node(step, inputs, [f"t{index + 1}"]))
    if "Add" in tail:
        arrays["residual"] = normal(rng, *residual_shape)
    model, feeds = make_model(nodes, arrays, ["w", "bias"], [f"t{len(tail)}"], opset=21)
    # Free sizes keep onnxruntime from turning the MatMul and its bias into a Gemm.
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = f"{value.name}_batch"
    return onnx.shape_inference.infer_shapes(model), feeds


def dynamic(model, tmp_path, **settings):
    # Weights of 7 bits, since the CPU provider saturates on 8 with AVX2.
    quantization.quantize_dynamic(model, tmp_path / "dynamic.onnx", reduce_range=True, **settings)
    return onnx.load(tmp_path / "dynamic.onnx")


def static(model, feeds, tmp_path, **settings):
    class Reader(quantization.CalibrationDataReader):
        # Half the range, so that some values saturate.
        batches = iter([{name: array / 2 for name, array in feeds.items()}])

        def get_next(self):
            return next(self.batches, None)

    onnx.save(model, tmp_path / "float.onnx")
    quantization.quantize_static(tmp_path / "float.onnx", tmp_path / "static.onnx", Reader(), **settings)
    return onnx.load(tmp_path / "static.onnx")


def run_both(model, feeds, options=None):
    """Our outputs, the CPU provider's, and the ops that we leave to it."""
    session = catlass_ep.create_session(model, options, quiet_options())
    found = run_ours(session, feeds)
    left = [node.op_type for node in node_records(session) if not node.kernel and not node.fused_into]
    return found, stock_session(model, optimized=False).run(None, feeds), sorted(left)


def assert_same_but_for_ties(found, expected):
    """The CPU provider sums floats, so a sum that lies halfway between two codes may get the other one."""
    differences = np.abs(found - expected)
    assert np.mean(differences > 1e-5 * np.abs(expected).max()) < 0.002
    assert differences.max() < np.ptp(expected) / 50


@given(seed=seeds)
def test_dynamic_quantize_linear_gives_the_cpu_providers_codes(isa, seed):
    rng = np.random.default_rng(seed)
    x = normal(rng, pick(rng, 1, 3, 200), pick(rng, 1, 17, 300))
    x = pick(rng, x, np.abs(x), -np.abs(x), x * 1e20, x * 0)
    case = StockNode("DynamicQuantizeLinear", {"x": x}, outputs=("y", "scale", "zero"))
    for found, expected in zip(case.run(isa=isa), case.run_stock(), strict=True):
        assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_a_dynamic_product(rng, isa, value):
    inputs = {"a": normal(rng, 3, K), "b": random_bytes(rng, np.int8, K, N), "scale": normal(rng, N)}
    inputs["a"][2, -1] = value
    (found,) = StockNode("com.microsoft.DynamicQuantizeMatMul", inputs, ["b", "scale"]).run(isa=isa)
    assert np.isnan(found).all()


@pytest.mark.parametrize("tail", [[], ["Gelu"], ["Add"], ["Relu", "Add"]], ids=str)
@pytest.mark.parametrize("weight_type", [QuantType.QInt8, QuantType.QUInt8])
def test_a_dynamically_quantized_layer_is_one_kernel(rng, tmp_path, isa, tail, weight_type):
    model, feeds = layer(rng, tail)
    model = dynamic(model, tmp_path, weight_type=weight_type, per_channel=bool(tail))
    (found,), (expected,), left = run_both(model, feeds, {"isa": isa})
    assert left == []
    assert_close(found, expected, 1e-6)


def test_a_residual_may_turn_out_to_broadcast(rng, tmp_path):
    model, feeds = layer(rng, ["Add"], residual_shape=(1, 29, N))
    (found,), (expected,), left = run_both(dynamic(model, tmp_path), feeds)
    assert left == []
    assert_close(found, expected, 1e-6)


def projections(rng, tmp_path, widths):
    """Products of one input, of which every second has a bias."""
    arrays = {"x": normal(rng, 2, 29, K)}
    nodes = []
    for index, width in enumerate(widths):
        arrays |= {f"w{index}": normal(rng, K, width), f"bias{index}": normal(rng, width)}
        nodes.append(make_node("MatMul", ["x", f"w{index}"], [f"z{index}"], f"product{index}"))
        if index % 2:
            nodes.append(make_node("Add", [f"z{index}", f"bias{index}"], [f"y{index}"]))
    outputs = [f"y{index}" if index % 2 else f"z{index}" for index in range(len(widths))]
    model, feeds = make_model(nodes, arrays, set(arrays) - {"x"}, outputs, opset=21)
    return dynamic(onnx.shape_inference.infer_shapes(model), tmp_path), feeds


@pytest.mark.parametrize(
    ("widths", "options", "kernels"),
    [
        ([N, 17], {}, ["auto"]),
        ([N, 17, 130], {}, ["auto"]),
        ([N, 17, 130], {"kernel.op.MatMulInteger": "reference"}, ["reference"]),
        ([N, 17, 130], {"kernel.node.product1_quant": "splitk"}, ["auto", "auto", "basic", "splitk"]),
        ([N, 17, 130, 5], {}, ["auto", "auto", "auto", "auto", "basic"]),
    ],
)
def test_up_to_three_products_of_one_input_are_one_kernel(rng, tmp_path, widths, options, kernels):
    model, feeds = projections(rng, tmp_path, widths)
    found, expected, left = run_both(model, feeds, options)
    assert left == []
    assert (
        sorted(node.kernel for node in node_records(catlass_ep.create_session(model, options)) if node.kernel)
        == kernels
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-6)


def test_only_one_of_two_products_takes_their_sum(rng, tmp_path):
    arrays = {
        "x": normal(rng, 2, 9, K),
        "y": normal(rng, 2, 9, K),
        "u": normal(rng, K, N),
        "v": normal(rng, K, N),
    }
    nodes = [make_node("MatMul", ["x", "u"], ["xu"]), make_node("MatMul", ["y", "v"], ["yv"])]
    model, feeds = make_model([*nodes, make_node("Add", ["xu", "yv"], ["sum"])], arrays, "uv", ["sum"], 21)
    (found,), (expected,), left = run_both(dynamic(onnx.shape_inference.infer_shapes(model), tmp_path), feeds)
    assert left == []
    assert_close(found, expected, 1e-6)


@pytest.mark.parametrize("kernel", ["auto", "splitk", "reference"])
@pytest.mark.parametrize("code_type", [QuantType.QInt8, QuantType.QUInt8])
def test_a_qdq_product_between_floats_is_one_kernel(rng, tmp_path, isa, kernel, code_type):
    model, feeds = layer(rng, ["Gelu", "Add"])
    settings = {"activation_type": code_type, "per_channel": kernel != "splitk"}
    model = static(model, feeds, tmp_path, op_types_to_quantize=["MatMul"], **settings)
    (found,), (expected,), left = run_both(model, feeds, {"isa": isa, "kernel.op.MatMul": kernel})
    assert left == []
    assert_same_but_for_ties(found, expected)


@pytest.mark.parametrize("kernel", ["auto", "reference"])
@pytest.mark.parametrize("code_type", [QuantType.QInt8, QuantType.QUInt8])
def test_a_quantized_neighbour_keeps_its_codes(rng, tmp_path, isa, kernel, code_type):
    """onnxruntime makes one QLinearAdd of the Add, its two DequantizeLinear nodes and its QuantizeLinear."""
    model, feeds = layer(rng, [])
    model = static(model, feeds, tmp_path, activation_type=code_type)
    (found,), (expected,), left = run_both(model, feeds, {"isa": isa, "kernel.op.MatMul": kernel})
    assert left == ["Add", "DequantizeLinear", "DequantizeLinear", "DequantizeLinear", "QuantizeLinear"]
    assert_same_but_for_ties(found, expected)


def test_a_weight_with_a_scale_for_each_row_is_left(rng):
    arrays = {
        "a": random_bytes(rng, np.uint8, 3, N),
        "a_scale": np.float32(0.1),
        "a_zero": np.uint8(9),
        "b": random_bytes(rng, np.int8, N, N),
        "b_scale": np.abs(normal(rng, N)),
        "b_zero": np.zeros(N, np.int8),
    }
    nodes = [
        make_node("DequantizeLinear", ["a", "a_scale", "a_zero"], ["x"]),
        make_node("DequantizeLinear", ["b", "b_scale", "b_zero"], ["w"], axis=0),
        make_node("MatMul", ["x", "w"], ["y"]),
    ]
    model, _ = make_model(nodes, arrays, list(arrays)[1:], ["y"])
    assert not any(node.kernel for node in catlass_ep.explain(model))


@pytest.mark.parametrize("ops", [["MatMul"], None])
def test_compare_passes_quantized_layers(rng, tmp_path, ops):
    model, feeds = layer(rng, ["Gelu", "Add"])
    feeds = {name: normal(rng, 40, *array.shape[1:]) for name, array in feeds.items()}
    assert catlass_ep.compare(static(model, feeds, tmp_path, op_types_to_quantize=ops), feeds).passed
    assert catlass_ep.compare(dynamic(model, tmp_path), feeds).passed


def exact_convolution(x, w, strides, dilations, pads):
    axes = x.ndim - 2
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:axes], pads[axes:], strict=True)])
    reach = [(size - 1) * step + 1 for size, step in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, range(2, x.ndim))
    windows = windows[(..., *(slice(None, None, step) for step in strides + dilations))]
    return np.einsum("nchi,fci->nfh" if axes == 1 else "nchwij,fcij->nfhw", windows, w)


@given(seed=seeds)
def test_conv_integer_is_exact(isa, seed):
    rng = np.random.default_rng(seed)
    axes, channels, filters = pick(rng, 1, 2), pick(rng, 1, 3, 50), pick(rng, 1, 17, 70)
    x_type, w_type = pick(rng, np.uint8, np.int8), pick(rng, np.uint8, np.int8)
    x = random_bytes(rng, x_type, pick(rng, 1, 2), channels, *([60] if axes == 1 else [9, 7]))
    w = random_bytes(rng, w_type, filters, channels, *rng.integers(1, 4, axes))
    x_zero = maybe(rng, random_bytes(rng, x_type))
    w_zero = maybe(rng, random_bytes(rng, w_type, *pick(rng, (), (filters,))))
    settings = {
        "strides": rng.integers(1, 4, axes).tolist(),
        "dilations": [pick(rng, 1, 3), 1][:axes],
        "pads": rng.integers(0, 3, 2 * axes).tolist(),
    }
    centred_x = x.astype(int) - (0 if x_zero is None else x_zero)
    centred_w = (w.astype(int).T - (0 if w_zero is None else w_zero)).T
    inputs = {"x": x, "w": w, "x_zero": x_zero, "w_zero": w_zero}
    case = StockNode("ConvInteger", inputs, ["w", "w_zero"], **settings)
    (found,) = case.run(isa=isa, **{"kernel.op.ConvInteger": pick(rng, *kernels_of("ConvInteger"))})
    assert_array_equal(found, exact_convolution(centred_x, centred_w, **settings))


def test_a_long_conv_integer_agrees_with_the_cpu_provider(rng):
    """Its patches are multiplied in several parts."""
    x, w = random_bytes(rng, np.uint8, 1, 64, 6000), random_bytes(rng, np.uint8, 40, 64, 7)
    inputs = {"x": x, "w": w, "x_zero": np.uint8(100), "w_zero": np.uint8(130)}
    case = StockNode("ConvInteger", inputs, ["w", "w_zero"], pads=[3, 3])
    assert_array_equal(case.run(threads=2)[0], case.run_stock()[0])


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [({"group": 2}, "group"), ({"auto_pad": "SAME_UPPER"}, "auto_pad"), ({"dilations": [2, 2]}, "dilated")],
)
def test_other_conv_integers_are_left_with_a_reason(rng, attributes, reason):
    x = random_bytes(rng, np.uint8, 1, 2 * attributes.get("group", 1), 9, 9)
    case = StockNode(
        "ConvInteger", {"x": x, "w": random_bytes(rng, np.uint8, 4, 2, 3, 3)}, ["w"], **attributes
    )
    (node,) = catlass_ep.explain(case.model)
    assert reason in node.reason
