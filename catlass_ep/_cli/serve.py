"""Serve a model over HTTP, with the API of OpenAI."""

import argparse
import gc
import json
import os
import socket
import sys
from pathlib import Path

from catlass_ep._base.errors import InputError, check_count
from catlass_ep._base.progress import note
from catlass_ep._cli.shared import add_count, add_draft_argument, add_option_arguments, options_of
from catlass_ep._encoder import open_encoder
from catlass_ep._engine.engine import BATCH_SIZE, PREFIX_MB
from catlass_ep._opening import open_engine
from catlass_ep._serve.models import EmbeddingModel, LanguageModel, Models

_KEY = "CATLASS_EP_API_KEY"
_QUEUE = 64
_LAST_PORT = 65535
# While a worker parses or encodes a large body, the event loop and the engine wait this long each time that
# they need the GIL. Python's default is 5 ms.
_GIL_SWITCH_SECONDS = 0.001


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
    add_count(parser, "--batch-size", BATCH_SIZE, "answers at once")
    add_count(parser, "--queue", _QUEUE, "further requests that may wait")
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
    # Import the server late, so that the other commands start faster.
    from catlass_ep._serve.app import make_app
    from catlass_ep._serve.connections import run_server
    from catlass_ep._serve.guard import is_loopback

    keys = _keys()
    host = arguments.host
    if not (arguments.model or arguments.encoder):
        raise InputError("there is nothing to serve: give a model, or --encoder")
    if arguments.draft and not arguments.model:
        raise InputError("--draft guesses for a language model, but none is given")
    if not keys and not is_loopback(host):
        raise InputError(f"--host {host} lets other machines in, so it needs a key in ${_KEY}")
    if not 0 <= arguments.port <= _LAST_PORT:
        raise InputError(f"--port is {arguments.port}, but must be from 0 to {_LAST_PORT}")
    capacity = check_count("--batch-size", arguments.batch_size) + check_count("--queue", arguments.queue, 0)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Bind the port before opening the models, so that a busy port is reported before a long export.
    with socket.create_server((host, arguments.port), family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = make_app(_open_models(arguments), capacity, keys, [host, *arguments.allow_host])
        url_host = f"[{host}]" if family == socket.AF_INET6 else host
        url = f"http://{url_host}:{listener.getsockname()[1]}/v1"
        print(json.dumps({"url": url}) if arguments.json else f"Serving at {url}", flush=True)
        # A full collection would otherwise stop all answers while it walks the imported modules.
        gc.freeze()
        sys.setswitchinterval(_GIL_SWITCH_SECONDS)
        run_server(app, listener)
    return 0


def _keys() -> list[str]:
    listed = os.environ.get(_KEY, "")
    keys = [key.strip() for key in listed.split(",")] if listed else []
    if not all(keys):
        raise InputError(f"${_KEY} has an empty key; it must be one key, or several with commas between them")
    return keys


def _open_models(arguments: argparse.Namespace) -> Models:
    options = options_of(arguments)
    language = embedding = None
    if arguments.model:
        sizes = {name: getattr(arguments, name) for name in ("batch_size", "pool_tokens", "prefix_mb")}
        engine = open_engine(arguments.model, options, draft=arguments.draft, **sizes)
        language = LanguageModel(_name(arguments.model), engine)
        language.warm_up()
        if not engine.is_paged:
            note("This model answers one request at a time; a new export of ours answers many at once.")
    if arguments.encoder:
        embedding = EmbeddingModel(_name(arguments.encoder), open_encoder(arguments.encoder, options))
        if not embedding.runner.gives_embeddings:
            raise InputError(
                f"--encoder needs an embedding model, but {arguments.encoder} scores pairs of texts"
            )
    return Models(language, embedding)


def _name(model: str) -> str:
    """The model's name for clients. A folder gives only its last component, to keep its path private."""
    return Path(model).resolve().name if os.path.exists(model) else model
