"""CachedAttention and SharedAttention as GroupQueryAttention."""

from typing import Any

import onnx_ir as ir

from catlass_ep.custom_ops._attention.cached import emit_growth
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Site
from catlass_ep.export._graph.builder import dims_of

_OP = "com.microsoft.GroupQueryAttention"
_NO_WINDOW = -1
_HEAD_UNIT = 16
# onnxruntime 1.30 crashes on a node without a present cache. This attribute has no effect without a norm, but
# is new in 1.32, so older releases refuse the graph as they open it.
_NEEDS_1_32 = {"q_norm_epsilon": 1e-6}


def why_not(site: Site) -> str:
    """What onnxruntime lacks for a PagedAttention, if anything."""
    sizes = {"heads": site.dims("past_key")[3]}
    if "frequencies" in site.inputs:
        sizes["a rotary embedding"] = 2 * site.dims("frequencies")[-1]
    for part, size in sizes.items():
        if size % _HEAD_UNIT:
            return f"needs {part} of a multiple of {_HEAD_UNIT} elements, and not {size}"
    return ""


class Attentions:
    """Emits a graph's attention nodes. What they all need is made for the first, and then shared."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._lengths: list[ir.Value] = []
        self._tables: dict[tuple[ir.Value, float], list[ir.Value]] = {}

    def emit_cached(self, g: Builder, site: Site) -> list[ir.Value]:
        caches = [site.inputs["past_key"], site.inputs["past_value"]]
        qkv = site.inputs["qkv"]
        if site.attributes["scale_growth"]:
            width = site.attributes["num_heads"] * dims_of(caches[0])[3]
            queries = _emit_grown(g, site, g.slice(qkv, -1, [0], [width]))
            qkv = g("Concat", queries, g.slice(qkv, -1, [width]), axis=-1)
        return self._emit(g, site, [_as_cache(g, qkv, caches[0]), None, None], caches)

    def emit_shared(self, g: Builder, site: Site) -> list[ir.Value]:
        """With no new keys and values, the op only reads the cache."""
        caches = [site.inputs["key"], site.inputs["value"]]
        _, kv_heads, _, size = dims_of(caches[0])
        queries = _as_cache(g, _emit_grown(g, site, site.inputs["q"]), caches[0])
        nothing = g("Slice", queries, [0, 0], [0, kv_heads * size], [1, 2])
        # The provider must know before a run that the node adds nothing, since it has no present cache.
        nothing.type = caches[0].type
        nothing.shape = ir.Shape([None, 0, kv_heads * size])
        return self._emit(g, site, [queries, nothing, nothing], caches)

    def _emit(self, g: Builder, site: Site, new: list[Any], caches: list[ir.Value]) -> list[ir.Value]:
        attributes = site.attributes
        self._lengths = self._lengths or _emit_lengths(g, site.inputs["attention_mask"])
        settings = {
            "num_heads": attributes["num_heads"],
            "kv_num_heads": dims_of(caches[0])[1],
            "scale": float(attributes["scale"]),
            "softcap": float(attributes["softcap"]),
            "local_window_size": attributes["window"] or _NO_WINDOW,
            "do_rotary": int("frequencies" in site.inputs),
            "rotary_interleaved": int(attributes["rotary_interleaved"]),
        }
        tables = self._rotary_tables(g, site, caches[0]) if "frequencies" in site.inputs else [None, None]
        inputs = [*new, *caches, *self._lengths, *tables]
        if sinks := site.inputs.get("sinks"):
            inputs += [None, None, _as_cache(g, sinks, caches[0])]
        has_presents = new[1] is None
        if not has_presents:
            settings |= _NEEDS_1_32
        y, *presents = g.several(3 if has_presents else 1, _OP, *inputs, **settings)
        return [y if caches[0].dtype == ir.DataType.FLOAT else g.cast(y), *presents]

    def _rotary_tables(self, g: Builder, site: Site, cache: ir.Value) -> list[ir.Value]:
        """The cosines and sines of each position. onnxruntime computes them as it opens the model."""
        frequencies = site.inputs["frequencies"]
        scale = float(site.attributes["rotary_scale"])
        if (frequencies, scale) not in self._tables:
            choice = frequencies.producer()
            tables = []
            for function in ("Cos", "Sin"):
                angles = self._emit_angles(g, frequencies if choice is None else _emit_both(g, choice))
                table = _as_cache(g, g("Mul", g(function, angles), scale), cache)
                tables.append(table if choice is None else self._emit_chosen(g, table, choice))
            self._tables[frequencies, scale] = tables
        return self._tables[frequencies, scale]

    def _emit_angles(self, g: Builder, frequencies: ir.Value) -> ir.Value:
        positions = g("Range", 0.0, float(self._context), 1.0)
        return g("Mul", g("Unsqueeze", positions, [1]), frequencies)

    def _emit_chosen(self, g: Builder, both: ir.Value, choice: ir.Node) -> ir.Value:
        """Under longrope: the short or the long table, as far as it is needed. A batch has only one."""
        condition = choice.inputs[0]
        assert condition is not None
        is_long = g.cast(condition, ir.DataType.INT64)
        index = g("ReduceMax", is_long, keepdims=0)
        differs = g("Sub", index, g("ReduceMin", is_long, keepdims=0))
        zero = _emit_assertion(
            g, differs, "a batch cannot hold both short sequences and those past longrope's limit"
        )
        rows = g("Unsqueeze", g.cast(self._lengths[1], ir.DataType.INT64), [0])
        return g("Gather", g.slice(both, 1, [0], rows), g("Add", index, zero))


def _emit_both(g: Builder, choice: ir.Node) -> ir.Value:
    """[2, 1, pairs]: the short and the long frequencies, between which a Where node chooses."""
    _, long, short = choice.inputs
    return g("Reshape", g("Concat", short, long, axis=0), [2, 1, -1])


def _emit_lengths(g: Builder, mask: ir.Value) -> list[ir.Value]:
    """The inputs seqlens_k and total_sequence_length."""
    starts_with_padding = g("Sub", 1, g("Gather", mask, 0, axis=1))
    zeros = _emit_assertion(g, starts_with_padding, "padding must be on the right")
    last_places = g("Add", g("ReduceSum", mask, [1], keepdims=0), g("Sub", zeros, 1))
    total = g("Squeeze", g.size(mask, 1))
    return [g.cast(value, ir.DataType.INT32) for value in (last_places, total)]


def _emit_grown(g: Builder, site: Site, queries: ir.Value) -> ir.Value:
    """A factor commutes with the rotary embedding, so it may come before it."""
    if not site.attributes["scale_growth"]:
        return queries
    positions = g("CumSum", site.inputs["attention_mask"], 1, exclusive=1)
    return emit_growth(g, site, queries, g.slice(positions, 1, g("Neg", g.size(queries, 1))), [2])


def _emit_assertion(g: Builder, faults: ir.Value, message: str) -> ir.Value:
    """Zeros like `faults`. ONNX has no assert, so a 1 forces an out-of-range Gather, named by the message."""
    zeros = g("Gather", [0], faults)
    g.nodes[-1].name = message
    return zeros


def _as_cache(g: Builder, x: ir.Value, cache: ir.Value) -> ir.Value:
    """The op takes all its floats in one type."""
    return x if cache.dtype == ir.DataType.FLOAT else g.cast(x, cache.dtype)
