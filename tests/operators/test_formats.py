"""Number formats against ml_dtypes on every code, and layouts against their definitions."""

import ml_dtypes
import numpy as np
import pytest
from nodes import OneNode, assert_close, normal, run_on, stock_session
from numpy.testing import assert_array_equal

from catlass_ep import custom_ops as ops
from catlass_ep import kernels
from catlass_ep._provider.plugin import describe
from catlass_ep.custom_ops._formats.catalog import FORMATS
from catlass_ep.custom_ops._formats.format import pack, unpack
from catlass_ep.custom_ops._operands.number_types import ELEMENTS
from catlass_ep.export._quantize.schemes import round_to_nearest

FLOAT_ELEMENTS = ["e4m3", "e5m2", "e2m1"]


def every_code(element):
    return np.arange(16 if element == "e2m1" else 256, dtype=np.uint8)


def every_way(case, isa):
    """Packed at load, read in place, the C++ reference, the function body and the NumPy reference."""
    loose = OneNode(case.op, constant=False, **case.arguments)
    reference = {f"kernel.op.{case.op.name}": "reference"}
    return [case.run(isa=isa), loose.run(isa=isa), case.run(**reference), case.run_body(), case.reference()]


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("finite", [False, True])
@pytest.mark.parametrize("element", FLOAT_ELEMENTS)
def test_every_code_decodes(element, finite, rows, isa):
    codes = every_code(element)
    codes = codes[np.isfinite(codes.view(ELEMENTS[element]).astype(np.float32)) | (not finite)]
    b = pack(codes[None], 4) if element == "e2m1" else codes.view(ELEMENTS[element])[None]
    scales = {
        "a_scale": np.full((rows, 1, 2), 127, np.uint8),
        "b_scale": np.full((1, len(codes), 2), 127, np.uint8),
    }
    case = OneNode(
        ops.mx_matmul, a=np.ones((rows, 1), ml_dtypes.float8_e4m3fn), b=b, b_type=element, **scales
    )
    for (y,) in every_way(case, isa):
        assert_array_equal(y[-1], codes.view(ELEMENTS[element]).astype(np.float32))


@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_every_scale_decodes(element, isa):
    codes, one = np.arange(256, dtype=np.uint8), np.ones((1, 256), ELEMENTS[element])
    scales = {"a_scale": np.full((1, 1, 2), 127, np.uint8), "b_scale": np.stack([codes, codes], -1)[None]}
    for (y,) in every_way(OneNode(ops.mx_matmul, a=one[:, :1], b=one, **scales), isa):
        assert_array_equal(y[0], codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float32))


def test_every_int4_decodes(isa):
    codes = np.arange(16, dtype=np.uint8)
    case = OneNode(
        ops.quant_matmul, a=np.ones((1, 1), np.int8), b=pack(codes[None], 4), b_type="int4", out_dtype=6
    )
    for (y,) in every_way(case, isa):
        assert_array_equal(y[0], codes.view(ml_dtypes.int4).astype(np.int32))


@pytest.mark.parametrize("element", FLOAT_ELEMENTS)
def test_rounding_at_and_beside_every_code_and_midpoint(element, isa):
    dtype = ELEMENTS[element]
    values = np.unique(every_code(element).view(dtype).astype(np.float32))
    values, largest = values[np.isfinite(values)], np.float32(ml_dtypes.finfo(dtype).max)
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [-0.0, largest * 1.1]], dtype=np.float32)
    points = np.concatenate(
        [points, np.nextafter(points, np.float32(np.inf)), np.nextafter(points, np.float32(-np.inf))]
    )
    # The largest value beside each point makes its block's scale 1.
    case = OneNode(ops.mx_quant, x=np.stack([points, np.full_like(points, largest)], axis=-1), elem=element)
    for q, scale, _ in (case.run(isa=isa), case.reference()):
        codes = unpack(q, 4) if element == "e2m1" else q.view(np.uint8)
        assert (scale == 127).all()
        assert_array_equal(codes[:, 0], points.clip(-largest, largest).astype(dtype).view(np.uint8))


def test_special_blocks_and_rows(isa):
    x = np.ones((1, 96), np.float32)
    x[0, :32], x[0, 40] = 0, np.inf
    assert kernels.mx_quant(x, options={"isa": isa})[1].ravel().tolist() == [0, 255, 119, 127]
    q, scale = kernels.dynamic_quant(x.reshape(3, 32), options={"isa": isa})
    assert not q[:2].any() and (q[2] == 127).all()
    assert_array_equal(scale.ravel(), np.float32([0, np.nan, 1 / 127]))


@pytest.mark.parametrize(("ties", "expected"), [("even", [1, 1 + 2**-9]), ("away", [1 + 2**-10, 1 + 2**-9])])
def test_hf32_ties(ties, expected, isa):
    b = np.float32([[1 + 2**-11, 1 + 3 * 2**-11] * 4])
    for (y,) in every_way(OneNode(ops.matmul, a=-np.ones((1, 1), np.float32), b=b, hf32=ties), isa):
        assert (-y[0, :2]).tolist() == expected


@pytest.mark.parametrize("cast", [ops.format_cast, kernels.format_cast])
def test_layouts_put_elements_where_the_definitions_say(cast):
    def only(shape, place, dtype=np.float16, **settings):
        x = np.zeros(shape, dtype)
        x[place] = 1
        y = cast(x, **settings)
        return y.shape, int(np.flatnonzero(y)[0])

    assert only((20, 40), (17, 35), dst="nz") == ((3, 2, 16, 16), 1299)
    assert only((20, 40), (17, 35), np.int8, dst="nz") == ((2, 2, 16, 32), 1571)
    assert only((20, 40), (17, 35), np.uint8, dst="nz", elem="int4") == (
        (2, 2, 16, 32),
        (32 * 64 + 17 * 64 + 6) // 2,
    )
    assert only((20, 40), (17, 35), np.uint8, dst="nz32", elem="e2m1") == (
        (3, 2, 16, 16),
        (2 * 32 * 32 + 17 * 32 + 6) // 2,
    )
    for layout, shape, place, tiled, index in [
        ("nc1hwc0", (2, 20, 3, 4), (1, 18, 2, 1), (2, 2, 3, 4, 16), (1, 1, 2, 1, 2)),
        ("ndc1hwc0", (2, 20, 5, 3, 4), (1, 18, 3, 2, 1), (2, 5, 2, 3, 4, 16), (1, 3, 1, 2, 1, 2)),
        ("filter2d", (7, 20, 3, 4), (5, 18, 2, 1), (2, 3, 4, 7, 16), (1, 2, 1, 5, 2)),
        (
            "filter3d",
            (19, 20, 5, 3, 4),
            (17, 18, 3, 2, 1),
            (120, 2, 16, 16),
            (((3 * 2 + 1) * 3 + 2) * 4 + 1, 1, 1, 2),
        ),
    ]:
        assert only(shape, place, dst=layout) == (tiled, np.ravel_multi_index(index, tiled))


def test_two_of_four_codes():
    values, index = ops.compress_2_4(np.int8([[0, 5, 0, 6, 0, 0, 0, 0, 0, 0, 7, 0, 0, 0, 0, 8]]))
    assert values.tolist() == [[5, 6, 0, 0, 7, 0, 0, 8]]
    assert index.tolist() == [[1 | 2 << 2, 2 | 2 << 6]]
    with pytest.raises(ValueError, match="run 1 of row 0 has 3"):
        ops.compress_2_4(np.int8([[0, 0, 0, 0, 1, 1, 1, 0]]))


def test_both_sides_define_the_same_weight_formats():
    keys = ("name", "code_type", "bits", "has_e8m0_scales", "is_rotated")
    ours = [tuple(getattr(known, key) for key in keys) for known in FORMATS]
    assert ours == [tuple(native[key] for key in keys) for native in describe()["formats"]]
    assert len({entry[1:] for entry in ours}) == len(ours), "a node's tensors could not tell two apart"
    for known, native in zip(FORMATS, describe()["formats"], strict=True):
        np.testing.assert_array_equal(
            np.float32(native["levels"]), [] if known.is_integer or known.is_rotated else known.levels()
        )


@pytest.mark.parametrize("known", FORMATS, ids=lambda known: known.name)
@pytest.mark.parametrize("rows", [1, 40])
def test_every_weight_format_from_rounding_to_the_tiles(known, rows, isa, rng):
    matrix = normal(rng, 37, 200)
    weight = round_to_nearest("w", matrix, known)
    assert weight.format(32).name == known.name
    assert np.linalg.norm(weight.decode(200, 32) - matrix) < max(
        2 ** (1.5 - known.bits), 0.04
    ) * np.linalg.norm(matrix)
    given = {"weight": weight.values, "scales": weight.scales, "k": 200}
    for case in (
        OneNode(ops.quant_linear, x=normal(rng, rows, 200), compute="fp32", **given),
        OneNode(ops.quant_embedding, ids=rng.integers(0, 37, rows), **given),
    ):
        (expected,) = case.reference()
        assert_close(case.run(isa=isa)[0], expected, 1e-5)
        assert_close(run_on(stock_session(case.model), case.feeds)[0], expected, 1e-5)
