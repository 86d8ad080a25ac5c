"""A decoder block as it is written for Ascend, beside the same block in plain torch."""

import torch
from nodes import quiet_options, run_on, run_ours, stock_session
from torch.nn import functional

import catlass_ep
from ascend.calls import codes, normal, quantized, scales, swiglu
from catlass_ep._provider.session import node_records
from catlass_ep._tools.compare.distance import relative_error

WIDTH, HEADS, KV_HEADS, SIZE, INNER = 128, 4, 2, 32, 256


class Block(torch.nn.Module):
    def __init__(self, npu):
        super().__init__()
        self.npu = npu
        shapes = {
            "qkv": (WIDTH, 8 * SIZE),
            "out": (WIDTH, WIDTH),
            "up": (WIDTH, 2 * INNER),
            "down": (INNER, WIDTH),
        }
        for name, (k, n) in shapes.items():
            by_groups = name in ("out", "down")
            self.register_buffer(name, codes(k, n))
            scale = scales(k // 32, n, dtype=torch.float16, size=1e-3) if by_groups else scales(n, size=1e-3)
            self.register_buffer(f"{name}_scale", scale)
        self.gains = torch.nn.Parameter(1 + normal(2, WIDTH) / 8)
        self.register_buffer("hidden", torch.ones(2048, 2048, dtype=torch.bool).triu(1))

    def w8a8(self, x, name):
        rows, scale = self.npu.npu_dynamic_quant(x)
        weights = getattr(self, name), getattr(self, f"{name}_scale")
        return self.npu.npu_quant_matmul(rows, *weights, pertoken_scale=scale, output_dtype=torch.float16)

    def w8a16(self, x, name):
        weights = getattr(self, name), getattr(self, f"{name}_scale")
        return self.npu.npu_weight_quant_batchmatmul(x, *weights, antiquant_group_size=32)

    def forward(self, x, cos, sin):
        npu, rows = self.npu, x.flatten(0, 1)
        qkv = self.w8a8(npu.npu_rms_norm(rows, self.gains[0])[0], "qkv").view(*x.shape[:2], -1, SIZE)
        q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], 2)
        mixed, _ = npu.npu_fused_infer_attention_score(
            npu.npu_rotary_mul(q, cos, sin),
            npu.npu_rotary_mul(k, cos, sin),
            v.contiguous(),
            atten_mask=self.hidden,
            sparse_mode=3,
            input_layout="BSND",
            num_heads=HEADS,
            num_key_value_heads=KV_HEADS,
            scale=SIZE**-0.5,
        )
        normed, _, rows = npu.npu_add_rms_norm(
            self.w8a16(mixed.reshape(rows.shape), "out"), rows, self.gains[1]
        )
        return (rows + self.w8a16(npu.npu_swiglu(self.w8a8(normed, "up")), "down")).view(x.shape)

    @torch.no_grad()
    def in_plain_torch(self, x, cos, sin):
        def linear(x, name):
            weight, scale = getattr(self, name).double(), getattr(self, f"{name}_scale")
            if scale.dim() == 2:
                return x @ (weight * scale.repeat_interleave(32, 0))
            rows, step = quantized(x)
            return rows * step[..., None] @ (weight * scale)

        def norm(x, index):
            return functional.rms_norm(x, [WIDTH], self.gains[index].double(), 1e-6)

        x = x.double()
        q, k, v = linear(norm(x, 0), "qkv").unflatten(2, (-1, SIZE)).split([HEADS, KV_HEADS, KV_HEADS], 2)
        q, k = (t * cos + torch.cat([-t[..., SIZE // 2 :], t[..., : SIZE // 2]], -1) * sin for t in (q, k))
        heads = (t.transpose(1, 2) for t in (q, k, v))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + linear(mixed.transpose(1, 2).flatten(2), "out")
        return x + linear(swiglu(linear(norm(x, 1), "up")), "down")


def inputs(batch, tokens):
    angles = (torch.arange(tokens)[:, None] * 0.7 ** torch.arange(SIZE // 2)).repeat(1, 2)[None, :, None]
    return normal(batch, tokens, WIDTH), angles.cos().half(), angles.sin().half()


def test_block_matches_plain_torch_eagerly_and_exported(torch_npu, tmp_path):
    block, batch, tokens = Block(torch_npu), torch.export.Dim("batch"), torch.export.Dim("tokens")
    shapes = ({0: batch, 1: tokens}, {1: tokens}, {1: tokens})
    path = catlass_ep.export.export(block, inputs(2, 7), tmp_path / "block.onnx", dynamic_shapes=shapes)
    session, stock = catlass_ep.create_session(path, {"strict": 1}, quiet_options()), stock_session(str(path))
    for sizes in [(2, 7), (3, 40), (1, 1)]:
        given = inputs(*sizes)
        feeds = dict(zip(("x", "cos", "sin"), (x.numpy() for x in given), strict=True))
        with torch.no_grad():
            results = [block(*given).numpy(), *run_ours(session, feeds), *run_on(stock, feeds)]
        for result in results:
            # A code that fp16 flips costs 1 / 127 of a row's largest element.
            assert relative_error(result, block.in_plain_torch(*given).numpy()) < 5e-3
    ran = [record for record in node_records(session) if record.runs]
    assert {r.op_type for r in ran} == {
        "RmsNorm",
        "DynamicQuant",
        "QuantMatmul",
        "Attention",
        "QuantLinear",
        "SwiGlu",
    }
    assert all(record.packed_bytes for record in ran if record.op_type in ("QuantMatmul", "QuantLinear"))
