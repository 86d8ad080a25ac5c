"""Serve models over HTTP, with the APIs of OpenAI and Anthropic."""

import argparse
import gc
import json
import os
import socket
import sys

from catlass_ep._base.errors import InputError, check_count
from catlass_ep._cli.served_models import add_model_arguments, open_catalog
from catlass_ep._cli.shared import add_count

_KEY = "CATLASS_EP_API_KEY"
_QUEUE = 64
_LAST_PORT = 65535
# While a worker parses or encodes a large body, the event loop and the engine wait this long each time that
# they need the GIL. Python's default is 5 ms.
_GIL_SWITCH_SECONDS = 0.001


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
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
    add_count(parser, "--queue", _QUEUE, "further requests that may wait")


def run(arguments: argparse.Namespace) -> int:
    # Import the server late, so that the other commands start faster.
    from catlass_ep._serve.app import make_app
    from catlass_ep._serve.connections import run_server
    from catlass_ep._serve.guard import is_loopback

    keys = _keys()
    host = arguments.host
    if not keys and not is_loopback(host):
        raise InputError(f"--host {host} lets other machines in, so it needs a key in ${_KEY}")
    if not 0 <= arguments.port <= _LAST_PORT:
        raise InputError(f"--port is {arguments.port}, but must be from 0 to {_LAST_PORT}")
    capacity = check_count("--batch-size", arguments.batch_size) + check_count("--queue", arguments.queue, 0)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # Bind the port before opening the models, so that a busy port is reported before a long export.
    with socket.create_server((host, arguments.port), family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = make_app(open_catalog(arguments), capacity, keys, [host, *arguments.allow_host])
        url_host = f"[{host}]" if family == socket.AF_INET6 else host
        root = f"http://{url_host}:{listener.getsockname()[1]}"
        greeting = f"Serving at {root}/v1\nTo try a model, open {root} in a browser."
        print(json.dumps({"url": f"{root}/v1"}) if arguments.json else greeting, flush=True)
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
