"""Time a model's prefill and decode on this provider."""

import argparse

from catlass_ep._base.errors import InputError, check_count
from catlass_ep._base.progress import track
from catlass_ep._cli.shared import add_count, add_option_arguments, options_of, print_json, print_table
from catlass_ep._engine.params import SamplingParams
from catlass_ep._opening import open_engine
from catlass_ep._provider.machine import cpu_name
from catlass_ep._provider.session import node_records
from catlass_ep._tools.timing import TimedTokens, random_prompt, summarize, timed_answer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an exported folder, a GGUF file, or a hub id")
    add_count(parser, "--prefill", 512, "tokens to prefill")
    add_count(parser, "--decode", 128, "tokens to decode")
    add_count(parser, "--context", 16, "tokens before decoding")
    add_count(parser, "--repeats", 5, "runs after a warm-up")
    add_option_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    prefill, decode, context, repeats = (
        check_count(f"--{name}", getattr(arguments, name))
        for name in ("prefill", "decode", "context", "repeats")
    )
    engine = open_engine(arguments.model, options_of(arguments))
    if (longest := max(prefill, context + decode)) > engine.folder.context:
        raise InputError(
            f"the benchmark needs {longest} tokens, but the model's context holds {engine.folder.context}"
        )

    def timed(prompt_tokens: int, new_tokens: int) -> TimedTokens:
        prompt = random_prompt(prompt_tokens, engine.folder.vocabulary)
        return timed_answer(engine, prompt, SamplingParams(new_tokens, ignore_eos=True, speculate=False))

    rounds = [
        (timed(prefill, 1).prefill_rate(prefill), timed(context, decode + 1).decode_rate())
        for _ in track(range(repeats + 1), "Timing")
    ]
    prefill_rates, decode_rates = (summarize(rates) for rates in zip(*rounds[1:], strict=True))
    session = engine.session
    machine = {
        "cpu": cpu_name(),
        "isa": next((node.isa for node in node_records(session) if node.kernel), "none of our kernels"),
        "threads": session.get_session_options().intra_op_num_threads,
    }
    if arguments.json:
        sizes = {"prefill_tokens": prefill, "decode_tokens": decode, "context_tokens": context}
        print_json(
            {**machine, **sizes, "prefill_tokens_per_s": prefill_rates, "decode_tokens_per_s": decode_rates}
        )
        return 0
    print("{cpu}, {isa}, {threads} threads".format(**machine))
    results = {f"prefill {prefill}": prefill_rates, f"decode {decode} after {context}": decode_rates}
    print_table(
        ["tokens/s", "median", "min", "max"],
        ([name, *(f"{rate:.1f}" for rate in rates.values())] for name, rates in results.items()),
    )
    return 0
