"""Compare this provider with the CPU provider, node by node, and find the first node at fault."""

import argparse
from pathlib import Path

import catlass_ep
from catlass_ep._base.files import check_writable, write_text
from catlass_ep._base.progress import note
from catlass_ep._cli.shared import (
    FAILED_COMPARISON,
    add_input_arguments,
    options_of,
    parse_options,
    print_json,
    print_table,
    sizes_of,
)
from catlass_ep._tools.compare.comparison import Comparison
from catlass_ep._tools.compare.results import Effect, spell_error, spell_node

_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="the text to run a decoder on; default: a short sample"
    )
    parser.add_argument(
        "--tokens", type=int, metavar="N", help="how many tokens to use; default: 2048 of --text, or else 512"
    )
    parser.add_argument(
        "--source",
        metavar="MODEL",
        help="the checkpoint that was exported, to also measure what quantization cost",
    )
    parser.add_argument(
        "--against",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="compare with this provider under another option, and not with the CPU provider",
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a report with charts")


def run(arguments: argparse.Namespace) -> int:
    if arguments.html:
        check_writable(arguments.html)
    result = catlass_ep.compare(
        arguments.model,
        arguments.inputs,
        options_of(arguments),
        against=parse_options(arguments.against),
        text=arguments.text,
        tokens=arguments.tokens,
        source=arguments.source,
        sizes=sizes_of(arguments),
    )
    if arguments.html:
        write_text(arguments.html, result.to_html())
        note(f"Wrote {arguments.html}")
    if result.weights_errors and arguments.inputs is None:
        note("The cost of rounded weights depends on the inputs, and these are random; see --inputs.")
    show(result, arguments.json)
    return 0 if result.passed else FAILED_COMPARISON


def show(result: Comparison, as_json: bool) -> None:
    if as_json:
        return print_json(result.to_dict())
    print(f"{result.model} against {result.against}, on {result.inputs}\n")
    if result.nodes:
        _print_nodes(result)
    if result.costliest_nodes:
        _print_rounding(result)
    if result.unjudged:
        _print_unjudged(result)
    if result.kernel_error:
        print_table(
            [f"on {result.kernel_error.tokens} tokens", "KL", "top-1", "perplexity", "expected"],
            (
                [title, f"{d.kl:.3g}", f"{d.top1:.1%}", f"{d.perplexity:.4g}", f"{d.expected_perplexity:.4g}"]
                for title, d in result.divergences().items()
            ),
        )
        print("\nLargest effects on the logits (KL)")
        _print_effects("kernels, by layer", result.kernel_effects)
        _print_effects("quantization, by layer", result.quantization_effects)
        _print_effects("quantization, by matrix", result.matrix_effects[:3])
        print()
    if result.vision and result.vision.nodes:
        print(f"{result.vision.model}, on {result.vision.inputs}\n")
        _print_nodes(result.vision)
    if result.quantization_summary:
        print(f"Are the kernels right?\n  {result.summary}")
        print(f"What did quantization cost?\n  {result.quantization_summary}")
    else:
        print(result.summary)


def _print_nodes(result: Comparison) -> None:
    """Those at fault first, in order, and then those nearest to their tolerance."""
    bad = [node for node in result.nodes if not node.passed]
    good = [node for node in result.nodes if node.passed]
    good.sort(key=lambda node: -node.own_error / max(node.tolerance, 1e-30))
    print_table(
        ["node", "kernel", "compute", "own error", "tolerance", "on exact inputs", "accumulated", ""],
        (
            [
                node.name + (f" in {node.place}" if node.place else ""),
                node.kernel,
                node.compute,
                *map(
                    spell_error,
                    (node.own_error, node.tolerance, node.exact_input_error, node.accumulated_error),
                ),
                "" if node.passed else "AT FAULT",
            ]
            for node in (bad + good)[:_SHOWN]
        ),
    )
    if cleared := [node for node in good if node.verdict]:
        first = cleared[0]
        print(f"The referee cleared {len(cleared)} node(s), such as {spell_node(first)}: {first.verdict}")
    if result.output_errors and not result.kernel_error and not result.weights_errors:
        name, error = max(result.output_errors.items(), key=lambda item: item[1])
        has_other_shape = any(difference.output == name for difference in result.shape_differences)
        distance = "whose shape differs" if has_other_shape else f"off by {spell_error(error)}"
        print(f"The worst of {len(result.output_errors)} output(s) is '{name}', {distance}")
    print()


def _print_rounding(result: Comparison) -> None:
    print_table(
        ["node", "weights", "what rounding costs its result"],
        (
            [node.name, node.weights, spell_error(node.rounding_error)]
            for node in result.costliest_nodes[:_SHOWN]
        ),
    )
    print()


def _print_unjudged(result: Comparison) -> None:
    print_table(
        ["not judged", "reason"], ([spell_node(node), node.reason] for node in result.unjudged[:_SHOWN])
    )
    if len(result.unjudged) > _SHOWN:
        print(f"and {len(result.unjudged) - _SHOWN} more, which --json and --html list")
    print()


def _print_effects(title: str, effects: list[Effect]) -> None:
    cells = [
        f"{effect.layer} {effect.projection}".strip() + f" ({spell_error(effect.kl)})" for effect in effects
    ]
    if cells:
        print(f"  {title + ':':<25}{', '.join(cells[:_SHOWN])}")
