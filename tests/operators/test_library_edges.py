"""Bad indices, shapes and attributes of the general ops, their variants, and their extremes."""

import os
import threading

import numpy as np
import pytest
from cases import pick, seeds
from hypothesis import given
from library_cases import LIBRARY_CASES
from ml_dtypes import float8_e4m3fn
from nodes import OneNode, assert_close, kernels_of, normal, our_session, run_ours
from numpy.testing import assert_array_equal

import catlass_ep
from catlass_ep import InputError, kernels
from catlass_ep import custom_ops as ops
from catlass_ep._provider.session import node_records
from catlass_ep.custom_ops._definition import OPSETS

INDICES = (
    "group_list",
    "block_table",
    "select_idx",
    "select_num",
    "row_index",
    "q_lens",
    "kv_lens",
    "shapes",
)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


GROUPED = {"a": ones(6, 4), "b": ones(2, 4, 5), "group_list": np.array([2, 6])}
SEQUENCES = {
    "q": ones(3, 2, 8),
    "k": ones(9, 1, 8),
    "v": ones(9, 1, 8),
    "q_lens": np.array([3]),
    "kv_lens": np.array([9]),
}
PAGED = SEQUENCES | {"k": ones(4, 4, 1, 8), "v": ones(4, 4, 1, 8), "block_table": np.int32([[0, 3, 1]])}
SELECTED = SEQUENCES | {
    "select_idx": np.array([[[0, 2], [1, -1]]]),
    "select_num": np.array([[2, 1]]),
    "block_shape": (4, 4),
}
ROUTED = {"x": ones(3, 4), "logit": ones(3), "row_index": np.array([0, 1, 1]), "batch": 2}
FLAT = {
    "a": ones(6),
    "b": ones(12),
    "c": ones(8),
    "shapes": np.array([[2, 4, 3]]),
    "alpha": ones(1),
    "beta": ones(1),
}
SPARSE = {"a": ones(1, 8, dtype=np.int8), "values": ones(1, 4, dtype=np.int8), "index": np.uint8([[0]])}
CODES = {"a": ones(2, 8, dtype=np.int8), "b": ones(8, 5, dtype=np.int8)}
FP8 = {name: codes.astype(float8_e4m3fn) for name, codes in CODES.items()}


@pytest.mark.parametrize(
    ("op", "valid", "change", "message"),
    [
        (
            ops.matmul,
            GROUPED,
            {"group_list": np.array([2, 7])},
            r"group_list\[1\] is 7, but must be from 2 to 6",
        ),
        (ops.matmul, GROUPED, {"group_list": np.array([3, 2])}, r"group_list\[1\] is 2"),
        (
            ops.matmul,
            GROUPED,
            {"group_list": np.array([-1, 2]), "group_list_type": 1},
            r"group_list\[0\] is -1",
        ),
        (
            ops.matmul,
            GROUPED,
            {"group_list": np.array([2, 2**63 - 1]), "group_list_type": 1},
            f"is {2**63 - 1}",
        ),
        (ops.matmul, GROUPED, {"group_list": np.array([2])}, "1 groups, but the leading axes of b are"),
        (ops.matmul, GROUPED, {"a": ones(6, 3)}, "a has K=3, but b has K=4"),
        (ops.matmul, GROUPED, {"bias": ones(4)}, r"bias has shape \[4\], but needs \[5\] or \[2, 5\]"),
        (ops.matmul, GROUPED, {"activation": "rellu"}, "did you mean 'relu'"),
        (ops.matmul, GROUPED, {"variant": "spiltk"}, "did you mean 'splitk'"),
        (ops.matmul, GROUPED, {"group_axis": "k"}, "needs trans_a=1"),
        (ops.matmul, GROUPED, {"extent": (6, 5, 9)}, "give . 9 "),
        (ops.matmul, GROUPED, {"group_list": None, "a": ones(3, 6, 4)}, "one size must divide the other"),
        (ops.attention, SEQUENCES, {"q_lens": np.array([4])}, r"q_lens\[0\] is 4, but q has room for 3"),
        (ops.attention, SEQUENCES, {"kv_lens": np.array([-2])}, r"kv_lens\[0\] is -2"),
        (ops.attention, SEQUENCES, {"kv_lens": np.array([8])}, "kv_lens adds up to 8, but k has 9"),
        (
            ops.attention,
            PAGED,
            {"block_table": np.int32([[0, 4, 1]])},
            r"block_table\[0, 1\] is 4, but the pool has 4",
        ),
        (ops.attention, PAGED, {"block_table": np.int32([[0, 1, -1]])}, r"block_table\[0, 2\] is -1"),
        (
            ops.attention,
            PAGED,
            {"kv_lens": np.array([13])},
            r"kv_lens\[0\] is 13, but a row of block_table covers 12",
        ),
        (
            ops.attention,
            SELECTED,
            {"select_idx": np.array([[[0, 3], [1, -1]]])},
            r"select_idx\[0, 0, 1\] is 3",
        ),
        (
            ops.attention,
            SELECTED,
            {"select_idx": np.array([[[2, 2], [1, -1]]])},
            "is 2, but must be at least 3",
        ),
        (ops.attention, SELECTED, {"select_num": np.array([[2, 3]])}, r"select_num\[0, 1\] is 3"),
        (
            ops.finalize_routing,
            ROUTED,
            {"row_index": np.array([0, 2, 1])},
            r"row_index\[1\] is 2, but must be from 0 to 1",
        ),
        (
            ops.finalize_routing,
            ROUTED,
            {"shared": ones(2, 4), "shared_offset": 1},
            "shared_offset=1, but batch is 2",
        ),
        (ops.group_gemm, FLAT, {"shapes": np.array([[2, 4, -3]])}, r"shapes\[0\] is \[2, 4, -3\]"),
        (
            ops.group_gemm,
            FLAT,
            {"shapes": np.array([[2, 4, 2]])},
            "a has 6 elements, but shapes accounts for 4",
        ),
        (ops.group_gemm, FLAT, {"shapes": np.array([[2**40, 1, 2**40]])}, "does not fit in 64 bits"),
        (ops.sparse_matmul, SPARSE, {"index": np.uint8([[0x30]])}, r"codes \(3, 0\) for run 1 of row 0"),
        (ops.sparse_matmul, SPARSE, {"index": np.uint8([[1]])}, "may not share a place"),
        (ops.quant_matmul, CODES, {"a_scale": ones(2)}, "a_mode is none"),
        (
            ops.quant_matmul,
            CODES,
            {"b": ones(8, 5, dtype=np.uint8)},
            "packed data must be uint8, with its type",
        ),
        (ops.quant_matmul, CODES, {"bias": ones(5), "out_dtype": 6}, "int32 output takes neither"),
        (ops.quant_matmul, FP8, {"b": CODES["b"]}, "fp8 goes only with fp8"),
        (ops.quant_matmul, FP8, {"out_dtype": 6}, "fp8 takes neither scales by block nor an int32"),
        (ops.swi_glu, {"x": ones(2, 4)}, {"x": ones(2, 5)}, "even last axis"),
    ],
)
def test_the_error_names_the_node_and_the_value(op, valid, change, message, monkeypatch):
    # The Python side would refuse some of these first, while it makes their bodies.
    monkeypatch.setattr("nodes.attach_bodies", lambda model: model.opset_imports.update(OPSETS))
    OneNode(op, **valid).run()
    with pytest.raises(Exception, match=f"{op.name} 'node': .*{message}"):
        OneNode(op, **(valid | change)).run()
    with pytest.raises(InputError, match=f"{op.function_name}: .*{message}"):
        getattr(kernels, op.function_name)(**(valid | change))


def spoil(rng, op, arguments):
    """Changes one index, one size or one attribute."""
    arrays = [key for key, value in arguments.items() if isinstance(value, np.ndarray)]
    indices = [key for key in arrays if key in INDICES and arguments[key].size]
    extreme = pick(rng, -1, 0, 1, 3, 200, 2**31 - 1, -(2**31), 2**62, -(2**62))
    kind = pick(rng, "index", "index", "size", "size", "rank", "attribute")
    if kind == "index" and indices:
        key = pick(rng, *indices)
        changed = arguments[key].copy()
        changed.flat[rng.integers(changed.size)] = np.int64(extreme).astype(changed.dtype)
        return {key: changed}
    attributes = [a for a in op.attributes if a.type in (int, tuple) and a.name != "batch"]
    if kind == "attribute" and attributes:
        attribute = pick(rng, *attributes)
        if attribute.type is int:
            return {attribute.name: extreme}
        items = list(arguments.get(attribute.name, (1, 1)))
        # Large pads or shapes are legal, and only fill the memory.
        items[rng.integers(len(items))] = 5 if 200 <= extreme < 2**30 else extreme
        return {attribute.name: pick(rng, items, items, items[1:])}
    key = pick(rng, *arrays)
    shape = list(arguments[key].shape)
    axis = rng.integers(len(shape))
    shape[axis : axis + 1] = (
        pick(rng, [], [1, shape[axis]]) if kind == "rank" else [pick(rng, 0, 1, shape[axis] + 1)]
    )
    return {key: np.resize(arguments[key], shape)}


@pytest.mark.parametrize("name", LIBRARY_CASES)
@given(seed=seeds)
def test_a_spoiled_call_is_refused_or_right(name, seed):
    """Under the sanitizers, this also shows that nothing is read or written out of bounds."""
    rng = np.random.default_rng(seed)
    case = LIBRARY_CASES[name](rng)
    arguments, function = (
        case.arguments | spoil(rng, case.op, case.arguments),
        getattr(kernels, case.op.function_name),
    )
    results = []
    for kernel in (pick(rng, *kernels_of(name)), "reference"):
        try:
            outputs = function(**arguments, options={f"kernel.op.{name}": kernel, "threads": 3})
            results.append(outputs[-1] if isinstance(outputs, tuple) else outputs)
        except InputError as error:
            results.append(str(error))
    found, expected = results
    if isinstance(expected, str):
        assert found == expected
    else:
        # A changed shape may bring NaN padding into play, which a kernel need not spread as far.
        usable = np.isfinite(expected.astype(np.float32))
        assert_close(found[usable], expected[usable], 2**-6)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("variant", kernels_of("Matmul"))
def test_every_variant_on_floats_and_exactly_on_integers(rng, variant, threads):
    a, b = rng.integers(-128, 128, (150, 2100), np.int8), rng.integers(-128, 128, (2100, 130), np.int8)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    for rows in (1, len(a)) if variant != "reference" else (1,):
        settings = {"variant": variant, "options": {"threads": threads}}
        assert_array_equal(kernels.quant_matmul(a[:rows], b, out_dtype="int32", **settings), exact[:rows])
        halves = a[:rows].astype(np.float16), b.T.astype(np.float16)
        assert_close(kernels.matmul(*halves, trans_b=1, out_dtype="float32", **settings), exact[:rows], 1e-6)


def test_the_option_beats_the_attribute(rng):
    case = OneNode(ops.matmul, a=normal(rng, 40, 2000), b=normal(rng, 2000, 70), variant="splitk")
    sessions = [our_session(case.model, options) for options in ({}, {"kernel.op.Matmul": "basic"})]
    assert [node_records(session)[0].kernel for session in sessions] == ["splitk", "basic"]
    split, whole = (run_ours(session, case.feeds)[0] for session in sessions)
    assert not np.array_equal(split, whole)
    assert_array_equal(whole, kernels.matmul(case.arguments["a"], case.arguments["b"], variant="basic"))


def test_integer_extremes_do_not_saturate(isa):
    for a, b in [(-128, -128), (127, -128), (127, 127)]:
        case = OneNode(
            ops.quant_matmul, a=np.full((7, 4096), a, np.int8), b=np.full((4096, 17), b, np.int8), out_dtype=6
        )
        assert (case.run(isa=isa)[0] == 4096 * a * b).all()
        nibbles = ops.pack_4bit(case.arguments["b"][:, :16] >> 4, "int4")
        y = kernels.quant_matmul(
            case.arguments["a"], nibbles, b_type="int4", out_dtype=6, options={"isa": isa}
        )
        assert (y == 4096 * a * (b >> 4)).all()


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "sigmoid", "silu", "tanh", "gelu"])
def test_activations_of_large_sums_and_of_nan(activation, isa):
    b = np.float32([[-1e4, -1000, -90, -1e-3, 0, 90, 1000, 1e4, np.nan]])
    case = OneNode(ops.matmul, a=ones(1, 1), b=b, activation=activation)
    np.testing.assert_allclose(case.run(isa=isa)[0], case.reference()[0], rtol=1e-5, atol=1e-30)


def test_c_is_not_read_when_beta_is_zero():
    assert (kernels.matmul(ones(2, 3), ones(3, 2), c=ones(2, 2) * np.nan, beta=0) == 3).all()


def operations(case):
    session = our_session(case.model)
    run_ours(session, case.feeds)
    return node_records(session)[0].operations


def test_needless_work_is_skipped(isa):
    """A NaN that only skipped work would read leaves no trace."""
    b = ones(256, 256)
    b[-1] = np.nan
    assert np.isfinite(
        kernels.structured_matmul(ones(256, 256), b, kind="trmm", options={"isa": isa})[:250]
    ).all()
    assert np.isfinite(
        kernels.structured_matmul(ones(256, 256), b.T, kind="trmm", side="right", uplo="upper")[:, :192]
    ).all()
    assert operations(OneNode(ops.matmul, **GROUPED | {"group_list": np.array([0, 1])})) == 2 * 4 * 5
    assert operations(OneNode(ops.attention, **SELECTED)) == 2 * 3 * (4 + 1 + 4) * 16


def test_many_selected_blocks_are_taken_in_waves(rng):
    heads, queries, keys = 4, 70, 4200
    q, k, v = normal(rng, queries, heads, 4), normal(rng, keys, 1, 4), normal(rng, keys, 1, 4)
    lengths, chosen = (np.array([queries]), np.array([keys])), np.tile([0, 1], (queries, heads, 1))
    sparse = kernels.attention(
        q, k, v, *lengths, None, chosen, np.full((queries, heads), 2), block_shape=(1, 2100)
    )
    assert_array_equal(sparse, kernels.attention(q, k, v, *lengths))


@pytest.mark.parametrize("op", [ops.mx_quant, ops.rms_norm])
def test_an_optional_output_may_be_left_out(op):
    case = OneNode(op, x=ones(2, 4), **({"weight": ones(4)} if op is ops.rms_norm else {}))
    expected = case.run()[:-1]
    del case.model.graph.node[0].output[-1], case.model.graph.output[-1], case.model.functions[:]
    for output in case.model.graph.output:
        output.type.tensor_type.ClearField("shape")
    assert [output.shape for output in our_session(case.model).get_outputs()] == [
        list(y.shape) for y in expected
    ]
    assert [y.tobytes() for y in case.run()] == [y.tobytes() for y in expected]


@pytest.mark.parametrize("name", LIBRARY_CASES)
def test_compare_passes_every_op(name):
    case = LIBRARY_CASES[name](np.random.default_rng(3))
    assert catlass_ep.compare(case.model, case.feeds).passed


@pytest.mark.filterwarnings("ignore:.*fork")
def test_direct_calls_from_several_threads_and_after_a_fork(rng):
    a, b = normal(rng, 200, 300), normal(rng, 300, 400)
    expected, results = kernels.matmul(a, b, options={"threads": 3}), []

    def is_right():
        return np.array_equal(kernels.matmul(a, b, options={"threads": 3}), expected)

    threads = [
        threading.Thread(target=lambda: results.extend(is_right() for _ in range(20))) for _ in range(4)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert results == [True] * 80
    if not (child := os.fork()):
        os._exit(not is_right())
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": np.ones((6, 4))}, "a of matmul is float64, but must be float32 or"),
        ({"a": None}, "needs its input a"),
        ({"alpha": "2"}, "alpha of matmul is '2', but must be a float"),
        ({"trans_a": 0.5}, "trans_a of matmul is 0.5"),
        ({"out_dtype": "float64"}, "choose from float32"),
        ({"out_dtype": 6}, "out_dtype is 6"),
        ({"transpose": 1}, "unexpected keyword argument 'transpose'"),
        ({"options": {"isa": "avx3"}}, "avx3"),
    ],
)
def test_bad_arguments_of_a_direct_call(change, message):
    with pytest.raises(InputError, match=message):
        kernels.matmul(**(GROUPED | change))


def test_a_convolution_with_one_output_and_gaps_between_its_taps(rng):
    x, w = normal(rng, 1, 3, 5, 5), normal(rng, 2, 3, 3, 3)
    assert_close(kernels.conv(x, w, dilations=(2, 2)), ops.conv(x, w, dilations=(2, 2)), 1e-5)


def test_too_many_matrices_are_refused():
    with pytest.raises(InputError, match="b has 1099511627776 matrices, and the limit is"):
        kernels.matmul(ones(0, 0), ones(1 << 40, 0, 0))


def test_tune_chooses_among_the_variants(rng, cli, tmp_path):
    a, b = rng.integers(-128, 128, (40, 300), np.int8), rng.integers(-128, 128, (300, 200), np.int8)
    case = OneNode(ops.quant_matmul, a=a, b=b, b_scale=normal(rng, 200) / 99, b_mode="channel")
    (tmp_path / "model.onnx").write_bytes(case.model.SerializeToString())
    np.savez(tmp_path / "x.npz", a=a)
    status, out, _ = cli(
        "tune",
        tmp_path / "model.onnx",
        "--inputs",
        tmp_path / "x.npz",
        "--out",
        tmp_path / "t",
        "--repeats",
        1,
    )
    assert status == 0 and "full_load_a" in out and "streamk" not in out and "WRONG" not in out
    assert_array_equal(case.run(tuning_file=tmp_path / "t")[0], case.run()[0])


@pytest.mark.parametrize("name", LIBRARY_CASES)
def test_an_output_whose_type_onnxruntime_must_guess_is_right_or_refused(name):
    case = LIBRARY_CASES[name](np.random.default_rng(0))
    for value in case.model.graph.input:
        value.type.tensor_type.ClearField("shape")
    for value in case.model.graph.output:
        value.ClearField("type")
    try:
        found = run_ours(our_session(case.model), case.feeds)
    except Exception as error:
        assert "onnxruntime takes output" in str(error)
    else:
        assert [array.dtype for array in found] == [value.dtype.numpy() for value in case.node.outputs]
