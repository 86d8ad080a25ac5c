"""CausalConv."""

from typing import Annotated

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._activations import activate, activate_with_slope, emit_activation
from catlass_ep.custom_ops._attention.paged_tokens import Parents
from catlass_ep.custom_ops._builder import Builder
from catlass_ep.custom_ops._definition import Arguments, Array, Differentiated, Dims, Op, Port, Site
from catlass_ep.custom_ops._recurrent.guesses import (
    PRESENT_GUESSES,
    Accepted,
    GuessCounts,
    Guesses,
    PastGuesses,
    emit_with_guesses,
    guess_dims,
    run_sequences,
)
from catlass_ep.custom_ops._token_rows import EmittedRows, Lengths, Mask

_FLOAT = ("float32",)


def _convolve(x: Array, weight: Array) -> Array:
    """Along the tokens of x [..., tokens, C], whose first K - 1 tokens are the past."""
    new = x.shape[-2] - len(weight) + 1
    return np.asarray(sum(tap * x[..., j : j + new, :] for j, tap in enumerate(weight)))


@Op
def causal_conv(
    x: Annotated[Array, Port(_FLOAT, "[B, S, C or more]", "The new tokens. Further columns are not read.")],
    weight: Annotated[
        Array, Port(_FLOAT, "[K, C]", "The last row multiplies the token itself.", sizes_body=True)
    ],
    past: Annotated[Array, Port(_FLOAT, "[B, K - 1, C]", "The inputs of the tokens before; zeros at first.")],
    bias: Annotated[Array | None, Port(_FLOAT, "[C]", "Added before the activation.")] = None,
    attention_mask: Mask = None,
    q_lens: Lengths = None,
    parents: Parents = None,
    guess_counts: GuessCounts = None,
    accepted: Accepted = None,
    past_guesses: PastGuesses = None,
    *,
    activation: Annotated[str, "`none` or `silu`."] = "none",
    gated: Annotated[int, "1 takes three parts of C columns from `x`."] = 0,
) -> Annotated[
    tuple[Array, ...],
    Port(_FLOAT, "[B, S, C]", "The result.", "y"),
    Port(_FLOAT, "that of `past`", "The next run's past.", "present"),
    PRESENT_GUESSES,
]:
    """A short convolution along the tokens, of each channel by itself.

        y[t] = activation(bias + sum over j of weight[j] * x[t - (K - 1) + j])

    If gated, as in LFM2, `x` holds the parts a, b and c. The convolution is then of `a * c`, and its result
    is multiplied by `b`. `past` and `present` may be one buffer.
    A guess saves the columns of `x` that are read.
    """
    channels = weight.shape[1]

    def run(rows: Array, state: Array) -> tuple[Array, Array]:
        a, b, c = np.split(rows, [channels, 2 * channels], axis=1)
        inputs = np.concatenate([state, a * (c if gated else 1)])
        sums = _convolve(inputs, weight) + (0 if bias is None else bias)
        return activate(activation, sums) * (b if gated else 1), inputs[len(rows) :]

    read = x[..., : 3 * channels if gated else channels]
    return run_sequences(
        run, read, past, attention_mask, q_lens, Guesses(parents, guess_counts, accepted, past_guesses)
    )


@causal_conv.shape_rule
def _causal_conv_shapes(site: Site) -> list[Dims]:
    return [[*site.dims("x")[:-1], site.dims("weight")[1]], site.dims("past"), *guess_dims(site)]


@causal_conv.body
def _causal_conv_body(g: Builder, site: Site) -> list[ir.Value]:
    if "past_guesses" not in site.inputs:
        return _emit_plain(g, site)

    def plain(x: ir.Value, inputs: dict[str, ir.Value]) -> list[ir.Value]:
        return _emit_plain(g, Site(inputs | {"x": x}, site.attributes))

    parts = 3 if site.attributes["gated"] else 1
    read = g.slice(site.inputs["x"], -1, [0], [parts * site.dims("weight")[1]])
    return emit_with_guesses(g, site, read, plain)


def _emit_plain(g: Builder, site: Site) -> list[ir.Value]:
    x = site.inputs["x"]
    taps, channels = site.dims("weight")
    gated = site.attributes["gated"]

    def part(index: int) -> ir.Value:
        return g.slice(x, -1, [index * channels], [(index + 1) * channels])

    rows = EmittedRows(g, site, x)
    new = rows.by_sequence(g("Mul", part(0), part(2)) if gated else part(0))
    inputs = g("Concat", site.inputs["past"], new, axis=1)
    terms = [
        g("Mul", g.slice(inputs, 1, [j], g("Add", g.size(new, 1), j)), g("Gather", site.inputs["weight"], j))
        for j in range(taps)
    ]
    sums = g("Sum", *terms, *filter(None, [site.inputs.get("bias")]))
    y = rows.as_given(emit_activation(g, site.attributes["activation"], sums))
    if gated:
        y = g("Mul", y, rows.as_given(rows.by_sequence(part(1))))
    # One slot more is taken and then cut, since a single tap would leave the indices empty.
    kept = g("Add", g("Unsqueeze", rows.lengths, [1, 2]), np.arange(taps)[:, None])
    return [y, g.slice(g("GatherND", inputs, kept, batch_dims=1), 1, [0], [taps - 1])]


@causal_conv.derivative
def _causal_conv_derivative(args: Arguments) -> Differentiated:
    taps, channels = args.weight.shape
    a, b, c, _ = np.split(args.x, [channels, 2 * channels, 3 * channels], axis=-1)
    inputs = np.pad(a * c if args.gated else a, [(0, 0), (taps - 1, 0), (0, 0)])
    sums = _convolve(inputs, args.weight) + (0 if args.bias is None else args.bias)
    y, slope = activate_with_slope(args.activation, sums)

    def backward(dy: Array) -> dict[str, Array]:
        d_sums = (dy * b if args.gated else dy) * slope()
        d_inputs = _convolve(np.pad(d_sums, [(0, 0), (0, taps - 1), (0, 0)]), args.weight[::-1])
        dx = np.concatenate([d_inputs * c, dy * y, d_inputs * a], axis=-1) if args.gated else d_inputs
        return {"x": np.pad(dx, [(0, 0), (0, 0), (0, args.x.shape[-1] - dx.shape[-1])])}

    return [y * b if args.gated else y], backward
