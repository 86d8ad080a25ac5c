"""Counts the tasks that four agent clients solve with SmolLM3-3B, behind our server and behind llama.cpp's.

agent_clients.py has the tasks. Exits with 1 if a client solves none with our server, with an output type or
without one.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import prepare
from servers import llama_server, our_server

from catlass_ep._base.progress import note
from catlass_ep._cli.shared import print_table
from catlass_ep._provider.machine import cpu_name

MODEL = "HuggingFaceTB/SmolLM3-3B"
PACKAGES = ("openai", "langchain", "langchain-openai", "pydantic-ai-slim[openai]", "openai-agents")
TASKS = 20
TOKENS_FOR_TASK = 3072


def clients_python() -> Path:
    """The clients pin packages of their own, so they get a venv."""
    venv = prepare.WORK / "agent-clients"
    if not (venv / ".ready").exists():
        prepare.run(sys.executable, "-m", "venv", venv)
        prepare.run(venv / "bin" / "pip", "install", *PACKAGES)
        (venv / ".ready").touch()
    return venv / "bin" / "python"


def outcomes(url: str, reasons: bool) -> list[dict[str, Any]]:
    command = [str(clients_python()), str(Path(__file__).with_name("agent_clients.py")), url]
    if not reasons:
        command.append("--no-reasoning")
    start = time.perf_counter()
    lines = subprocess.check_output(command, text=True).splitlines()
    found = [json.loads(line) for line in lines]
    note(f"{len(found)} tasks took {time.perf_counter() - start:.0f} s")
    for outcome in found:
        if not outcome["solved"]:
            note(f"Not solved: {outcome}")
    return found


def solved(found: list[dict[str, Any]], client: str, is_typed: bool) -> list[bool]:
    return [
        outcome["solved"] for outcome in found if (outcome["client"], outcome["typed"]) == (client, is_typed)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no-reasoning", action="store_true")
    parser.add_argument("--export", type=Path, help="default: w8a8, rounded to nearest")
    parser.add_argument("--gguf", type=Path, help="default: Q8_0")
    parser.add_argument("--llama-server", type=Path, help="default: built for this CPU")
    arguments = parser.parse_args()
    reasons = not arguments.no_reasoning
    with our_server(
        arguments.export or prepare.our_export(MODEL, prepare.WORK, "w8a8"), arguments.threads
    ) as url:
        ours = outcomes(url, reasons)
    gguf = arguments.gguf or prepare.gguf(MODEL, prepare.WORK, "Q8_0")
    flags = f"--jinja -np {TASKS} -c {TASKS * TOKENS_FOR_TASK}".split()
    with llama_server(gguf, arguments.threads, *flags, program=arguments.llama_server) as url:
        theirs = outcomes(url, reasons)
    groups = sorted({(outcome["client"], outcome["typed"]) for outcome in ours})
    rows = []
    for client, is_typed in groups:
        counts = (solved(found, client, is_typed) for found in (ours, theirs))
        rows.append(
            [client, "yes" if is_typed else "no", *(f"{sum(count)} of {len(count)}" for count in counts)]
        )
    rows.append(
        ["all", "", *(f"{sum(x['solved'] for x in found)} of {len(found)}" for found in (ours, theirs))]
    )
    print(f"{MODEL}; {cpu_name()}; {arguments.threads} threads; {'with' if reasons else 'no'} reasoning\n")
    print_table(["client", "output type", "ours", "llama.cpp"], rows)
    return int(not all(any(solved(ours, *group)) for group in groups))


if __name__ == "__main__":
    sys.exit(main())
