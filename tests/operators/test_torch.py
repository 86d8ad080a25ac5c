"""The ops in torch: eager, traced and exported. Also the references against torch's own operations."""

import numpy as np
import onnx
import pytest
import torch
from cases import DECODER_CASES
from library_cases import LIBRARY_CASES
from nodes import assert_close, normal, our_session, run_ours, tensor_of
from torch.nn import functional

import catlass_ep.torch as ours
from catlass_ep import InputError, create_session
from catlass_ep import custom_ops as ops
from catlass_ep._base.arrays import as_array
from catlass_ep._provider import direct
from catlass_ep.export import export

CASES = DECODER_CASES | LIBRARY_CASES


def finite_case(name):
    """opcheck compares tensors with torch.allclose, which takes neither NaNs nor fp8."""
    for seed in range(100):
        case = CASES[name](np.random.default_rng(seed))
        arrays = {
            key: np.where(x != x, np.zeros_like(x), x)
            for key, x in case.arguments.items()
            if isinstance(x, np.ndarray)
        }
        has_fp8 = any("float8" in x.dtype.name for x in arrays.values())
        if not has_fp8 and all(y.size and np.isfinite(y.astype(np.float32)).all() for y in case.reference()):
            return case, {key: tensor_of(x) for key, x in arrays.items()}
    raise AssertionError(name)


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name):
    case, tensors = finite_case(name)
    inputs, attributes = direct.bind(case.op, [], case.arguments | tensors)
    checks = ["test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    results = torch.library.opcheck(
        getattr(torch.ops.catlass, case.op.function_name), (*inputs, *attributes.values()), test_utils=checks
    )
    assert results == dict.fromkeys(checks, "SUCCESS")


class EveryOp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cases = [finite_case(name) for name in CASES]

    def forward(self, *groups):
        return [
            getattr(ours, case.op.function_name)(**(case.arguments | tensors))
            for (case, _), tensors in zip(self.cases, groups, strict=True)
        ]


def test_every_op_exports_to_its_own_node(tmp_path):
    module = EveryOp()
    inputs = [tensors for _, tensors in module.cases]
    model = onnx.load(export(module, inputs, tmp_path / "model.onnx"))
    assert [(node.domain, node.op_type) for node in model.graph.node] == [
        (ops.DOMAIN, name) for name in CASES
    ]
    arrays = [as_array(tensor) for tensors in inputs for tensor in tensors.values()]
    found = run_ours(
        our_session(model), dict(zip([value.name for value in model.graph.input], arrays, strict=True))
    )
    for result, eager in zip(found, torch.utils._pytree.tree_leaves(module(*inputs)), strict=True):
        assert_close(result, as_array(eager), 2**-7)


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = torch.nn.Parameter(torch.randn(3, 32, 48)), torch.nn.Linear(24, 32)
        self.register_buffer("codes", torch.randint(-128, 128, (32, 16), dtype=torch.int8))

    def forward(self, x, groups):
        inner = ours.swi_glu(ours.grouped_matmul(x, self.up, groups, "float32"), out_dtype=torch.float32)
        q, scale = ours.dynamic_quant(self.down(inner))
        return ours.quant_matmul(q, self.codes, scale.flatten(), a_mode="token", out_dtype="float32")


def test_a_module_exports_with_dynamic_sizes_beside_mapped_layers(tmp_path):
    module, shapes = Experts(), ({0: torch.export.Dim("rows")}, None)
    example = torch.randn(6, 32), torch.tensor([2, 2, 6])
    path = export(
        module, example, tmp_path / "m.onnx", "none", shapes, verify_options={"enable_pass_verify": True}
    )
    kinds = [node.op_type for node in onnx.load(path).graph.node if node.domain == ops.DOMAIN]
    assert kinds == ["Matmul", "SwiGlu", "QuantLinear", "DynamicQuant", "QuantMatmul"]
    x, groups = torch.randn(11, 32), torch.tensor([5, 9, 11])
    (y,) = run_ours(create_session(path), {"x": x.numpy(), "groups": groups.numpy()})
    assert_close(y, as_array(module(x, groups)), 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_are_not_copied(dtype, monkeypatch):
    a, b = torch.ones(1, 2048, dtype=dtype), torch.ones(2048, 2048, dtype=dtype)
    seen, run_op = [], direct._native.run_op

    def watched(options, op_type, inputs, attributes, types, allocate):
        seen.extend(array.ctypes.data for _, array in inputs)
        run_op(
            options,
            op_type,
            inputs,
            attributes,
            types,
            lambda *shape: (y := allocate(*shape), seen.append(y.ctypes.data))[0],
        )

    monkeypatch.setattr(direct._native, "run_op", watched)
    y = ours.basic_matmul(a, b.T, dtype)
    assert seen == [a.data_ptr(), b.data_ptr(), y.data_ptr()] and (y == 2048).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ours.basic_matmul(x[:, ::2], x[:3], "float32"), "mat1 has the strides"),
        (lambda x: ours.optimized_matmul(x, x, "float32"), "K=6, but mat2 has K=4"),
        (lambda x: ours.basic_matmul(x, x.T, "half"), "choose from float32"),
        (
            lambda x: ours.grouped_matmul(x, x.T[None], torch.tensor([3]), "float32"),
            "ends at 3, but the split axis has 4",
        ),
        (lambda x: ours.grouped_matmul(x, x, torch.tensor([4]), "float32", split_k=True), "needs trans_a"),
    ],
)
def test_misuse_of_the_catlass_functions(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.ones(4, 6))


@pytest.mark.parametrize("out_dtype", ["float16", "float32"])
def test_conv_bias(out_dtype):
    torch.manual_seed(0)
    x, w, bias = torch.randn(2, 5, 4, 9, 8).half(), torch.randn(7, 5, 2, 3, 3).half(), torch.randn(7).half()
    y = as_array(ours.conv_bias(x, w, bias, (1, 2, 1), (1, 0, 2), (2, 1, 2), out_dtype))
    expected = functional.conv3d(x.double(), w.double(), bias.double(), (1, 2, 1), (1, 0, 2), (2, 1, 2))
    assert y.dtype.name == out_dtype
    assert_close(y, expected.numpy(), 2**-10 if out_dtype == "float16" else 1e-6)


def test_references_agree_with_torch(rng):
    a, b, c, s = normal(rng, 6, 16), normal(rng, 16, 8), normal(rng, 6, 8), normal(rng, 6, 6)
    x, w, q, k = (
        normal(rng, 2, 3, 9, 8),
        normal(rng, 4, 3, 2, 3),
        normal(rng, 1, 4, 5, 8),
        normal(rng, 1, 2, 9, 8),
    )
    ta, tb, tc, ts, tx, tw, tq, tk = map(torch.from_numpy, (a, b, c, s, x, w, q, k))
    a8, b8, rows = (a * 30).astype(np.int8), (b * 30).astype(np.int8), np.array([0, 2, 2, 1, 0, 2])
    fp8, halves, lengths = (
        ta.to(torch.float8_e4m3fn),
        (a.astype(np.float16), b.astype(np.float16)),
        (np.array([5]), np.array([9])),
    )
    complex_product = torch.complex(ta.half().float(), -ta.half().float()) @ torch.complex(
        tb.half().float(), 2 * tb.half().float()
    )
    activations = {name: getattr(functional, name) for name in ("relu", "sigmoid", "silu", "tanh")}
    activations |= {
        "leaky_relu": lambda z: functional.leaky_relu(z, 0.1),
        "gelu": lambda z: functional.gelu(z, approximate="tanh"),
    }

    def attended(mask):
        return functional.scaled_dot_product_attention(tq, tk, 2 * tk, mask, enable_gqa=True)

    latent = functional.scaled_dot_product_attention(tq, tk[:, :1], tk[:, :1, :, :6], enable_gqa=True)[
        0
    ].transpose(0, 1)
    tokens, page = q[0].swapaxes(0, 1), k[:, :1].swapaxes(1, 2)
    pairs = [
        *(
            (ops.matmul(a, b, c[0], activation=name), function(ta @ tb + tc[0]))
            for name, function in activations.items()
        ),
        (
            ops.matmul(a.T, b.T, c=c, alpha=2, beta=3, trans_a=1, trans_b=1),
            torch.addmm(tc, ta, tb, beta=3, alpha=2),
        ),
        (ops.matmul(x[:, :1], q.swapaxes(2, 3)), tx[:, :1] @ tq.mT),
        (
            ops.matmul(a, np.stack([b, 2 * b]), group_list=np.array([2, 6])),
            torch.cat([ta[:2] @ tb, 2 * ta[2:] @ tb]),
        ),
        (
            ops.group_gemm(a.ravel(), b.ravel(), c.ravel(), np.array([[6, 8, 16]]), np.ones(1), np.ones(1)),
            (ta @ tb + tc).ravel(),
        ),
        (ops.quant_matmul(a8, b8, out_dtype=6), torch._int_mm(torch.from_numpy(a8), torch.from_numpy(b8))),
        (ops.dequant_matmul(as_array(fp8), as_array(fp8), trans_b=1), fp8.float() @ fp8.float().T),
        (ops.structured_matmul(s, c, kind="trmm", trans=1), ts.tril().T @ tc),
        (
            ops.structured_matmul(s, c.T, kind="symm", uplo="upper", side="right"),
            tc.T @ (ts.triu() + ts.triu(1).T),
        ),
        *zip(
            ops.complex_matmul(halves[0], -halves[0], halves[1], 2 * halves[1]),
            (complex_product.real, complex_product.imag),
            strict=True,
        ),
        (
            ops.conv(x, w, c[0, :4], strides=(2, 1), dilations=(1, 2), pads=(1, 2, 1, 2)),
            functional.conv2d(tx, tw, tc[0, :4], (2, 1), (1, 2), (1, 2)),
        ),
        (ops.swi_glu(a), functional.silu(ta[:, :8]) * ta[:, 8:]),
        (
            ops.finalize_routing(c, s[0], rows, batch=3),
            torch.zeros(3, 8).index_add(0, torch.from_numpy(rows), tc * ts[0, :, None]),
        ),
        (ops.attention(q, k, 2 * k, *lengths, layout="BNSD"), attended(None)),
        (
            ops.attention(q, k, 2 * k, *lengths, layout="BNSD", mask="causal_top_left"),
            attended(torch.ones(5, 9).tril().bool()),
        ),
        (
            ops.attention(q, k, 2 * k, *lengths, layout="BNSD", mask="causal_bottom_right"),
            attended(torch.ones(5, 9).tril(4).bool()),
        ),
        (ops.mla(*np.split(tokens, [6], -1), *np.split(page, [6], -1), np.int32([[0]]), *lengths), latent),
        (
            ops.attention_post(x[:, :, :2], k[0].swapaxes(1, 2)[..., :8], b)[0],
            torch.einsum("bsnr,nvr->bsnv", tx[:, :, :2], tk[0, :, :8]).flatten(2) @ tb,
        ),
    ]
    for found, expected in pairs:
        assert_close(found, expected.numpy(), 1e-6)


def test_verification_keeps_the_half_precision_of_our_ops(tmp_path):
    class Packed(torch.nn.Module):
        def forward(self, a, b):
            return ours.matmul(a, ours.format_cast(b, dst="nz"), b_format="nz")

    halves = torch.ones(3, 32).half(), torch.ones(32, 16).half()
    assert export(Packed(), halves, tmp_path / "m.onnx", verify_options={"enable_pass_verify": True}).exists()
