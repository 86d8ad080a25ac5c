"""Builds a server's app in the test's own process, and calls it without a socket."""

import asyncio
import json

from fuzz.server import call

from catlass_ep._cli.main import _parser
from catlass_ep._cli.served_models import open_catalog


def catalog_for(*arguments):
    return open_catalog(_parser().parse_args(["serve", *map(str, arguments), "--threads=1"]))


def ask(app, path, **body):
    status, text = asyncio.run(call(app, path, json.dumps(body).encode()))
    return status, json.loads(text)


def loaded(app):
    models = json.loads(asyncio.run(call(app, "models"))[1])["data"]
    return [model["id"] for model in models if model["loaded"]]
