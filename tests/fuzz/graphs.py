"""Spoils one node's attributes, shapes, types and indices, and runs it through a real session."""

import numpy as np
import onnx
from cases import DECODER_CASES, pick
from gguf_weights import gguf_case
from library_cases import LIBRARY_CASES
from nodes import ORT_VERSION, StockNode, kernels_of, normal, our_session, run_on
from test_stock_attention import gqa
from test_stock_attention import node as gqa_node
from test_stock_matmul import blocked_weight, nbits

from catlass_ep import InputError
from catlass_ep._provider.plugin import describe

INTEGERS = (-1, 0, 1, 2, 3, 7, 16, 33, 200, 2**31 - 1, 2**31, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 1e-45, 3e38, np.inf, -np.inf, np.nan)
TYPES = (np.float32, np.float16, np.int8, np.uint8, np.int32, np.int64, np.bool_)
WORDS = (
    "none nd nz nz32 int4 e2m1 e4m3 token tensor channel group block k int8_token fp32 BNSD blocked matrix"
)
OPS = {(op["domain"], op["type"]): op for op in describe()["ops"]}


def stock_case(rng):
    x, half = normal(rng, 2, 3, 48), normal(rng, 3, 48, dtype=np.float16)
    codes, bytes_in = rng.integers(-128, 128, (48, 17), np.int8), rng.integers(0, 256, (3, 48), np.uint8)
    row, scale, zero, matrix = normal(rng, 48), normal(rng, 17), codes[0], codes.astype(np.float16)
    table, steps, zeros, _ = blocked_weight(rng, 9, 64, 4, 32, np.float32, "packed")
    heads = {name: normal(rng, 2, 2, 3, 8, dtype=np.float16) for name in "qkv"}
    heads |= {"mask": np.ones((3, 6), bool), "past_k": heads["k"], "past_v": heads["v"]}
    scaled = {"a_scale": scale[:1], "b_scale": scale, "a_zero": np.uint8(3), "b_zero": zero, "bias": scale}
    skip = {"x": x, "skip": x, "gamma": row, "beta": row}

    def node(op_type, inputs, *outputs, **attributes):
        constants = [name for name in list(inputs)[1:] if rng.random() < 0.8]
        return StockNode(op_type, inputs, constants, ("y", *outputs), **attributes)

    return pick(
        rng,
        lambda: nbits(rng, x, 17, pick(rng, 2, 4, 8), 16, pick(rng, "packed", "float"), 4, scale)[0],
        lambda: gqa_node(
            *gqa(rng, [9, 5], 2, 12, pick(rng, True, False), rotary=8, bias=normal(rng, 1, 1, 2, 9))
        ),
        lambda: node("Attention", heads, "k2", "v2", "scores"),
        lambda: node(
            "Attention",
            heads | dict.fromkeys(["past_k", "past_v", "mask"]) | {"n": np.int64([3, 2])},
            opset=24,
        ),
        lambda: node("MatMul", {"a": half, "b": pick(rng, matrix, matrix[None], matrix[:, 0])}),
        lambda: node("Gemm", {"a": half, "b": matrix, "c": matrix[0]}),
        lambda: node("MatMulInteger", {"a": bytes_in, "b": codes, "a_zero": np.uint8(3), "b_zero": zero}),
        lambda: node("DynamicQuantizeLinear", {"x": x}, "scale", "zero"),
        lambda: node(
            "ConvInteger",
            {"x": bytes_in[None], "w": codes[:, :6].reshape(48, 3, 2), "x_zero": np.uint8(3)},
            strides=[2],
            dilations=[2],
            pads=[1, 2],
        ),
        lambda: node("com.microsoft.MatMulIntegerToFloat", {"a": bytes_in, "b": codes, **scaled}),
        lambda: node(
            "com.microsoft.DynamicQuantizeMatMul", {"a": x, "b": codes, "s": scale, "z": zero, "c": scale}
        ),
        lambda: node("LayerNormalization", {"x": x, "gamma": row, "beta": row}, "mean", "inverse"),
        lambda: node(pick(rng, "RMSNormalization", "SimplifiedLayerNormalization"), {"x": x, "gamma": row}),
        lambda: node("com.microsoft.SkipLayerNormalization", skip | {"bias": row}, "mean", "inverse", "sum"),
        lambda: node("com.microsoft.SkipSimplifiedLayerNormalization", skip, "", "", "sum"),
        lambda: StockNode(
            "com.microsoft.GatherBlockQuantized",
            {"table": table.reshape(9, -1), "ids": np.int64([[8, -1]]), "steps": steps, "zeros": zeros},
            ("table", "steps", "zeros"),
            block_size=32,
        ),
    )()


def spoil_array(rng, array):
    shape, kind = list(array.shape), pick(rng, "value", "value", "size", "size", "rank", "hollow", "type")
    if kind == "value" and array.size:
        changed = array.copy()
        value = (
            np.int64(pick(rng, *INTEGERS)) if array.dtype.kind in "iub" else np.float32(pick(rng, *FLOATS))
        )
        changed.flat[rng.integers(array.size)] = value.astype(array.dtype)
        return changed
    if kind == "type":
        return np.ones(shape, pick(rng, *TYPES)) if array.size else array
    axis = rng.integers(max(len(shape), 1))
    size = shape[axis] if shape else 1
    if kind == "hollow" and len(shape) > 1 and array.size:
        # With no elements, a size can be anything.
        shape[axis - 1], shape[axis] = 0, pick(rng, 2**31, 2**40)
        return np.empty(shape, array.dtype)
    choices = ([], [1, size], [1] * 8 + [size]) if kind == "rank" else ([0], [1], [size + 1], [size // 2])
    shape[axis : axis + 1] = pick(rng, *choices)
    return np.resize(array, shape) if max(shape, default=0) < 2**20 else array


def spoil_attribute(rng, node):
    if not (known := OPS[node.domain, node.op_type]["attributes"]):
        return
    attribute = pick(rng, *known)
    value = {
        "int": lambda: pick(rng, *INTEGERS),
        "float": lambda: pick(rng, *FLOATS),
        "str": lambda: pick(rng, *WORDS.split(), "", b"\xff\0{%s"),
        "tuple": lambda: [pick(rng, 1, 1, 2, pick(rng, *INTEGERS)) for _ in range(rng.integers(1, 7))],
    }[attribute["type"] if rng.random() < 0.95 else pick(rng, "int", "float", "str", "tuple")]()
    kept = [old for old in node.attribute if old.name != attribute["name"]]
    del node.attribute[:]
    node.attribute.extend([*kept, onnx.helper.make_attribute(attribute["name"], value)])


def spoiled_model(rng, case):
    (node,) = case.model.graph.node
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in case.model.graph.initializer}
    arrays = case.feeds | constants
    for _ in range(pick(rng, 1, 1, 2, 3)):
        kind, name = (
            pick(rng, "array", "array", "array", "attribute", "attribute", "port", "axis"),
            pick(rng, *arrays),
        )
        if kind == "array":
            arrays[name] = spoil_array(rng, arrays[name])
        elif kind == "attribute":
            spoil_attribute(rng, node)
        elif kind == "port":
            node.input[rng.integers(len(node.input))] = pick(rng, "", name)
        elif arrays[name].ndim:
            # One size changes wherever it occurs, which gets past the checks that shapes agree.
            old, new = pick(rng, *arrays[name].shape), pick(rng, 0, 0, 1, 5)
            shapes = {key: [new if size == old else size for size in x.shape] for key, x in arrays.items()}
            arrays = {
                key: np.resize(x, shapes[key]) if x.size and np.prod(shapes[key]) < 2**20 else x
                for key, x in arrays.items()
            }
    helper, hides = onnx.helper, rng.random() < 0.6
    feeds = {name: array for name, array in arrays.items() if name not in constants}
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim if hides else x.shape
        )
        for name, x in feeds.items()
    ]
    node.overload = ""
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    tensors = [onnx.numpy_helper.from_array(arrays[name], name) for name in constants]
    graph = helper.make_graph([node], "fuzz", inputs, outputs, tensors)
    return helper.make_model(graph, opset_imports=case.model.opset_import, ir_version=11), feeds


def kills_onnxruntime(model):
    """It dies on these without the plugin too, as docs/limits.md says."""
    (node,) = model.graph.node
    if node.op_type == "LayerNormalization" and node.input[2:] == [""]:
        return True
    if ORT_VERSION >= (1, 32):
        return False
    given = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type == "GatherBlockQuantized":
        return given.get("bits", 4) % 2**32 == 0
    if node.op_type == "LayerNormalization":
        ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.graph.input}
        ranks |= {tensor.name: len(tensor.dims) for tensor in model.graph.initializer}
        rank = ranks.get(node.input[0], 0)
        return not -rank <= given.get("axis", -1) < rank
    return False


def trial(rng, _):
    ours = pick(rng, *(DECODER_CASES | LIBRARY_CASES).values())
    case = rng.choice([ours, gguf_case, stock_case], p=[0.65, 0.07, 0.28])(rng)
    op_type = case.model.graph.node[0].op_type
    options = {"isa": pick(rng, *describe()["isas"]), "threads": pick(rng, 1, 3), "pool": "own"}
    options[f"kernel.op.{op_type}"] = pick(rng, *kernels_of(op_type))
    with np.errstate(all="ignore"):
        model, feeds = spoiled_model(rng, case)
    if kills_onnxruntime(model):
        return "left out"
    return outcome(lambda: our_session(model, options), feeds)


def outcome(open_session, feeds):
    try:
        session = open_session()
    except InputError:
        return "refused"
    try:
        run_on(session, feeds)
    except Exception as error:
        assert type(error).__module__.startswith("onnxruntime") or type(error) is RuntimeError, repr(error)
        return "refused"
    return "ran"
