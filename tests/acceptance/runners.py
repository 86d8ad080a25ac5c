"""Builds each kind of case, runs it through onnxruntime with no fallback, and applies its rule."""

import gc
from functools import lru_cache

import numpy as np
import onnx_ir as ir
from library_cases import blocked, second_stage, stored, two_of_four
from nodes import WEIGHTS, OneNode, our_session, run_ours

import catlass_ep
from acceptance import rules
from catlass_ep import custom_ops as ops
from catlass_ep._base.arrays import as_array
from catlass_ep._provider.session import node_records
from catlass_ep.custom_ops._formats.weight import E8M0_VALUES
from catlass_ep.custom_ops._operands.number_types import decode


def run(case, op, options=None, **arguments):
    """The first output, and its reference. The case's variant must be the kernel that ran."""
    single = OneNode(op, variant=case.variant, **arguments)
    found, expected = run_single(case, single, options)
    return found[0], expected[0]


def run_single(case, single, options=None):
    def outputs(rules):
        session = our_session(single.model, rules)
        rule = f"kernel.op.{single.op.name}"
        assert node_records(session)[0].kernel == rules.get(rule, single.arguments.get("variant", "auto"))
        return run_ours(session, single.feeds)

    return case.results(outputs, [single.op.name], options or {}, single.reference)


def chain_model(steps):
    """Each step is an op and its arguments; a pair (step, output) stands for an earlier result."""
    graph, feeds = ir.Graph([], [], nodes=[], name="chain"), {}
    for index, (op, arguments) in enumerate(steps):
        values = {}
        for key, given in arguments.items():
            if isinstance(given, tuple):
                values[key] = graph[given[0]].outputs[given[1]]
            elif same := [name for name, x in feeds.items() if x is given]:
                values[key] = next(value for value in graph.inputs if value.name == same[0])
            elif isinstance(given, np.ndarray):
                values[key] = ir.val(f"{key}{index}", ir.DataType.from_numpy(given.dtype), given.shape)
                if WEIGHTS.fullmatch(key):
                    values[key].const_value = ir.tensor(given)
                    graph.register_initializer(values[key])
                else:
                    graph.inputs.append(values[key])
                    feeds[values[key].name] = given
        graph.append(op.node(f"step{index}", **(arguments | values)))
    # MxQuant's coarse scales would keep it out of a fused chain.
    graph.outputs.extend(graph[-1].outputs[:2])
    model = ir.Model(graph, ir_version=11)
    ops.attach_bodies(model)
    return ir.to_proto(model), feeds


def run_chain(case, steps):
    (proto, feeds), names = chain_model(steps), [op.name for op, _ in steps]
    return case.results(lambda rules: run_ours(our_session(proto, rules), feeds), names, {}, lambda: None)[0]


def product_operands(case, draw):
    """The logical a and b from `draw(name, *shape)`, and the other arguments that shape the product."""
    m, n, k = case.sizes("m", "n", "k")
    flags = case.flags("trans_a", "trans_b", "b_format", "group_axis", "group_list_type")
    a_batch, b_batch = (case.sizes(*{"batch", f"batch_{side}"} & set(case.shape)) for side in "ab")
    if "g" in case.shape:
        along_k = flags.get("group_axis") == "k"
        flags["group_list"] = case.groups(*case.sizes("g"), k if along_k else m)
        a_batch, b_batch = [], [] if along_k else case.sizes("g")
    return draw("a", *a_batch, m, k), draw("b", *b_batch, k, n), flags


def product_arguments(case):
    a, b, flags = product_operands(case, case.data)
    elements = {f"{side}_type": "int4" for side in "ab" if case.types[side] == "int4"}
    return (
        flags
        | elements
        | {
            "a": stored(a, flags.get("trans_a"), "nd", elements.get("a_type")),
            "b": stored(b, flags.get("trans_b"), flags.get("b_format", "nd"), elements.get("b_type")),
            "n": b.shape[-1],
            "k": b.shape[-2],
            "out_dtype": case.type_number("y"),
        }
    )


def matmul(case):
    if "batch_layout" in case.options:
        return matmul_with_tails(case)
    given = product_arguments(case) | case.flags("activation", "y_format")
    given |= {
        key: float(case.draw(case.options[key])) for key in ("alpha", "beta", "slope") if key in case.options
    }
    if "extent" in case.options:
        given["extent"] = case.numbers("extent")
    for name, shape in [("bias", ["n"]), ("c", ["m", "n"])]:
        if name in case.types:
            given[name] = case.data(name, *case.sizes(*shape))
    runs = [given]
    if case.name == "api_bias_toggle":
        eights = {side: np.full_like(given[side], 8) for side in "ab"}
        runs += [given | {"bias": None}, given | eights]
    if case.name == "api_output_nz_batch":
        runs += [given | {side: given[side][0] for side in "ab"}]
    if case.name == "api_quant_scalar_vector":
        vector = case.draw("U(0.5..2)", given["n"]).view(np.uint32).astype(np.uint64)
        runs = [given | {"out_scale": scale} for scale in (np.float32([2]), vector)]
    for arguments in runs:
        y, e = run(case, ops.matmul, {"threads": case.options.get("workers", 2)}, **arguments)
        rules.check(case.rule, y, e)
    if case.name in ("api_release", "api_custom_data", "api_user_info", "api_config_presets"):
        # Tiles and presets are hints to pyasc. Here they are the schedules that keep the order of a sum.
        for kernel in ("basic", "padding", "full_load_a", "single_core_splitk"):
            gc.collect()
            found = OneNode(ops.matmul, **given).run(threads=2, **{"kernel.op.Matmul": kernel})[0]
            np.testing.assert_array_equal(
                found, OneNode(ops.matmul, variant=case.variant, **arguments).run(threads=2)[0]
            )
    if "function" in case.options:
        rules.check(case.rule, as_array(call_function(case, given)), e)


def matmul_with_tails(case):
    m, n, k = case.numbers("extent")
    loops, count = case.sizes("batch_loops", "batch_a")
    a, b = (case.data(side, loops, rows + 1, 8, count // 8, k + 2) for side, rows in [("a", m), ("b", n)])
    flags = case.flags("trans_b", "batch_layout", "hf32")
    rules.check(
        case.rule,
        *run(case, ops.matmul, {"threads": case.options["workers"]}, a=a, b=b, extent=(m, n, k), **flags),
    )


def call_function(case, given):
    # The kernel tests use this file where there is no torch.
    import torch

    from catlass_ep.torch._ops import tensor_of

    a, b, out_dtype = tensor_of(given["a"]), tensor_of(given["b"]), np.dtype(case.type("y")).name
    trans_a, trans_b = bool(given.get("trans_a")), bool(given.get("trans_b"))
    function = getattr(catlass_ep.torch, case.options["function"])
    if "group_list" in given:
        return function(a, b, torch.from_numpy(given["group_list"]), out_dtype, trans_a, trans_b, trans_a)
    return function(a.T if trans_a else a, b.T if trans_b else b, out_dtype)


def group_gemm(case):
    m, n, k = shapes = np.array([case.shape[size].split("|") for size in "mnk"], np.int64)
    flat = {name: case.data(name, count.sum()) for name, count in [("a", m * k), ("b", k * n), ("c", m * n)]}
    factors = {name: case.data(name, len(m), dtype=np.float32) for name in ("alpha", "beta")}
    rules.check(case.rule, *run(case, ops.group_gemm, **flat, **factors, shapes=shapes.T.copy()))


def quant_matmul(case):
    given, (m, n, k) = (
        product_arguments(case) | case.flags("a_mode", "b_mode", "block"),
        case.sizes("m", "n", "k"),
    )
    blocks = -(-k // 128)
    shapes = {
        "tensor": [1],
        "token": [m],
        "channel": [n],
        "group": [m, blocks],
        "block": [blocks, -(-n // 128)],
    }
    for name in ("a_scale", "b_scale"):
        shape = shapes.get(given[f"{name[0]}_mode"])
        if f"{name}_shape" in case.options:
            shape = case.sizes(*case.options[f"{name}_shape"].split("|"))
        if shape:
            values = case.draw(case.options.get(name, case.options.get("scales")), *shape).astype(np.float32)
            is_wide = case.types.get(name) == "uint64"
            given[name] = (
                values.view(np.uint32).astype(np.uint64)
                if is_wide
                else values.astype(case.type(name if name in case.types else "scale"))
            )
    rules.check(case.rule, *run(case, ops.quant_matmul, **given))


def dequant_matmul(case):
    tables = {name: case.data(name, 1) for name in ("scale", "offset") if name in case.types}
    rules.check(case.rule, *run(case, ops.dequant_matmul, **product_arguments(case), **tables))


def mx_arguments(case):
    """Also the unquantized operands."""
    a, b, given = product_operands(case, lambda name, *shape: case.data(name, *shape, dtype=np.float32))
    given |= {"n": b.shape[-1], "k": b.shape[-2]}
    for side, lines, k_first in [("a", a, False), ("b", b.swapaxes(-1, -2), not given.get("trans_b"))]:
        element, codes, scales = case.types[side], [], []
        packed, form = element * (element == "e2m1"), given.get(f"{side}_format", "nd")
        for matrix in lines.reshape(-1, *lines.shape[-2:]):
            q, scale, _ = ops.mx_quant(matrix, elem=element)
            codes.append(stored(decode(q, element)[:, : given["k"]] if packed else q, k_first, form, packed))
            scales.append(scale.swapaxes(0, 1) if k_first else scale)
        stack = np.stack if lines.ndim == 3 else lambda one: np.ascontiguousarray(one[0])
        given |= {side: stack(codes), f"{side}_scale": stack(scales), f"{side}_type": packed}
    return given, a, b


def unquantized_product(given, a, b):
    return ops.matmul(a, b, group_list=given["group_list"], group_list_type=given["group_list_type"])


def mx_matmul(case):
    given, a, b = mx_arguments(case)
    y, e = run(case, ops.mx_matmul, **given, out_dtype=case.type_number("y"))
    rules.check(case.rule, y, e)
    for floors in rules.floors_of(case.rule):
        rules.rule_r(y, e.astype(y.dtype), unquantized_product(given, a, b), floors)


def sparse_matmul(case):
    (m, n, k), form = case.sizes("m", "n", "k"), case.options["index_format"]
    for _ in range(int(case.shape.get("batch_a", 1))):
        dense = two_of_four(case.rng, case.data("values", n, k), 2)
        (values, index), a = ops.compress_2_4(dense, form), case.data("a", m, k)
        y, _ = run(case, ops.sparse_matmul, a=a, values=values, index=index, index_format=form)
        rules.check(case.rule, y, a.astype(np.float64) @ dense.astype(np.float64).T)


def structured_matmul(case):
    m, n = case.sizes("m", "n")
    flags = case.flags("kind", "side", "uplo", "trans", "unit_diag", "alpha")
    rules.check(
        case.rule, *run(case, ops.structured_matmul, s=case.data("s", m, m), b=case.data("b", m, n), **flags)
    )


def complex_matmul(case):
    m, n, k = case.sizes("m", "n", "k")
    parts = {
        f"{side}_{part}": case.data(side, rows, k)
        for side, rows in [("a", m), ("b", n)]
        for part in ("real", "imag")
    }
    single = OneNode(ops.complex_matmul, **parts, variant=case.variant, **case.flags("trans_b"))
    for y, e in zip(*run_single(case, single), strict=True):
        rules.check(case.rule, y, e)


def conv(case):
    axes = ["d", "h", "w"] if "d" in case.shape else ["h", "w"]
    x = case.data("x", *case.sizes("batch", "cin", *axes))
    w = case.data("w", *case.sizes("cout", "cin", *(f"k{axis}" for axis in axes)))
    bias = case.data("bias", len(w)) if "bias" in case.types else None
    lists = {name: case.numbers(name) for name in ("pads", "strides", "dilations")}
    y, e = run(case, ops.conv, **blocked(x, w), bias=bias, **lists)
    assert "out_h" not in case.shape or list(y.shape[2:4]) == case.sizes("out_h", "out_w")
    rules.check(case.rule, y, e)


def attention(case):
    batch, queries, keys, heads, kv_heads, size, value_size = case.sizes(
        "batch", "q_len", "kv_len", "heads", "kv_heads", "dqk", "dv"
    )
    given = case.flags("layout", "mask", "cache_layout") | {
        "q_lens": np.full(batch, queries),
        "kv_lens": np.full(batch, keys),
    }
    for name, count, tokens, width in [
        ("q", heads, queries, size),
        ("k", kv_heads, keys, size),
        ("v", kv_heads, keys, value_size),
    ]:
        shape = (batch * tokens, count) if given["layout"] == "TND" else (batch, count, tokens)
        if "pages" in case.shape and name != "q":
            pages, page = case.sizes("pages", "page")
            shape, given["block_table"] = (pages, count, page), np.arange(pages, dtype=np.int32)[None]
        given[name] = case.data(name, *shape, width)
    if "block_shape" in case.options:
        given["block_shape"] = query_block, key_block = case.numbers("block_shape")
        given["select_num"] = np.ones((batch * queries // query_block, heads), np.int64)
        chosen = case.rng.integers(keys // key_block, size=given["select_num"].shape)
        given["select_idx"] = np.stack([chosen, np.full_like(chosen, -1)], axis=-1)
    y, e = run(case, ops.attention, **given)
    rules.check(case.rule, y, e.astype(y.dtype))


def mla(case):
    queries, keys, heads, latent, rope, pages, page = case.sizes(
        "q_len", "kv_len", "heads", "dc", "dr", "pages", "page"
    )
    q, cache = (
        case.data("q", queries, heads, latent + rope),
        case.data("cache", pages, page, 1, latent + rope),
    )
    parts = dict(
        zip(
            ["q", "q_rope", "kv_cache", "rope_cache"],
            [p.copy() for x in (q, cache) for p in np.split(x, [latent], -1)],
            strict=True,
        )
    )
    table = np.arange(pages, dtype=np.int32)[None]
    y, truth = run(
        case, ops.mla, **parts, block_table=table, q_lens=np.array([queries]), kv_lens=np.array([keys])
    )
    rows = cache.reshape(-1, latent + rope)[:keys].astype(np.float32)
    weights = np.exp(q.astype(np.float32) @ rows.T / np.sqrt(latent + rope))
    probabilities = (weights / weights.sum(axis=-1, keepdims=True)).astype(y.dtype).astype(np.float32)
    rules.rule_r(y, (probabilities @ rows[:, :latent]).astype(y.dtype), truth, *rules.floors_of(case.rule))


@lru_cache(maxsize=3)
def post_weight(shape, dtype, form):
    """Shared by the cases, since the largest has 117 million elements."""
    weight = (np.random.default_rng(0).random(shape, np.float32) - 0.5) / 5
    if dtype != np.int8:
        return stored(weight.astype(dtype), False, form), None
    scale = np.abs(weight).max(axis=-2, keepdims=True) / 127
    return stored(np.rint(weight / scale).astype(np.int8), False, form), scale


def attention_post(case):
    batch, tokens, heads, rank, value, hidden = case.sizes("b", "s", "n", "r", "v", "h")
    given = case.flags("w_o_format", "tile_b", "tile_s") | {
        "x": case.data("x", batch, tokens, heads, rank),
        "n": hidden,
    }
    for name, shape, form in [
        ("uv", (heads, rank, value), "nd"),
        ("o", (heads * value, hidden), given["w_o_format"]),
    ]:
        given[f"w_{name}"], given[f"w_{name}_scale"] = post_weight(shape, case.type(f"w_{name}"), form)
        if case.options[f"smooth_{name}"] != "none":
            given[f"smooth_{name}"] = case.data(f"smooth_{name}", 1, shape[-2], dtype=np.float32)
    single = OneNode(ops.attention_post, **given)
    (y, u), (e, first_stage) = run_single(case, single)
    if case.types["w_o"] == "int8":
        # A last-bit difference in the first stage can flip a code, so each stage is judged on its own inputs.
        rules.rule_e(u, first_stage, 2**-7)
        e = second_stage(single.arguments, u)
    rules.check(case.rule, y, e)


def matmul_then_dynamic_quant(case):
    batch, m, n, k = case.sizes("batch", "m", "n", "k")
    a, b = case.data("a", batch, m, k), case.data("b", k, n)
    found = run_chain(
        case, [(ops.matmul, {"a": a, "b": b}), (ops.dynamic_quant, {"x": (0, 0), "mode": "matrix"})]
    )
    product = ops.matmul(a, b)
    baseline, truth = (ops.dynamic_quant(product.astype(t), mode="matrix") for t in (a.dtype, np.float32))
    for *results, floors, small in zip(
        found, baseline, truth, rules.floors_of(case.rule), [2**-6, 0], strict=True
    ):
        rules.rule_r(*results, floors, small)


def mx_quant_then_matmul(case):
    batch, m, n, k = case.sizes("batch", "m", "n", "k")
    quantize = [
        {"x": case.data(side, batch, rows, k), **case.flags("elem", "levels")}
        for side, rows in [("a", m), ("b", n)]
    ]
    flags = {"a_type": "e2m1", "b_type": "e2m1", "trans_b": 1, "out_dtype": case.type_number("y")}
    results = {"a": (0, 0), "b": (1, 0), "a_scale": (0, 1), "b_scale": (1, 1)}
    (y,) = run_chain(
        case, [(ops.mx_quant, quantize[0]), (ops.mx_quant, quantize[1]), (ops.mx_matmul, results | flags)]
    )
    (a, a_scale, _), (b, b_scale, _) = (ops.mx_quant(**arguments) for arguments in quantize)
    rules.check(case.rule, y, ops.mx_matmul(a, b, a_scale, b_scale, **flags).astype(y.dtype))


def mx_matmul_swiglu_quant(case):
    given, _, _ = mx_arguments(case)
    q, scale = run_chain(
        case,
        [
            (ops.mx_matmul, given),
            (ops.swi_glu, {"x": (0, 0)}),
            (ops.mx_quant, {"x": (1, 0), **case.flags("elem")}),
        ],
    )
    gated = ops.swi_glu(ops.mx_matmul(**given).astype(np.float32)).astype(case.type("swiglu"))
    true_q, true_scale, _ = ops.mx_quant(gated, **case.flags("elem"))
    assert list(q.shape) == case.sizes("m", "out_n")
    rules.rule_q(q, true_q)
    rules.rule_q(E8M0_VALUES[scale], E8M0_VALUES[true_scale])


def mx_matmul_then_routing(case):
    (m, batch), variants = case.sizes("m", "batch"), case.variant.split(">")
    del case.shape["batch"]
    given, a, b = mx_arguments(case)
    routing = {
        "logit": case.data("logit", m),
        "row_index": np.arange(m) % batch,
        "batch": batch,
        "group_list": given["group_list"],
    }
    (y,) = run_chain(
        case,
        [
            (ops.mx_matmul, given | {"variant": variants[0]}),
            (ops.finalize_routing, routing | {"x": (0, 0), "variant": variants[1]}),
        ],
    )
    baseline, truth = (
        ops.finalize_routing(x, **routing) for x in (ops.mx_matmul(**given), unquantized_product(given, a, b))
    )
    rules.rule_r(y, baseline, truth, *rules.floors_of(case.rule))
    rules.check(case.rule, y, baseline)


RUNNERS = {
    op.name: globals()[op.function_name] for op in ops.OPS.values() if op.function_name in globals()
} | {
    "Matmul>DynamicQuant": matmul_then_dynamic_quant,
    "MxQuant>MxMatmul": mx_quant_then_matmul,
    "MxMatmul>SwiGlu>MxQuant": mx_matmul_swiglu_quant,
    "MxMatmul>FinalizeRouting": mx_matmul_then_routing,
}
