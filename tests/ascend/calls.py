"""Calls of each torch_npu op, and what its documentation says they give, in plain torch and float64."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from catlass_ep import custom_ops
from catlass_ep.torch._ops import tensor_of

CALLS = {}
_generator = torch.Generator().manual_seed(0)


@dataclass
class Call:
    op: str
    arguments: dict
    expected: list  # None for an output that means nothing

    def run(self, change=lambda tensor: tensor):
        changed = {}

        def once(tensor):
            if id(tensor) not in changed:
                changed[id(tensor)] = change(tensor)
            return changed[id(tensor)]

        arguments = torch.utils._pytree.tree_map_only(torch.Tensor, once, self.arguments)
        results = getattr(torch.ops.npu, self.op)(**arguments)
        return list(results) if isinstance(results, tuple | list) else [results]


def add(title, op, expected, **arguments):
    CALLS[f"{op} {title}"] = Call(
        f"npu_{op}", arguments, expected if isinstance(expected, list) else [expected]
    )


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, generator=_generator).to(dtype)


def codes(*shape, most=128):
    return torch.randint(-most, most, shape, generator=_generator, dtype=torch.int8)


def scales(*shape, dtype=torch.float32, size=0.01):
    return (size * (0.5 + torch.rand(shape, generator=_generator))).to(dtype)


def words_of(int4):
    return torch.from_numpy(custom_ops.pack_4bit(int4.contiguous().numpy(), "int4").view(np.int32))


def packed(scale, offset=0):
    """As CANN's TransQuantParam. Returns the words and the scale that they hold."""
    bits = scale.view(torch.int32) & ~0x1FFF
    return bits.long() & 0xFFFFFFFF | 1 << 46 | (offset & 0x1FF) << 37, bits.view(torch.float32).double()


def int8(y):
    return y.round().clamp(-128, 127)


def quantized(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return [(x / scale).nan_to_num().round(), scale[..., 0]]


def swiglu(x, dim=-1):
    gate, up = x.chunk(2, dim)
    return functional.silu(gate) * up


def quant_matmuls():
    op, a, b, by_row, by_column = "quant_matmul", codes(5, 64), codes(64, 24), scales(5), scales(24)
    sums, bias, whole_bias = a.double() @ b.double(), normal(24), codes(24).int() * 300
    given = {"x1": a, "x2": b, "scale": by_column, "pertoken_scale": by_row, "output_dtype": torch.float16}
    add("float bias", op, sums * by_column * by_row[:, None] + bias, **given, bias=bias)
    add("int bias", op, (sums + whole_bias) * by_column * by_row[:, None], **given, bias=whole_bias)
    add(
        "int32", op, sums + whole_bias, x1=a, x2=b, scale=by_column, bias=whole_bias, output_dtype=torch.int32
    )
    words, held = packed(scales(24, size=-1e-3), -7)
    add("packed scale", op, int8(sums * held - 7), x1=a, x2=b, scale=words)
    add(
        "offset",
        op,
        int8(sums / 1024 + 3),
        x1=a,
        x2=b,
        scale=torch.tensor([1 / 1024]),
        offset=torch.tensor([3.0]),
    )
    batch = codes(2, 5, 64)
    expected = batch.double() @ b.double() * by_column * by_row[:, None]
    add("batched", op, expected, **given | {"x1": batch, "output_dtype": torch.bfloat16})
    a, b = codes(5, 64, most=8), codes(64, 24, most=8)
    for title, weight in {"int4": words_of(b), "int4 transposed": words_of(b.t()).t()}.items():
        expected = a.double() @ b.double() * by_column * by_row[:, None]
        add(title, op, expected, **given | {"x1": words_of(a), "x2": weight})


def weight_quant_matmuls():
    op, x, bias = "weight_quant_batchmatmul", normal(3, 160), normal(16)
    int4 = (7 * torch.arange(6 * 24).reshape(6, 24) % 17 % 16 - 8).to(torch.int8)
    add("", "convert_weight_to_int4pack", words_of(int4).double(), weight=int4.int())
    for title, rows, group in [("channel", 1, 0), ("groups", 3, 64)]:
        for weight in (codes(160, 16), codes(160, 16, most=8)):
            scale, offset = scales(rows, 16, dtype=torch.float16), normal(rows, 16)
            wide = [table.double().repeat_interleave(group or 160, 0)[:160] for table in (offset, scale)]
            is_int4 = weight.max() < 8
            add(
                f"{title} int{4 if is_int4 else 8}",
                op,
                x.double() @ ((weight + wide[0]) * wide[1]) + bias,
                x=x,
                weight=words_of(weight) if is_int4 else weight,
                antiquant_scale=scale,
                antiquant_offset=offset,
                bias=bias,
                antiquant_group_size=group,
            )
    tables = {"antiquant_scale": torch.tensor([0.25]).half(), "quant_scale": scales(16, size=2)}
    expected = int8(x.double() @ weight.double() / 4 * tables["quant_scale"] + bias)
    add("int8 result", op, expected, x=x, weight=weight, **tables, quant_offset=bias.float())


def grouped_matmuls():
    op, counts = "grouped_matmul", torch.tensor([4, 0, 5])
    owners = torch.arange(3).repeat_interleave(counts)

    def product(x, w):
        return torch.einsum("mk,mkn->mn", x.double(), w.double()[owners])

    x, w, bias = normal(9, 32), normal(3, 32, 64), normal(3, 64)
    single = {"group_list": counts.cumsum(0), "group_type": 0, "split_item": 2}
    expected = product(x, w) + bias[owners]
    add("floats", op, functional.silu(expected), x=[x], weight=[w], bias=[bias], act_type=5, **single)
    parts = {"x": [x], "weight": list(w), "bias": list(bias), "group_list": [4, 4, 9]}
    add("list", op, expected, **parts, split_item=3)
    add("split", op, list(expected.split([4, 0, 5])), **parts, split_item=1)
    xs, ws = [normal(2, 3, 8), normal(4, 16)], [normal(8, 5), normal(16, 7)]
    add(
        "pairs",
        op,
        [x.double() @ w.double() for x, w in zip(xs, ws, strict=True)],
        x=xs,
        weight=ws,
        group_type=-1,
    )
    left, right = normal(6, 9), normal(9, 8)
    expected = torch.stack([left.double()[:, owners == g] @ right.double()[owners == g] for g in range(3)])
    add("along k", op, expected, x=[left], weight=[right], **single | {"group_type": 2})

    a, b, by_row, by_column = codes(9, 32), codes(3, 32, 64), scales(9), scales(3, 64)
    scale, offset = by_column.half(), normal(3, 64)
    expected = product(x, (b + offset.double()[:, None]) * scale[:, None])
    add(
        "weights only",
        op,
        expected,
        x=[x],
        weight=[b],
        antiquant_scale=[scale],
        antiquant_offset=[offset],
        **single,
    )
    whole_bias, y = codes(3, 64).int() * 100, product(a, b) * by_column[owners] * by_row[:, None]
    add(
        "int8",
        op,
        functional.gelu(y + whole_bias[owners] * by_column[owners] * by_row[:, None], approximate="tanh"),
        x=[a],
        weight=[b],
        scale=[by_column],
        per_token_scale=[by_row],
        bias=[whole_bias],
        act_type=2,
        output_dtype=torch.float16,
        **single | {"group_list": counts, "group_list_type": 1},
    )
    given = {"x": a, "x_scale": by_row, "group_list": counts.cumsum(0)}
    tiled = b.reshape(3, 2, 16, 2, 32).permute(0, 3, 1, 2, 4).contiguous()
    for title, weight in {"plain": b, "nz": tiled}.items():
        add(
            title,
            f"{op}_swiglu_quant",
            [*quantized(swiglu(y)), None],
            weight=weight,
            weight_scale=by_column,
            **given,
        )
    add("plain", f"{op}_swiglu_quant_v2", quantized(swiglu(y)), weight=[b], weight_scale=[by_column], **given)
    logit, tokens, shared = (
        scales(9, size=1),
        torch.tensor([0, 1, 2, 3, 3, 2, 0, 0, 1]),
        normal(2, 64).bfloat16(),
    )
    expected = torch.zeros(5, 64).double().index_add(0, tokens, y * logit[:, None])
    expected[1:3] += shared.double() / 2
    add(
        "shared",
        f"{op}_finalize_routing",
        expected,
        x=a,
        w=b,
        group_list=counts,
        scale=by_column,
        pertoken_scale=by_row,
        logit=logit,
        row_index=tokens,
        shared_input=shared,
        shared_input_weight=0.5,
        shared_input_offset=1,
        output_bs=5,
    )


def transposed_matmuls():
    op, x, w = "transpose_batchmatmul", normal(5, 4, 32), normal(4, 32, 16)
    y, given = torch.einsum("mbk,bkn->mbn", x.double(), w.double()), {"weight": w, "perm_x1": [1, 0, 2]}
    add("plain", op, y, input=x.transpose(0, 1).contiguous(), weight=w)
    add("split", op, y.reshape(5, 2, 32).transpose(0, 1), input=x, **given, batch_split_factor=2)
    words, held = packed(scales(64, size=5))
    add("int8", op, int8(y.reshape(5, 1, 64) * held), input=x, **given, scale=words)


def attend(q, k, v, shown, scale):
    """On [B, heads, S, D]."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q.double() @ k.mT * scale).masked_fill(~shown, -torch.inf)
    return scores.softmax(-1).nan_to_num() @ v


def attentions():
    op, q, k, v = (
        "fused_infer_attention_score",
        normal(2, 4, 6, 16),
        normal(2, 2, 32, 16),
        normal(2, 2, 32, 16),
    )
    q_lens, kv_lens = [6, 3], [32, 11]
    i, j = torch.arange(6)[:, None], torch.arange(32)
    queries, keys = (torch.tensor(lengths).view(2, 1, 1, 1) for lengths in (q_lens, kv_lens))
    real, last = (i < queries) & (j < keys), i + keys - queries
    triangle, hidden = torch.ones(2048, 2048, dtype=torch.bool).triu(1), normal(2, 1, 16, 32) > 0.5
    heads = {"num_heads": 4, "num_key_value_heads": 2}
    lengths = {"actual_seq_lengths": q_lens, "actual_seq_lengths_kv": kv_lens}
    layouts = {"BNSD": lambda x: x, "BSND": lambda x: x.transpose(1, 2).contiguous()}
    layouts["BSH"] = lambda x: layouts["BSND"](x).flatten(2)

    def qkv(layout, q=q):
        return (
            dict(zip(("query", "key", "value"), map(layouts[layout], (q, k, v)), strict=True))
            | heads
            | {"input_layout": layout}
        )

    band = {"pre_tokens": 4, "next_tokens": 1}
    for title, layout, shown, more in [
        ("unmasked", "BSH", real, {}),
        ("top left", "BSND", real & (j <= i), {"sparse_mode": 2, "atten_mask": triangle}),
        ("bottom right", "BNSD", real & (j <= last), {"sparse_mode": 3, "atten_mask": triangle}),
        (
            "band",
            "BSH",
            real & (j >= last - 4) & (j <= last + 1),
            {"sparse_mode": 4, "atten_mask": triangle, **band},
        ),
        ("whole mask", "BNSD", real & ~hidden[:, :, :6], {"sparse_mode": 1, "atten_mask": hidden}),
        (
            "mask in a band",
            "BSND",
            real & ~hidden[:, :, :6] & (j >= i - 4) & (j <= i + 1),
            {"atten_mask": hidden, **band},
        ),
    ]:
        expected = layouts[layout](attend(q, k, v, shown, 0.3))
        add(title, op, [expected, None], **qkv(layout), **lengths, scale=0.3, **more)
        if title in ("unmasked", "band"):
            add(title, "prompt_flash_attention", expected, **qkv(layout), **lengths, scale_value=0.3, **more)
    expected = attend(q, k, v, j >= 0, 1).transpose(1, 2)
    add("two layouts", op, [expected, None], **qkv("BNSD") | {"input_layout": "BNSD_BSND"})

    def packed_rows(x, counts):
        return torch.cat([x[row, :, :count].transpose(0, 1) for row, count in enumerate(counts)])

    causal = {
        "sparse_mode": 3,
        "atten_mask": triangle,
        "input_layout": "TND",
        "actual_seq_lengths": [6, 9],
        **heads,
    }
    expected = [packed_rows(attend(q, k, v, real & (j <= last), 1), q_lens), None]
    rows = {"query": packed_rows(q, q_lens), "key": packed_rows(k, kv_lens), "value": packed_rows(v, kv_lens)}
    add("packed", op, expected, **rows, **causal, actual_seq_lengths_kv=[32, 43])

    def pool(x):
        pages = x.unflatten(2, (2, 16)).transpose(1, 2).flatten(0, 1)[[2, 3, 1, 0]]
        pages[0, :, 11:] = pages[1] = torch.nan
        return pages

    pages = {"block_table": torch.tensor([[3, 2], [0, -1]], dtype=torch.int32), "block_size": 16}
    pools = {"key": pool(k), "value": pool(v)}
    add("packed and paged", op, expected, **rows | pools, **causal, **pages, actual_seq_lengths_kv=kv_lens)
    one, one_hidden = q[:, :, :1].contiguous(), hidden[:, 0, 0]
    expected = layouts["BSH"](attend(one, k, v, (j < keys) & ~one_hidden[:, None, None], 1))
    flat = qkv("BSH", one) | {name: layouts["BSH"](x) for name, x in pools.items()}
    add(
        "paged",
        "incre_flash_attention",
        expected,
        **flat,
        **pages,
        actual_seq_lengths=kv_lens,
        atten_mask=one_hidden,
    )
    add("plain", "incre_flash_attention", attend(one, k, v, j >= 0, 1), **qkv("BNSD", one))
    add(
        "one query",
        op,
        [attend(one, k, v, j >= 0, 1), None],
        **qkv("BNSD", one),
        sparse_mode=2,
        atten_mask=triangle,
    )
    padding = {"sparse_mode": 3, "atten_mask": hidden[:, :, :1].contiguous()}
    expected = [attend(one, k, v, ~hidden[:, :, :1], 1), None]
    add("one query and its padding", op, expected, **qkv("BNSD", one), **padding)
    window = {"sparse_mode": 4, "atten_mask": triangle, "pre_tokens": 4}
    expected = attend(one, k, v, j >= 31 - 4, 1)
    add("one query in a band", "prompt_flash_attention", expected, **qkv("BNSD", one), **window)

    latent, k_rope, q_rope = normal(2, 1, 32, 16), normal(2, 1, 32, 16), normal(2, 4, 6, 16)
    shown = (j < keys) & (j <= i + keys - 6)
    expected = [attend(torch.cat([q, q_rope], -1), torch.cat([latent, k_rope], -1), latent, shown, 0.2), None]
    given = causal | {"query": q, "query_rope": q_rope, "num_key_value_heads": 1, "input_layout": "BNSD"}
    given |= {"scale": 0.2, "actual_seq_lengths": None, "actual_seq_lengths_kv": kv_lens}
    shared = pool(latent)
    add("latent", op, expected, **given, key=shared, value=shared, key_rope=pool(k_rope), **pages)
    add("latent unpaged", op, expected, **given, key=latent, value=latent, key_rope=k_rope)


def row_ops():
    x, smooth = normal(2, 3, 64), scales(2, 64, dtype=torch.float16, size=1)
    wide = x.double()
    add("smooth", "dynamic_quant", quantized(wide * smooth[0]), input=x, smooth_scales=smooth[0])
    expected = quantized(wide * smooth[[0, 0, 1, 1, 1, 1]].view(2, 3, 64))
    add(
        "groups",
        "dynamic_quant",
        expected,
        input=x,
        smooth_scales=smooth,
        group_index=torch.tensor([2, 6]).int(),
    )
    for element, number in {"e2m1": 296, "e4m3": 292}.items():
        expected = [tensor_of(np.array(y)).double() for y in custom_ops.mx_quant(x.numpy(), elem=element)[:2]]
        add(element, "dynamic_mx_quant", expected, input=x, dst_type=number)

    def normalized(x, gamma):
        inverse = (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + 1e-2).rsqrt()
        return [x * inverse * gamma, inverse]

    gamma, other = normal(3, 64), normal(2, 3, 64)
    add("two axes", "rms_norm", normalized(wide, gamma), input=x, gamma=gamma, epsilon=1e-2)
    expected = [*normalized(wide + other, gamma[0]), wide + other]
    add("plain", "add_rms_norm", expected, x1=x, x2=other, gamma=gamma[0], epsilon=1e-2)
    for dim in (-1, 0):
        add(f"axis {dim}", "swiglu", swiglu(wide, dim), input=x, dim=dim)

    cos, sin, quarter_turn = normal(1, 1, 3, 64), normal(1, 1, 3, 64), torch.tensor([[0.0, 1], [-1, 0]])
    for mode, matrix in {
        "half": quarter_turn.kron(torch.eye(32)),
        "interleave": torch.eye(32).kron(quarter_turn),
    }.items():
        expected = wide[None] * cos + wide[None] @ matrix.double() * sin
        add(mode, "rotary_mul", expected, input=x[None], r1=cos, r2=sin, rotary_mode=mode)
    add("matrix", "rotary_mul", expected, input=x[None], r1=cos, r2=sin, rotate=matrix.half())


for family in (quant_matmuls, weight_quant_matmuls, grouped_matmuls, transposed_matmuls, attentions, row_ops):
    family()
