"""Where the new tokens of a paged op are stored and what they see, in NumPy and in function bodies."""

from typing import Annotated, Any

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._attention.cached import emit_growth, growth_at
from catlass_ep.custom_ops._attention.dot_product import attend
from catlass_ep.custom_ops._attention.kv_cache import emit_read, read
from catlass_ep.custom_ops._attention.rotary import angles_of, emit_rotary, emit_shifts, rotate, shifts_of
from catlass_ep.custom_ops._attention.sequences import emit_ragged
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Port, Site

Positions = Annotated[
    Array | None,
    Port(("int64",), "[tokens], or empty", "Each token's rotary position; by default its depth."),
]
Parents = Annotated[
    Array | None,
    Port(
        ("int64",),
        "[tokens], or empty",
        "The earlier new token that each follows, counted within its sequence, or -1 for the last cached "
        "token. By default each follows the one before.",
    ),
]
Ahead = Annotated[
    Array | None,
    Port(
        ("int64",),
        "[tokens], or empty",
        "How many of the new tokens after it each token sees too, as in an image. Not for a tree.",
    ),
]

# A body follows paths of up to 2^16 new tokens. For more, each head's scores alone would take 16 GiB.
_PATH_DOUBLINGS = 16


class PagedTokens:
    """Takes the op's arguments by name. Heads are [tokens, heads, D], and pools [pages, page, heads, D]."""

    def __init__(self, arguments: dict[str, Any], page: int) -> None:
        self._arguments = arguments
        self._page = page
        q_lens = arguments["q_lens"]
        kv_lens = arguments["kv_lens"]
        self._sequences = np.repeat(np.arange(len(q_lens)), q_lens)
        cached = (kv_lens - q_lens)[self._sequences]
        first_tokens = (q_lens.cumsum() - q_lens)[self._sequences]
        ranks = np.arange(len(cached)) - first_tokens
        self._keys = cached + ranks
        # For each token and each key of its sequence, whether the key lies on the token's path.
        self._paths = np.arange(kv_lens.max(initial=0)) < cached[:, None]
        for token, parent in enumerate(self._given("parents", ranks - 1)):
            if parent >= 0:
                self._paths[token] = self._paths[first_tokens[token] + parent]
            self._paths[token, self._keys[token]] = True
        self._depths = self._paths.sum(axis=1) - 1

    def _given(self, name: str, default: Array) -> Array:
        value: Array | None = self._arguments.get(name)
        return default if value is None or value.size == 0 else value

    def _slots(self, sequences: Array | int, keys: Array) -> tuple[Array, Array]:
        return self._arguments["block_table"][sequences, keys // self._page], keys % self._page

    def rotated(self, heads: Array) -> Array:
        frequencies = self._arguments["frequencies"]
        if frequencies is None:
            return heads
        if frequencies.ndim == 2:
            frequencies = frequencies[self._sequences]
        shifts = shifts_of(self._arguments.get("places"), self._arguments.get("pair_axes"))
        angles = angles_of(self._given("positions", self._depths), frequencies, shifts)[:, None]
        settings = self._arguments["rotary_scale"], self._arguments["rotary_interleaved"]
        return rotate(heads.astype(np.float64), angles, *settings)

    def written(self, pool: Array, new: Array) -> Array:
        pool = pool.copy()
        pool[self._slots(self._sequences, self._keys)] = new
        return pool

    def attend(self, q: Array, keys: Array, values: Array) -> Array:
        arguments = self._arguments
        growth = growth_at(self._depths, arguments["scale_growth"], arguments["growth_period"])
        q = self.rotated(q) * growth[:, None, None]
        seen = self._paths
        if arguments["window"]:
            seen = seen & (seen.cumsum(axis=1) > self._depths[:, None] + 1 - arguments["window"])
        distances = np.arange(seen.shape[1]) - self._keys[:, None]
        ahead = self._given("ahead", np.zeros_like(self._keys))
        seen = seen | ((distances > 0) & (distances <= ahead[:, None]))
        settings = arguments["scale"], arguments["softcap"], arguments.get("sinks")
        y: Array = np.zeros(q.shape)
        for sequence, length in enumerate(arguments["kv_lens"]):
            rows = self._sequences == sequence
            slots = self._slots(sequence, np.arange(length))
            k, v = (read(pool[slots]).swapaxes(0, 1)[None] for pool in (keys, values))
            bias = np.where(seen[rows, :length], 0, -np.inf)
            y[rows] = attend(q[rows].swapaxes(0, 1)[None], k, v, bias, *settings)[0].swapaxes(0, 1)
        return y.reshape(len(q), q.shape[1] * q.shape[2])


def emit_paths(g: Builder, paths: ir.Value, ancestors: ir.Value) -> ir.Value:
    """Adds to each row of flags those of all its ancestors. A root is given as its own parent."""
    # Each round joins a token's path to that of the ancestor where it ends, which doubles its length.
    for _ in range(_PATH_DOUBLINGS):
        paths = g("Or", paths, g("Gather", paths, ancestors))
        ancestors = g("Gather", ancestors, ancestors)
    return paths


class EmittedTokens:
    """PagedTokens for a function body."""

    def __init__(self, g: Builder, site: Site, count: ir.Value, page: ir.Value) -> None:
        self._g = g
        self._site = site
        self._count = count
        q_lens = site.inputs["q_lens"]
        kv_lens = site.inputs["kv_lens"]
        tokens = g.range(count)
        is_past_end = g("GreaterOrEqual", self._column(tokens), g("CumSum", q_lens, 0))
        self._sequences = g("ReduceSum", g.cast(is_past_end, ir.DataType.INT64), [1], keepdims=0)
        cached = g("Gather", g("Sub", kv_lens, q_lens), self._sequences)
        first_tokens = g("Gather", g("CumSum", q_lens, 0, exclusive=1), self._sequences)
        ranks = g("Sub", tokens, first_tokens)
        keys = g("Add", cached, ranks)
        entries = g("Concat", self._column(self._sequences), self._column(g("Div", keys, page)), axis=1)
        pages = g.cast(g("GatherND", site.inputs["block_table"], entries), ir.DataType.INT64)
        self._slots = g("Concat", self._column(pages), self._column(g("Mod", keys, page)), axis=1)

        all_keys = g.range(g("ReduceMax", g("Pad", kv_lens, [1, 0])))
        self._keys = keys
        self._all_keys = all_keys
        if "parents" not in site.inputs:
            self._paths = g("LessOrEqual", all_keys, self._column(keys))
            self._depths = keys
            return
        parents = self._given("parents", g("Sub", ranks, 1))
        paths = g("Or", g("Less", all_keys, self._column(cached)), g("Equal", all_keys, self._column(keys)))
        ancestors = g("Where", g("Less", parents, 0), tokens, g("Add", first_tokens, parents))
        self._paths = emit_paths(g, paths, ancestors)
        self._depths = g("Sub", g("ReduceSum", g.cast(self._paths, ir.DataType.INT64), [1], keepdims=0), 1)

    def _column(self, vector: ir.Value) -> ir.Value:
        return self._g("Unsqueeze", vector, [1])

    def _given(self, name: str, default: ir.Value) -> ir.Value:
        if name not in self._site.inputs:
            return default
        # The default shows only behind an empty input.
        return self._g.slice(self._g("Concat", self._site.inputs[name], default, axis=0), 0, [0], self._count)

    def rotated(self, heads: ir.Value) -> ir.Value:
        g = self._g
        frequencies = self._site.inputs.get("frequencies")
        if frequencies is None:
            return heads
        if self._site.rank("frequencies") == 2:
            frequencies = g("Gather", frequencies, self._sequences)
        batch = g("Unsqueeze", g("Transpose", heads, perm=[1, 0, 2]), [0])
        positions = g("Unsqueeze", self._given("positions", self._depths), [0])
        shifts = emit_shifts(g, self._site, self._count)
        turned = emit_rotary(g, self._site, batch, positions, frequencies, shifts)
        return g("Transpose", g("Squeeze", turned, [0]), perm=[1, 0, 2])

    def written(self, pool: ir.Value, new: ir.Value) -> ir.Value:
        return self._g("ScatterND", pool, self._slots, new)

    def attend(self, q: ir.Value, pools: list[ir.Value], cache: ir.Value) -> ir.Value:
        """``q`` is already rotated. The pools store their heads as ``cache`` does."""
        g = self._g
        seen = self._paths
        if window := self._site.attributes["window"]:
            keys_to_end = g("CumSum", g.cast(seen, ir.DataType.INT64), 1, reverse=1)
            seen = g("And", seen, g("LessOrEqual", keys_to_end, window))
        if "ahead" in self._site.inputs:
            distances = g("Sub", self._all_keys, self._column(self._keys))
            ahead = self._column(self._given("ahead", g("Mul", self._keys, 0)))
            seen = g("Or", seen, g("And", g("Greater", distances, 0), g("LessOrEqual", distances, ahead)))
        keys, values = (emit_read(g, pool, cache) for pool in pools)
        y = emit_ragged(
            g, self._site, emit_growth(g, self._site, q, self._depths, [1, 2]), keys, values, seen
        )
        return g.reshape(y, self._count, g("Mul", g.size(q, 1), g.size(q, 2)))
