"""Every op on instruction sets that this machine may lack. `make test-isas` builds and runs it all."""

import struct
import subprocess
from contextlib import contextmanager
from functools import partial

import numpy as np
import onnx_ir as ir
import pytest
from cases import int8_attention, pick, seeds
from gguf_weights import gguf_case, random_blocks
from hypothesis import given
from nodes import assert_close, kernels_of, normal, random_weight
from numpy.testing import assert_array_equal
from test_definitions import CASES, assert_matches
from test_int8_attention import assert_rounds_as_defined
from test_rotated import BITS, any_bytes

import catlass_ep
from catlass_ep import _native
from catlass_ep._provider.plugin import describe
from catlass_ep.custom_ops._formats.gguf import GGUF_TYPES

QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu"]
RUNNERS = {
    # A Neoverse N1 lacks i8mm, so a stray instruction of that kind would trap.
    "neon": [*QEMU, "neoverse-n1", "build/arm/op_runner"],
    "i8mm": [*QEMU, "max", "build/arm/op_runner"],
    "avxvnni": ["build/evex/op_runner"],
}


def encode(*items):
    return b"".join(
        struct.pack("q", x) if isinstance(x, int) else struct.pack("q", len(x)) + x for x in items
    )


def words(numbers):
    return np.array(numbers, np.int64).tobytes()


@contextmanager
def runner(command):
    """Sends this package's direct calls to the command."""

    def read():
        return process.stdout.read(struct.unpack("q", process.stdout.read(8))[0])

    def run_op(options, name, arrays, attributes, types, allocate):
        request = [
            name.encode(),
            len(options),
            *(text.encode() for pair in options.items() for text in pair),
            len(arrays),
        ]
        for dtype, array in (entry or (0, np.zeros(())) for entry in arrays):
            request += [int(dtype), words(array.shape), array.tobytes()]
        request.append(len(attributes))
        for integers, real, text in attributes:
            request += [words(integers), struct.pack("f", real), text.encode()]
        request += [len(types), *(x for dtype in types for x in (dtype, ir.DataType(dtype).numpy().itemsize))]
        process.stdin.write(encode(*request))
        process.stdin.flush()
        if error := read():
            raise ValueError(error.decode())
        for index in range(len(types)):
            output = allocate(index, np.frombuffer(read(), np.int64).tolist())
            output[...] = np.frombuffer(read(), output.dtype).reshape(output.shape)

    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(_native, "run_op", run_op)
        yield


@pytest.fixture(scope="module", params=RUNNERS)
def foreign(request):
    if request.param == "avxvnni" and "avx512vnni" not in describe()["isas"]:
        pytest.skip("its stand-in needs AVX-512 VNNI")
    with runner(RUNNERS[request.param]):
        yield request.param


@pytest.mark.parametrize("make", [*CASES.values(), gguf_case], ids=[*CASES, "GGUF"])
@given(seed=seeds)
def test_kernel_matches_reference(foreign, make, seed):
    rng = np.random.default_rng(seed)
    case = make(rng)
    name = case.op.name
    fast = [kernel for kernel in kernels_of(name) if kernel != "reference"]
    options = {"isa": foreign, "threads": pick(rng, 1, 3), f"kernel.op.{name}": pick(rng, *fast)}
    found = getattr(catlass_ep.kernels, case.op.function_name)(**case.arguments, options=options)
    assert_matches(case, list(found) if isinstance(found, tuple) else [found], case.reference())


@pytest.mark.parametrize("form", [4, 8, "mxfp4"])
def test_a_row_ignores_the_others_and_a_nan_stays_in_its_own(foreign, rng, form):
    x, weight = normal(rng, 13, 200), random_weight(rng, 40, 200, form, zero_points=True)
    x[3, 5] = np.nan
    results = [
        catlass_ep.kernels.quant_linear(
            x[:count], k=200, **weight, compute="int8_fp4", options={"isa": foreign}
        )
        for count in range(1, 14)
    ]
    assert (
        np.isnan(results[-1]).all(axis=1).tolist()
        == np.isnan(results[-1]).any(axis=1).tolist()
        == [row == 3 for row in range(13)]
    )
    for result in results:
        assert_array_equal(result, results[-1][: len(result)])


@pytest.mark.parametrize("bits", BITS)
def test_rotated_weights_give_the_bits_of_the_portable_tiles(foreign, rng, bits):
    x, weight = normal(rng, 21, 2300), any_bytes(rng, 70, 2300, bits)
    expected = catlass_ep.kernels.quant_linear(x, k=2300, **weight, options={"isa": "portable"})
    for count in (1, 2, 3, 4, 5, 21):
        found = catlass_ep.kernels.quant_linear(x[:count], k=2300, **weight, options={"isa": foreign})
        assert_array_equal(found, expected[:count])


@pytest.mark.parametrize("compute", ["int8_fp4", "fp32"])
@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_gguf_types_agree_with_the_portable_tiles(foreign, rng, kind, compute):
    x = normal(rng, 13, 768)
    weight = random_blocks(rng, kind, 53, 768)
    product = partial(catlass_ep.kernels.quant_linear, weight=weight, k=768, compute=compute)
    expected = product(x, options={"isa": "portable"})
    for count in (1, 2, 3, 4, 13):
        assert_close(product(x[:count], options={"isa": foreign}), expected[:count], 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_int8_attention_rounds_as_defined(foreign, seed):
    case = int8_attention(np.random.default_rng(seed))
    run, rule = (
        partial(getattr(catlass_ep.kernels, case.op.function_name), **case.arguments),
        f"kernel.op.{case.op.name}",
    )
    found, rounding = (run(options=options) for options in ({"isa": foreign}, {rule: "reference"}))
    first = (lambda x: x[0]) if isinstance(found, tuple) else (lambda x: x)
    assert_rounds_as_defined(first(found), first(rounding), case.reference()[0])


def test_extreme_codes_do_not_saturate(foreign):
    for a, b in [(127, 127), (-128, 127), (-128, -128)]:
        y = catlass_ep.kernels.quant_matmul(
            np.full((5, 512), a, np.int8),
            np.full((512, 17), b, np.int8),
            out_dtype="int32",
            options={"isa": foreign},
        )
        assert (y == 512 * a * b).all()


def test_i8mm_is_refused_where_the_cpu_lacks_it():
    with (
        runner(RUNNERS["neon"]),
        pytest.raises(
            catlass_ep.InputError, match=r"lacks those instructions; choose from auto, portable, neon$"
        ),
    ):
        catlass_ep.kernels.rms_norm(np.ones(4, np.float32), np.ones(4, np.float32), options={"isa": "i8mm"})
