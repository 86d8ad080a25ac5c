"""generate --prompts, --ray and --chat."""

import fcntl
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from models import assert_refused, edit_json

from catlass_ep import LLM
from catlass_ep._model.messages import Conversation

PROMPTS = [f"prompt {number} " + "é" * number for number in range(12)]


def results_in(text):
    results = [json.loads(line) for line in text.splitlines()]
    return sorted(results, key=lambda result: result["line"])


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS) + "\n")
    return tmp_path / "prompts.txt"


@pytest.fixture(scope="module")
def answers(tiny_export):
    return LLM(tiny_export / "model.onnx").generate(PROMPTS, 8)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("as_json", [False, True])
def test_each_line_gets_its_answer(cli, paged_export, prompts, answers, encoding, as_json):
    lines = [json.dumps({"prompt": prompt}) if as_json else prompt for prompt in PROMPTS]
    prompts.write_bytes("\r\n\r\n".join(lines).encode(encoding))
    status, out, _ = cli("generate", paged_export, "--prompts", prompts, "-n", 8)
    assert status == 0 and [(r["line"], r["text"]) for r in results_in(out)] == list(
        zip(range(1, 24, 2), answers, strict=True)
    )


def test_an_export_without_pages_works_too_and_says_so(cli, tiny_export, prompts, answers):
    status, out, err = cli("generate", tiny_export / "model.onnx", "--prompts", prompts, "-n", 8)
    assert status == 0 and [result["text"] for result in results_in(out)] == answers
    assert "one prompt at a time" in err


def test_results_come_as_they_finish_with_their_own_settings(cli, paged_export, prompts):
    lines = [
        {
            "id": "long",
            "prompt": "hi",
            "system": "Be brief.",
            "max_new_tokens": 9,
            "temperature": 1.5,
            "seed": 3,
        },
        {"id": 7, "messages": [{"role": "user", "content": "hi"}], "max_new_tokens": 2.0},
    ]
    prompts.write_text("\n".join(map(json.dumps, lines)))
    short, long = map(json.loads, cli("generate", paged_export, "--prompts", prompts)[1].split("\n")[:2])
    llm = LLM(paged_export)
    assert (short["id"], short["text"], short["finish"]) == (7, llm.generate("hi", 2), "length")
    assert (long["id"], long["text"]) == (
        "long",
        llm.generate("hi", 9, system="Be brief.", temperature=1.5, seed=3),
    )


def test_bad_lines_are_named_and_the_rest_is_kept(cli, paged_export, tmp_path):
    bad = {
        b'{"prompt": "cut': "not valid JSON",
        b'{"promt": "a"}': "did you mean 'prompt'",
        b'{"prompt": 5}': "prompt is 5, but must be text",
        b'{"prompt": "a", "top_p": 2}': "top_p is 2",
        b'{"prompt": "a", "stop": [1]}': "stop is [1]",
        b'{"messages": ["a"]}': "messages[0] is 'a', but must be an object",
        b'{"prompt": "a", "max_tokens": 3}': "did you mean 'max_new_tokens'",
        b'{"prompt": "\\ud800"}': "not valid Unicode",
        b"[1, 2]": "must be a JSON string",
        b"[" * 100_000: "nested too deeply",
        b'"' + b"a" * 800 + b'"': "context holds 700",
        b'"' + b"a" * 300 + b'"': "the pool holds 256",
    }
    path, output = tmp_path / "prompts.jsonl", tmp_path / "out.jsonl"
    path.write_bytes(b"\n".join([b'"first"', *bad, b'{"prompt": "last"}']))
    command = ["generate", paged_export, "--prompts", path, "--output", output, "-n", 4, "--pool-tokens", 256]
    status, out, err = cli(*command)
    assert (status, out) == (2, "") and [result["line"] for result in results_in(output.read_text())] == [
        1,
        14,
    ]
    for number, words in enumerate(bad.values(), 2):
        assert words in next(line for line in err.splitlines() if f"line {number}:" in line)

    path.write_bytes(b"\n".join([b'"first"', *[b'"mended"'] * len(bad), b'{"prompt": "last"}']))
    assert cli(*command)[0] == 0
    assert [result["line"] for result in results_in(output.read_text())] == list(range(1, 15))


def test_a_killed_job_resumes_without_losing_or_repeating(cli, paged_export, prompts, answers, tmp_path):
    program = """
import itertools, os, sys
from catlass_ep._tools.batch import results
from catlass_ep._cli.main import main
calls, add = itertools.count(), results.ResultFile.add
def add_or_die(self, result):
    if next(calls) == 4:
        os.write(self._file.fileno(), results.encoded(result)[:30])
        os.kill(os.getpid(), 9)
    add(self, result)
results.ResultFile.add = add_or_die
main(sys.argv[1:])
"""
    output = tmp_path / "out.jsonl"
    command = ["generate", paged_export, "--prompts", prompts, "--output", output, "-n", "8"]
    for count in (4, 8):
        assert (
            subprocess.run([sys.executable, "-c", program, *command, "--batch-size=3"]).returncode
            == -signal.SIGKILL
        )
        assert output.read_bytes().count(b"\n") == count
    status, _, err = cli(*command)
    assert status == 0 and "8 results already; 4 lines are left" in err
    assert [result["text"] for result in results_in(output.read_text())] == answers
    finished = output.read_bytes()
    assert cli(*command)[0] == 0 and output.read_bytes() == finished


def test_an_output_that_is_not_this_jobs_is_left_alone(cli, paged_export, tiny_export, prompts, tmp_path):
    output = tmp_path / "out.jsonl"
    command = ["generate", paged_export, "--prompts", prompts, "-n", 2, "--output"]
    cli(*command, output)
    before = output.read_bytes(), prompts.read_bytes()
    assert_refused(cli(*command, output, "--seed", 1), "another prompt, model or settings")
    assert_refused(cli(*command, prompts), "line 1", "is no result")
    with output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert_refused(cli(*command, output), "another job")
    assert (output.read_bytes(), prompts.read_bytes()) == before
    prompts.write_text("a new first line\n" + prompts.read_text())
    assert_refused(cli(*command, output), "another prompt")


def flip_last_weight(folder):
    with (folder / "model.onnx.data").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\1")


@pytest.mark.parametrize(
    ("change", "arguments"),
    [
        (flip_last_weight, []),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}"), []),
        (lambda f: edit_json(f / "genai_config.json", lambda c: c["model"].update(eos_token_id=7)), []),
        (lambda folder: None, ["-o", "compute=fp32"]),
    ],
)
def test_a_job_does_not_resume_with_another_model(cli, paged_export, prompts, tmp_path, change, arguments):
    folder = Path(shutil.copytree(paged_export, tmp_path / "model"))
    os.truncate(folder / "model.onnx.data", 9 << 20)
    command = ["--prompts", prompts, "-n", 2, "--output", tmp_path / "out.jsonl"]
    assert cli("generate", folder, *command)[0] == 0
    moved = folder.rename(tmp_path / "moved")
    assert "0 lines are left" in cli("generate", moved, *command, "--threads", 1)[2]
    change(moved)
    assert_refused(cli("generate", moved, *command, *arguments), "another model")


@pytest.mark.parametrize(("form", "added"), [("jsonl", '"more"'), ("txt", "more")])
def test_results_of_format_1_resume(cli, tmp_path, form, added):
    fixtures = Path(__file__).parents[1] / "fixtures"
    folder = Path(shutil.copytree(fixtures / "export_v1_paged", tmp_path / "model"))
    shutil.copytree(fixtures / "batch_v1", folder, dirs_exist_ok=True)
    prompts, output = folder / f"prompts.{form}", folder / f"answers_to_{form}.jsonl"
    before = output.read_text()
    prompts.write_text(prompts.read_text() + added)
    command = ["generate", folder, "--prompts", prompts, "--output", output, "-n"]
    assert "1 lines are left" in cli(*command, 4)[2]
    assert output.read_text().startswith(before) and output.read_text().count("\n") == before.count("\n") + 1
    assert_refused(cli(*command, 5), "another prompt, model or settings")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--prompts", "missing.txt"], ["cannot read missing.txt"]),
        (["--prompts", os.devnull], ["holds no prompt"]),
        (["--prompts", "prompts.txt", "--top-p", "7"], ["top_p is 7"]),
        (["--prompts", "prompts.txt", "--output", "no/such.jsonl"], ["cannot write"]),
        (["--prompts", "prompts.txt", "--chat"], ["not allowed with"]),
        (["-p", "hi", "--ray"], ["--ray serves only"]),
        (["--chat", "--no-chat-template"], ["needs the chat template"]),
    ],
)
def test_bad_arguments(cli, paged_export, prompts, monkeypatch, arguments, words):
    monkeypatch.chdir(prompts.parent)
    assert_refused(cli("generate", paged_export, *arguments), *words)


@pytest.mark.slow
def test_ray_finishes_a_job_with_the_same_answers(cli, paged_export, prompts, answers, tmp_path):
    output = tmp_path / "out.jsonl"
    command = [
        "generate",
        paged_export,
        "--prompts",
        prompts,
        "--output",
        output,
        "-n",
        "8",
        "--batch-size=1",
    ]
    prompts.write_text("\n".join(PROMPTS[:3]))
    cli(*command)
    prompts.write_bytes("\n".join(PROMPTS).encode() + b"\n" + b"a" * 800)
    result = subprocess.run(
        [sys.executable, "-m", "catlass_ep", *command, "--ray=local", "--threads=1"],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stdout) == (2, "") and "line 13: the prompt has" in result.stderr, (
        result.stderr
    )
    assert "on 127.0.0.1" in result.stderr
    assert [result["text"] for result in results_in(output.read_text())] == answers


def test_a_ray_that_is_not_there_is_refused(cli, paged_export, prompts):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert_refused(
            cli("generate", paged_export, "--prompts", prompts, "--ray", address), "cannot reach", address
        )


@pytest.mark.parametrize("export", ["tiny_export", "paged_export"])
def test_chat_keeps_its_cache_and_answers_as_without_it(cli, request, export, monkeypatch):
    folder, typed = request.getfixturevalue(export), ["hello", "x" * 800, "and more", "/reset", "hello"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(typed).encode())))
    status, out, err = cli("generate", folder, "--chat", "--system", "Be brief.", "-n", 6, "--json")
    first, second, anew = map(json.loads, out.splitlines())
    assert status == 2 and "context holds 700; /reset" in err

    llm, turns = (
        LLM(folder),
        [("system", "Be brief."), ("user", "hello"), ("assistant", first["text"]), ("user", "and more")],
    )
    ids = llm._engine.tokenizer.encode_chat(Conversation([{"role": role, "content": x} for role, x in turns]))
    assert second["token_ids"] == list(llm.stream(ids, 6)) and anew["token_ids"] == first["token_ids"]
    assert first["cached_tokens"] == 0 and second["cached_tokens"] >= first["prompt_tokens"] - len(
        "assistant:"
    )
