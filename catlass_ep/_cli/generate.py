"""Answer a prompt."""

import argparse
import sys

from catlass_ep import LLM
from catlass_ep._cli.shared import add_option_arguments, options_of, print_json
from catlass_ep._errors import InputError
from catlass_ep._progress import note
from catlass_ep._timing import TimedTokens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an exported folder, or a hub id, which is exported once into a cache")
    parser.add_argument("-p", "--prompt", help="default: read UTF-8 text from standard input")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--no-chat-template", action="store_true", help="continue the prompt as plain text")
    parser.add_argument("-n", "--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end before this text")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the model's stop tokens")
    parser.add_argument("--temperature", type=float, help="sample at this temperature; default: greedy")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument(
        "--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P"
    )
    parser.add_argument("--seed", type=int, help="makes sampling repeat")
    add_option_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    text = _read_prompt() if arguments.prompt is None else arguments.prompt
    llm = LLM(arguments.model, options_of(arguments))
    prompt = llm._encode(text, not arguments.no_chat_template, arguments.system)
    sampling = {key: getattr(arguments, key) for key in ("temperature", "top_k", "top_p", "seed")}
    tokens = TimedTokens(llm.stream(prompt, arguments.max_new_tokens, arguments.ignore_eos, **sampling))
    answer = ""
    for piece in llm._text(prompt, tokens, arguments.stop):
        answer += piece
        if not arguments.json:
            print(piece, end="", flush=True)
    prefill, decode = tokens.prefill_rate(len(prompt)), tokens.decode_rate()
    if arguments.json:
        rates = {"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}
        print_json({"text": answer, "prompt_tokens": len(prompt), "token_ids": tokens.ids, **rates})
    else:
        print(flush=True)
    note(f"prompt: {_rate(len(prompt), prefill)}; answer: {_rate(len(tokens.ids), decode)}")
    if len(prompt) + len(tokens.ids) > llm._folder.context:
        note(f"The answer ends here because the context of {llm._folder.context} tokens is full.")
    elif len(tokens.ids) == arguments.max_new_tokens:
        note(f"The answer reached --max-new-tokens {arguments.max_new_tokens}.")
    return 0


def _rate(count: int, rate: float | None) -> str:
    return f"{count} tokens" + (f" at {rate:.1f} tokens/s" if rate else "")


def _read_prompt() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("there is no prompt: give --prompt, or pipe text in")
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8: {error}") from None
    if not text:
        raise InputError("there is no prompt: standard input is empty, and --prompt was not given")
    return text
