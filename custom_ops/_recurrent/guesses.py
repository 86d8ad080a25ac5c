"""Guesses in a recurrent op, in NumPy and in function bodies.

A state cannot forget a token, so guesses stay out of it. Their inputs are saved instead, and the next run
first adds those that proved right.
"""

from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._attention.paged_tokens import emit_paths
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Array, Dims, Port, Site
from catlass_ep.custom_ops._token_rows import rows_of_sequences

_INT64 = ir.DataType.INT64

GuessCounts = Annotated[
    Array | None,
    Port(
        ("int64",),
        "[B], or empty",
        "So many of each sequence's last tokens are guesses. They get results, and may form a tree, but stay "
        "out of `present`. It goes with `q_lens`, `parents` and the next two inputs.",
    ),
]
Accepted = Annotated[
    Array | None,
    Port(("int64",), "[B or 0, G]", "1 marks the slots of `past_guesses` that come before the new tokens."),
]
PastGuesses = Annotated[
    Array | None,
    Port(("float32",), "[B or 0, G, W]", "The last run's `present_guesses`, which may be the same buffer."),
]
PRESENT_GUESSES = Port(
    ("float32",),
    "that of `past_guesses`",
    "Only with `past_guesses`: that, with the guesses' inputs in each sequence's first slots.",
    "present_guesses",
    optional=True,
    like="past_guesses",
)


def guess_dims(site: Site) -> list[Dims]:
    return [site.dims("past_guesses")] if "past_guesses" in site.inputs else []


class Guesses(NamedTuple):
    parents: Array | None
    guess_counts: Array | None
    accepted: Array | None
    past_guesses: Array | None


def run_sequences(
    run: Callable[[Array, Array], tuple[Array, Array]],
    x: Array,
    past: Array,
    attention_mask: Array | None,
    q_lens: Array | None,
    guesses: Guesses,
) -> tuple[Array, ...]:
    """An op's outputs. ``run`` gives the results and the new state for some rows of x and a state."""
    parents, counts, accepted, saved = (None if a is None or not a.size else a.copy() for a in guesses)
    tokens = x.reshape(-1, x.shape[-1]).astype(np.float64)
    width = run(tokens[:0], np.zeros(past.shape[1:]))[0].shape[-1]
    y = np.zeros((len(tokens), width))
    present = np.empty(past.shape)
    for index, rows in enumerate(rows_of_sequences(x, attention_mask, q_lens)):
        certain = len(rows) if counts is None else len(rows) - counts[index]
        state = past[index]
        if saved is not None and accepted is not None:
            _, state = run(saved[index, accepted[index] == 1].astype(np.float64), state)
            saved[index, : len(rows) - certain] = tokens[rows[certain:]]
        y[rows[:certain]], present[index] = run(tokens[rows[:certain]], state)
        states = {certain - 1: present[index]}
        for rank, row in enumerate(rows[certain:], certain):
            parent = rank - 1 if parents is None else parents[row]
            y[[row]], states[rank] = run(tokens[[row]], states[parent])
    outputs = y.reshape(*x.shape[:-1], width), present
    if guesses.past_guesses is None:
        return outputs
    return *outputs, guesses.past_guesses if saved is None else saved


def emit_with_guesses(
    g: Builder, site: Site, x: ir.Value, plain: Callable[[ir.Value, dict[str, ir.Value]], list[ir.Value]]
) -> list[ir.Value]:
    """``x`` has the rows that are saved. ``plain`` is the body for such rows and the other inputs.

    Each guess ends a sequence of its own, which holds all the new tokens that the guess follows.
    """
    inputs = site.inputs
    q_lens = inputs["q_lens"]
    saved = inputs["past_guesses"]

    def column(vector: ir.Value) -> ir.Value:
        return g("Unsqueeze", vector, [1])

    def given(name: str, default: ir.Value) -> ir.Value:
        return g.slice(g("Concat", inputs[name], default, axis=0), 0, [0], g.size(default, 0))

    batch = g.size(q_lens, 0)
    tokens = g.range(g.size(x, 0))
    is_past_end = g("GreaterOrEqual", column(tokens), g("CumSum", q_lens, 0))
    owners = g("ReduceSum", g.cast(is_past_end, _INT64), [1], keepdims=0)
    ranks = g("Sub", tokens, g("Gather", g("CumSum", q_lens, 0, exclusive=1), owners))
    certain = g("Gather", g("Sub", q_lens, given("guess_counts", g("Mul", q_lens, 0))), owners)
    is_guess = g("GreaterOrEqual", ranks, certain)
    guesses = g("Gather", g("NonZero", is_guess), 0)
    guesses_before = g("CumSum", g.cast(is_guess, _INT64), 0, exclusive=1)

    parents = given("parents", g("Sub", ranks, 1))
    distances = g("Where", g("Less", parents, certain), 0, g("Sub", ranks, parents))
    ancestors = g("Gather", g("Sub", guesses_before, distances), guesses)
    paths = emit_paths(g, g("Equal", tokens, column(guesses)), ancestors)

    # Each row of `members` marks one sequence's tokens among the saved slots and the new rows.
    sequences = g("Concat", g.range(batch), g("Gather", owners, guesses), axis=0)
    no_paths = g("Expand", np.False_, g("Concat", batch, g.size(x, 0), axis=0))
    are_certain = g("And", g("Equal", owners, column(sequences)), g("Not", is_guess))
    slots = g("Mul", g.size(saved, 0), g.size(saved, 1))
    slot_owners = g("Div", g.range(slots), g("Max", g.size(saved, 1), 1))
    is_accepted = g.cast(g.reshape(inputs["accepted"], slots), ir.DataType.BOOL)
    are_accepted = g("And", g("Equal", slot_owners, column(sequences)), is_accepted)
    are_new = g("Or", are_certain, g("Concat", no_paths, paths, axis=0))
    members = g.cast(g("Concat", are_accepted, are_new, axis=1), _INT64)

    pool = g("Concat", g.reshape(saved, slots, g.size(saved, 2)), x, axis=0)
    unfolded = {
        "past": g("Gather", inputs["past"], sequences),
        "q_lens": g("ReduceSum", members, [1], keepdims=0),
    }
    y, present = plain(g("Gather", pool, g("Gather", g("NonZero", members), 1)), {**inputs, **unfolded})
    ends = g("Where", is_guess, g("Add", guesses_before, batch), owners)
    places = g("Add", g("Mul", ends, g.size(members, 1)), g("Add", tokens, slots))
    rows = g("Gather", g("CumSum", g("Reshape", members, [-1]), 0, exclusive=1), places)
    targets = g("Gather", g("Concat", column(owners), column(g("Sub", ranks, certain)), axis=1), guesses)
    return [
        g("Gather", y, rows),
        g.slice(present, 0, [0], batch),
        g("ScatterND", saved, targets, g("Gather", x, guesses)),
    ]
