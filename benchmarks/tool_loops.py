"""Counts the tasks that five agent clients solve with SmolLM3-3B, behind our server and behind llama.cpp's.

agent_clients.py has the tasks. Exits with 1 if a client solves none with our server.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import prepare
from servers import llama_server, our_server

from catlass_ep._base.progress import note
from catlass_ep._cli.shared import print_table
from catlass_ep._provider.machine import cpu_name

MODEL = "HuggingFaceTB/SmolLM3-3B"
PACKAGES = (
    "anthropic",
    "openai",
    "langchain",
    "langchain-openai",
    "pydantic-ai-slim[openai]",
    "openai-agents",
)
CLIENTS = 5
TOKENS_FOR_TASK = 4096

Outcome = dict[str, Any]


def clients_python(work: Path) -> Path:
    """The clients pin packages of their own, so they get a venv."""
    venv = work / "agent-clients"
    ready = venv / ".ready"
    if not (ready.exists() and ready.read_text() == " ".join(PACKAGES)):
        prepare.run(sys.executable, "-m", "venv", venv)
        prepare.run(venv / "bin" / "pip", "install", *PACKAGES)
        ready.write_text(" ".join(PACKAGES))
    return venv / "bin" / "python"


def outcomes(url: str, arguments: argparse.Namespace) -> list[Outcome]:
    script = Path(__file__).with_name("agent_clients.py")
    command = [str(clients_python(arguments.work)), str(script), url, f"--tasks={arguments.tasks}"]
    found = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as clients:
        for line in clients.stdout or ():
            note(line.strip())
            found.append(json.loads(line))
    if clients.returncode:
        raise subprocess.CalledProcessError(clients.returncode, command)
    return found


def with_our_server(arguments: argparse.Namespace) -> list[Outcome]:
    export = arguments.export or prepare.our_export(MODEL, arguments.work, "w8a8")
    flags = ["--no-thinking"] if arguments.no_reasoning else []
    with our_server(export, arguments.threads, *flags) as url:
        return outcomes(url, arguments)


def with_llama_cpp(arguments: argparse.Namespace) -> list[Outcome]:
    gguf = arguments.gguf or prepare.gguf(MODEL, arguments.work, "Q8_0")
    program = arguments.llama_server or prepare.llama_program(arguments.work, "llama-server")
    at_once = CLIENTS * arguments.tasks
    flags = f"--jinja -np {at_once} -c {at_once * TOKENS_FOR_TASK}".split()
    if arguments.no_reasoning:
        flags += ["--chat-template-kwargs", json.dumps({"enable_thinking": False})]
    with llama_server(gguf, arguments.threads, *flags, program=program) as url:
        return outcomes(url, arguments)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tasks", type=int, choices=(1, 2, 3), default=3, help="for each client")
    parser.add_argument("--no-reasoning", action="store_true")
    parser.add_argument("--only-ours", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--work", type=Path, default=prepare.WORK, help="where the files are kept")
    parser.add_argument("--export", type=Path, help="default: w8a8, rounded to nearest")
    parser.add_argument("--gguf", type=Path, help="default: Q8_0")
    parser.add_argument("--llama-server", type=Path, help="default: built for this CPU")
    arguments = parser.parse_args()
    results = {"ours": with_our_server(arguments)}
    if not arguments.only_ours:
        results["llama.cpp"] = with_llama_cpp(arguments)
    given = Counter(outcome["client"] for outcome in results["ours"])
    solved = [
        Counter(outcome["client"] for outcome in found if outcome["solved"]) for found in results.values()
    ]
    rows = [
        [client, *(f"{counts[client]} of {given[client]}" for counts in solved)] for client in sorted(given)
    ]
    rows.append(["all", *(f"{counts.total()} of {given.total()}" for counts in solved)])
    reasoning = "no reasoning" if arguments.no_reasoning else "with reasoning"
    print(f"{MODEL}; {cpu_name()}; {arguments.threads} threads; {reasoning}\n")
    print_table(["client", *results], rows)
    return int(solved[0].keys() != given.keys())


if __name__ == "__main__":
    sys.exit(main())
