"""Starts our server and llama.cpp's on loopback. Each yields its URL once it is ready."""

import contextlib
import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import openai
import prepare


@contextlib.contextmanager
def our_server(model: Path, threads: int, *flags: str) -> Iterator[str]:
    command = [sys.executable, "-m", "catlass_ep", "serve", str(model), "--port=0", "--json"]
    with subprocess.Popen([*command, f"--threads={threads}", *flags], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            yield json.loads(server.stdout.readline())["url"]
        finally:
            server.terminate()


@contextlib.contextmanager
def llama_server(model: Path, threads: int, *flags: str, program: Path | None = None) -> Iterator[str]:
    """Without a ``program``, llama.cpp is built for this CPU."""
    program = program or prepare.llama_program(prepare.WORK, "llama-server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    usual = f"--host 127.0.0.1 --port {port} -t {threads} --log-disable".split()
    url = f"http://127.0.0.1:{port}/v1"
    with subprocess.Popen([program, "-m", model, *usual, *flags]) as server:
        try:
            # The client's retries wait for the server to load.
            client = openai.OpenAI(base_url=url, api_key="none", max_retries=20)
            client.completions.create(model="", prompt="a", max_tokens=1)
            yield url
        finally:
            server.terminate()
