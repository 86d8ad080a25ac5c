"""Times what other clients wait beside one heavy request: /health, a first token, and a short embedding.

Each is asked for again and again, for its median and longest wait. Exits with 1 if /health misses its target.
"""

import argparse
import contextlib
import http.client
import json
import socket
import statistics
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import prepare
from servers import our_server

from catlass_ep._cli.shared import print_table
from catlass_ep._provider.machine import cpu_name

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
HEALTH_SECONDS = 0.5
PAUSE_SECONDS = 0.05
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
PROBES = [
    ("/health", None),
    (COMPLETIONS, b'{"prompt": "Once upon a", "max_tokens": 1}'),
    (EMBEDDINGS, b'{"input": "a short text"}'),
]


def heavy_requests() -> dict[str, tuple[str, dict[str, Any]]]:
    def said(text: str) -> list[dict[str, str]]:
        return [{"role": "user", "content": text}]

    tokens = list(range(1000, 5000))
    scoring = {"echo": True, "logprobs": 20, "max_tokens": 1}
    long_answers = {"messages": said("Tell a story."), "max_tokens": 500, "ignore_eos": True}
    properties = {f"field_{number}": {"type": "string"} for number in range(550)}
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "object", "properties": properties}}}
    return {
        "nothing heavy": (EMBEDDINGS, {"input": "a"}),
        "7 MB to embed, as one text": (EMBEDDINGS, {"input": "word " * 1_400_000}),
        "7 MB to embed, as 2,000 texts": (EMBEDDINGS, {"input": ["word " * 700] * 2000}),
        "4,000 tokens, echo, logprobs 20, n 128": (COMPLETIONS, {"prompt": tokens, "n": 128, **scoring}),
        "7 MB as one message": (CHAT, {"messages": said("word " * 1_400_000)}),
        "30,000 messages": (CHAT, {"messages": said("word") * 30_000}),
        "8 MB of empty lists": (COMPLETIONS, {"prompt": [[]] * 2_000_000}),
        "4 MB to embed": (EMBEDDINGS, {"input": ["understanding " * 139] * 2048}),
        "2,048 short texts to embed, as floats": (EMBEDDINGS, {"input": ["word"] * 2048}),
        "4,000 tokens, echo, logprobs 20, n 23": (COMPLETIONS, {"prompt": tokens, "n": 23, **scoring}),
        "128 prompts of 8,000 tokens": (COMPLETIONS, {"prompt": [tokens * 2] * 128}),
        "n 32": (CHAT, {"n": 32, **long_answers}),
        "n 128, top_logprobs 20": (CHAT, {"n": 128, "logprobs": True, "top_logprobs": 20, **long_answers}),
        "a schema of 550 properties, n 32": (
            CHAT,
            {"messages": said("Hi"), "n": 32, "response_format": schema},
        ),
    }


def ask(connection: http.client.HTTPConnection, path: str, body: bytes | None) -> tuple[int, float]:
    """The status, and the seconds until the reply's end."""
    start = time.perf_counter()
    connection.request("GET" if body is None else "POST", path, body)
    response = connection.getresponse()
    response.read()
    return response.status, time.perf_counter() - start


def waits_of(address: str, path: str, body: bytes | None, heavy: Future[Any]) -> list[float]:
    waits: list[float] = []
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        while not (waits and heavy.done()):
            status, seconds = ask(connection, path, body)
            assert status == http.HTTPStatus.OK, (path, status)
            waits.append(seconds)
            time.sleep(PAUSE_SECONDS)
    return waits


def beside(address: str, path: str, body: bytes, seconds: float) -> tuple[str, list[list[float]]]:
    """What became of the heavy request, whose client waits ``seconds``, and each probe's waits."""
    with contextlib.closing(http.client.HTTPConnection(address)) as connection, ThreadPoolExecutor() as pool:
        heavy = pool.submit(ask, connection, path, body)
        probes = [pool.submit(waits_of, address, *probe, heavy) for probe in PROBES]
        if wait([heavy], seconds).done:
            outcome = "{} in {:.2f} s".format(*heavy.result())
        else:
            outcome = f"runs; left after {seconds:g} s"
            connection.sock.shutdown(socket.SHUT_RDWR)
        return outcome, [probe.result() for probe in probes]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help=f"an export; default: one of {prepare.SMOLLM_SMALL}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=6, help="how long a heavy request may run")
    arguments = parser.parse_args()
    folder = arguments.model or prepare.our_export(prepare.SMOLLM_SMALL, prepare.WORK, "rotated")
    rows = []
    met = True
    with our_server(folder, arguments.threads, "--encoder", ENCODER) as url:
        for name, (path, body) in heavy_requests().items():
            outcome, waits = beside(urlsplit(url).netloc, path, json.dumps(body).encode(), arguments.seconds)
            rows.append([name, outcome, *(f"{statistics.median(x):.2f} / {max(x):.2f}" for x in waits)])
            met &= max(waits[0]) <= HEALTH_SECONDS
    print(f"{folder}; {cpu_name()}; {arguments.threads} threads; median / longest wait in seconds\n")
    print_table(["beside", "its reply", "/health", "first token", "embedding"], rows)
    print(f"\n/health within {HEALTH_SECONDS} s: {'met' if met else 'MISSED'}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
