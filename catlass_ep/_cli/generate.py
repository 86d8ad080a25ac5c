"""Answer a prompt, a file of prompts, or the turns of a chat."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from catlass_ep._adapters import open_adapter
from catlass_ep._base.errors import InputError
from catlass_ep._base.files import MAX_TEXT_BYTES, text_from
from catlass_ep._base.progress import note
from catlass_ep._cli.answer_flags import add_answer_arguments, sampling_of, template_choice_of
from catlass_ep._cli.recipe_flags import add_recipe_arguments, recipe_of
from catlass_ep._cli.shared import (
    BAD_INPUT,
    add_draft_argument,
    add_option_arguments,
    add_prompt_cache_arguments,
    options_of,
    print_json,
)
from catlass_ep._engine.chat import Turn
from catlass_ep._engine.engine import BATCH_SIZE, Engine
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.request import Piece, Request
from catlass_ep._model.folder import is_graph_file, is_hub_id
from catlass_ep._opening import open_engine
from catlass_ep._tools.batch.run import run_job
from catlass_ep._tools.batch.worker import Job
from catlass_ep._tools.chat import Chat
from catlass_ep._tools.questions import encode_question
from catlass_ep._tools.timing import TimedTokens

_DEFAULTS = {"max_new_tokens": 256}
# The keys of a job's results are made from these settings even if no flag gives them. Keep them as they are.
_JOB_DEFAULTS = {"ignore_eos": False, "stop": (), **dict.fromkeys(["temperature", "top_k", "top_p", "seed"])}
_JOB_FLAGS = ("output", "batch_size", "ray")
_RESET = "/reset"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="an exported folder; a GGUF file, also as owner/name:TYPE on the hub; or a hub id, which is "
        "exported once into a cache",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("-p", "--prompt", help="the prompt; by default it is read from standard input")
    source.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="answer many prompts: plain lines, JSON Lines, a JSON array, or CSV with a column named prompt",
    )
    source.add_argument("--chat", action="store_true", help="answer each line of standard input as a turn")
    parser.add_argument(
        "--image",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="an image that the prompt, or a chat's first turn, asks about; may be repeated",
    )
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--no-chat-template", action="store_true", help="continue the prompt as plain text")
    parser.add_argument(
        "--pool-tokens",
        type=int,
        metavar="N",
        help="the tokens that the KV cache holds; default: a quarter of the memory",
    )
    parser.add_argument("--adapter", help="the folder or hub id of a LoRA adapter that PEFT saved")
    add_prompt_cache_arguments(parser)
    add_draft_argument(parser)
    add_option_arguments(parser)
    add_recipe_arguments(parser)
    add_answer_arguments(parser, "By default, an answer is greedy and has at most 256 tokens.")
    job = parser.add_argument_group("with --prompts")
    job.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="add the results here, resuming an earlier job; default: stdout",
    )
    job.add_argument("--batch-size", type=int, metavar="N", help=f"prompts at once; default: {BATCH_SIZE}")
    job.add_argument(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="run on a Ray cluster; default: $RAY_ADDRESS, or a local one",
    )


def run(arguments: argparse.Namespace) -> int:
    settings = _DEFAULTS | sampling_of(arguments)
    if arguments.no_chat_template and (arguments.chat_template or arguments.thinking is not None):
        raise InputError("--no-chat-template cannot go with --chat-template, --thinking or --no-thinking")
    if arguments.prompts and (arguments.speculate is not None or arguments.draft):
        raise InputError(f"{'--draft' if arguments.draft else '--speculate'} cannot go with --prompts")
    if arguments.image and arguments.prompts:
        raise InputError("--image cannot go with --prompts; give each prompt a field named image")
    if arguments.image and arguments.no_chat_template:
        raise InputError("--image needs the chat template, so it cannot go with --no-chat-template")
    for image in arguments.image:
        # A model may take minutes to export.
        if not image.expanduser().exists():
            raise InputError(f"there is no image {image}")
    if arguments.prompts:
        return _run_job(arguments, settings)
    for flag in _JOB_FLAGS:
        if getattr(arguments, flag) is not None:
            raise InputError(f"--{flag.replace('_', '-')} serves only a job with --prompts")
    params = SamplingParams.from_settings("generate", settings)
    if arguments.chat:
        return _run_chat(arguments, params)
    text = _read_prompt() if arguments.prompt is None else arguments.prompt
    engine = _open(arguments)
    uses_template = not arguments.no_chat_template
    prompt, inputs = encode_question(engine, text, arguments.image, arguments.system, uses_template, Path())
    # Without an owner, no time goes to keeping the cache for later prompts.
    owner = None if arguments.prompt_cache is None else ""
    adapter = open_adapter(engine, arguments.adapter)
    request = engine.request(prompt, params, text=True, owner=owner, adapter=adapter, inputs=inputs)
    _show(engine, request, lambda piece: (piece.text, ""), arguments)
    return 0


def _open(arguments: argparse.Namespace) -> Engine:
    template = template_choice_of(arguments)
    engine = open_engine(
        arguments.model,
        options_of(arguments),
        batch_size=1,
        pool_tokens=arguments.pool_tokens,
        draft=arguments.draft,
        recipe=recipe_of(arguments, [arguments.model]),
        prompt_cache=arguments.prompt_cache,
        prompt_cache_mb=arguments.prompt_cache_mb,
    )
    engine.tokenizer.choose_template(template)
    return engine


def _run_job(arguments: argparse.Namespace, settings: dict[str, Any]) -> int:
    is_remote = not is_graph_file(arguments.model) and is_hub_id(arguments.model)
    # A Ray actor has another working folder.
    model = {
        "folder_or_hub_id": arguments.model if is_remote else str(Path(arguments.model).absolute()),
        "prompt_cache": arguments.prompt_cache and str(Path(arguments.prompt_cache).absolute()),
        "prompt_cache_mb": arguments.prompt_cache_mb,
        "options": options_of(arguments),
        "batch_size": BATCH_SIZE if arguments.batch_size is None else arguments.batch_size,
        "pool_tokens": arguments.pool_tokens,
        "recipe": recipe_of(arguments, [arguments.model]),
    }
    settings = _JOB_DEFAULTS | settings | {"system": arguments.system}
    adapter = arguments.adapter
    if adapter and Path(adapter).is_dir():
        adapter = str(Path(adapter).absolute())
    template = template_choice_of(arguments)
    job = Job(
        model,
        settings,
        not arguments.no_chat_template,
        template,
        adapter,
        arguments.prompts.absolute().parent,
    )
    return BAD_INPUT if run_job(job, arguments.prompts, arguments.output, arguments.ray) else 0


def _run_chat(arguments: argparse.Namespace, params: SamplingParams) -> int:
    if arguments.no_chat_template:
        raise InputError("--chat needs the chat template, so it cannot go with --no-chat-template")
    engine = _open(arguments)
    status = 0
    chat = Chat(engine, arguments.system, params, open_adapter(engine, arguments.adapter), arguments.image)
    for text in _turns():
        if text.strip() == _RESET:
            chat.reset()
            continue
        try:
            turn = chat.ask(text)
        except InputError as error:
            note(f"catlass-ep: {error}; {_RESET} starts a new conversation")
            status = BAD_INPUT
        else:
            _show(engine, turn.request, partial(_text_and_reasoning, turn), arguments)
            chat.record(turn)
    return status


def _text_and_reasoning(turn: Turn, piece: Piece) -> tuple[str, str]:
    delta = turn.add(piece)
    return delta.text, delta.reasoning


def _turns() -> Iterator[str]:
    if sys.stdin is None:
        raise InputError("--chat reads standard input, which is closed")
    if sys.stdin.isatty():
        note(f"{_RESET} starts a new conversation, and Ctrl-D ends.")
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline(MAX_TEXT_BYTES)):
            return
        if b"\0" in line or len(line) == MAX_TEXT_BYTES:
            raise InputError(f"--chat needs lines of UTF-8, each below {MAX_TEXT_BYTES >> 20} MiB")
        if text := line.decode("utf-8-sig", "surrogateescape").rstrip():
            yield text


def _show(
    engine: Engine, request: Request, read: Callable[[Piece], tuple[str, str]], arguments: argparse.Namespace
) -> None:
    """Prints the answer as it comes, and then its rates. ``read`` gives a piece's text and its reasoning."""
    texts: list[str] = []
    thoughts: list[str] = []

    def printed() -> Iterator[int]:
        for _, piece in engine.follow([request]):
            text, reasoning = read(piece)
            if not arguments.json:
                ends_reasoning = bool(text and not texts and any(thoughts))
                print(reasoning, end="\n" * ends_reasoning, file=sys.stderr, flush=True)
                print(text, end="", flush=True)
            if text:
                texts.append(text)
            thoughts.append(reasoning)
            if piece.token is not None:
                yield piece.token

    tokens = TimedTokens(printed())
    length = len(request.prompt)
    prefill = tokens.prefill_rate(length - request.reused)
    decode = tokens.decode_rate()
    rates = {"prefill_tokens_per_s": prefill, "decode_tokens_per_s": decode}
    result = {"text": "".join(texts), "prompt_tokens": length, "token_ids": tokens.ids, **rates}
    if not arguments.json:
        print(flush=True)
    elif arguments.chat:
        of_turn = {"cached_tokens": request.reused, "reasoning": "".join(thoughts).strip()}
        print(json.dumps(result | of_turn), flush=True)
    else:
        print_json(result)
    cached = f", after {request.reused} in the cache" * bool(request.reused)
    note(
        f"prompt: {_rate(length - request.reused, prefill)}{cached}; answer: {_rate(len(tokens.ids), decode)}"
    )
    if length + len(tokens.ids) > engine.longest:
        full = "context" if engine.longest == engine.folder.context else "KV cache"
        note(f"The answer ends here because the {full} of {engine.longest} tokens is full.")
    elif len(tokens.ids) == request.params.max_new_tokens:
        note(f"The answer reached --max-new-tokens {len(tokens.ids)}.")


def _rate(count: int, rate: float | None) -> str:
    return f"{count} tokens" + (f" at {rate:.1f} tokens/s" if rate else "")


def _read_prompt() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("there is no prompt: give --prompt, or pipe text in")
    text = text_from(sys.stdin.buffer, "standard input").rstrip("\n")
    if not text:
        raise InputError("there is no prompt: standard input is empty, and --prompt was not given")
    return text
