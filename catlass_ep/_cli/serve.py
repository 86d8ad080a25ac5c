"""Serve a model over HTTP, with the API of OpenAI."""

import argparse
import json
import os
import socket
from pathlib import Path

from catlass_ep._base.errors import InputError, check_count
from catlass_ep._base.progress import note
from catlass_ep._cli.shared import add_draft_argument, add_option_arguments, options_of
from catlass_ep._encoder import Encoder
from catlass_ep._engine.engine import BATCH_SIZE, PREFIX_MB
from catlass_ep._opening import open_engine

_KEY = "CATLASS_EP_API_KEY"
_QUEUE, _DRAIN_SECONDS, _LAST_PORT = 64, 60, 65535


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a language model: an exported folder, or a hub id")
    parser.add_argument("--encoder", metavar="MODEL", help="an embedding model, for /v1/embeddings")
    parser.add_argument(
        "--host", default="127.0.0.1", help=f"default: 127.0.0.1; any other machine's access needs ${_KEY}"
    )
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; 0 takes a free one")
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="a name under which clients reach the server; may be repeated",
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        default=BATCH_SIZE,
        metavar="N",
        help=f"answers at once; default: {BATCH_SIZE}",
    )
    parser.add_argument(
        "--queue",
        type=int,
        default=_QUEUE,
        metavar="N",
        help=f"further requests that may wait; default: {_QUEUE}",
    )
    parser.add_argument("--pool-tokens", type=int, metavar="N", help="as for generate")
    parser.add_argument(
        "--prefix-mb",
        type=int,
        default=PREFIX_MB,
        metavar="MB",
        help=f"the memory for earlier prompts, which later ones reuse; default: {PREFIX_MB}",
    )
    add_draft_argument(parser)
    add_option_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    # Imported here, since the other commands would start more slowly.
    import uvicorn

    from catlass_ep._serve.app import Models, make_app
    from catlass_ep._serve.guard import is_loopback

    key, host, model = os.environ.get(_KEY, ""), arguments.host, arguments.model
    if not (model or arguments.encoder):
        raise InputError("there is nothing to serve: give a model, or --encoder")
    if arguments.draft and not model:
        raise InputError("--draft guesses for a language model, but none is given")
    if not key and not is_loopback(host):
        raise InputError(f"--host {host} lets other machines in, so it needs a key in ${_KEY}")
    if not 0 <= arguments.port <= _LAST_PORT:
        raise InputError(f"--port is {arguments.port}, but must be from 0 to {_LAST_PORT}")
    capacity = check_count("--batch-size", arguments.batch_size) + check_count("--queue", arguments.queue, 0)
    family, options = socket.AF_INET6 if ":" in host else socket.AF_INET, options_of(arguments)
    # First, so that a port that is taken is refused before a long export.
    with socket.create_server((host, arguments.port), family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        engine = None
        if model:
            sizes = {name: getattr(arguments, name) for name in ("batch_size", "pool_tokens", "prefix_mb")}
            engine = open_engine(model, options, draft=arguments.draft, **sizes)
            # A model without a tokenizer is refused now, and not at each request.
            engine.tokenizer.encode("", False)
            if not engine.is_paged:
                note("This model answers one request at a time; a new export of ours answers many at once.")
        encoder = Encoder(arguments.encoder, options) if arguments.encoder else None
        app = make_app(
            Models(engine, _name(model), encoder, _name(arguments.encoder)),
            capacity,
            key,
            [host, *arguments.allow_host],
        )
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        print(json.dumps({"url": url}) if arguments.json else f"Serving at {url}", flush=True)
        config = uvicorn.Config(
            app, log_level="error", access_log=False, ws="none", timeout_graceful_shutdown=_DRAIN_SECONDS
        )
        uvicorn.Server(config).run([listener])
    return 0


def _name(model: str | None) -> str:
    """Clients need not learn where a folder lies."""
    return Path(model).resolve().name if model and os.path.exists(model) else model or ""
