"""A file of prompts, in each form that people save, gives one answer for each record."""

import csv
import io
import json

import pytest
from models import assert_refused

from catlass_ep import LLM

ROWS = [
    {"id": "007", "prompt": 'Say "hi", twice;\nthen stop.', "category": "a|b"},
    {"id": "8", "prompt": "Grüße", "category": ""},
]


def table(**dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, ROWS[0], **dialect)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue()


FORMS = {
    "commas.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "unicode text.txt": table(delimiter="\t"),
    "quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "titled.csv": "sep=;\r\nMy prompts;;\r\n;;\r\n" + table(delimiter=";") + ";;\r\n\r\n",
    "capitals.csv": table().replace("prompt", " Prompt ", 1),
    "lines.jsonl": "\n".join(map(json.dumps, ROWS)),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "array.txt": json.dumps(ROWS, indent=2),
}


@pytest.fixture
def run(cli, paged_export, tmp_path):
    def answer(name, content, encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return cli("generate", paged_export, "--prompts", tmp_path / name, "-n", 5)

    return answer


def results(outcome):
    status, out, err = outcome
    assert status == 0, err
    return sorted(map(json.loads, out.splitlines()), key=lambda result: result["line"])


@pytest.fixture(scope="module")
def llm(paged_export):
    return LLM(paged_export)


@pytest.mark.parametrize("name", FORMS)
def test_each_record_is_answered_and_keeps_its_fields(run, llm, name):
    found = results(run(name, FORMS[name], "utf-16" if "unicode" in name else "utf-8-sig"))
    assert [(r["id"], r["category"], r["text"], r["prompt_tokens"]) for r in found] == [
        (
            row["id"],
            row["category"],
            llm.generate(row["prompt"], 5),
            len(llm._engine.tokenizer.encode(row["prompt"], True, None)),
        )
        for row in ROWS
    ]


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("one column.csv", 'prompt\na, b; c\n"d\ne"\n', ["a, b; c", "d\ne"]),
        ("typed.csv", 'id, prompt\n1, "a, b"\n2, c \n', ["a, b", "c"]),
        ("joined.csv", "id,prompt\n1,a\n\ufeffid,prompt\n2,b\n", ["a", "b"]),
        ("typed.jsonl", '{"messages": [{"role": "User", "content": "a"}], "max_new_tokens": "5"}', ["a"]),
        ("strings.json", '["a", "b"]', ["a", "b"]),
        ("object.json", '{\n "prompt": "a"\n}', ["a"]),
        ("brackets.txt", "[INST] a\n[1] b", ["[INST] a", "[1] b"]),
        ("words.txt", "prompt\nWrite a prompt, please", ["prompt", "Write a prompt, please"]),
        (
            "parts.jsonl",
            '{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]}',
            ["a"],
        ),
    ],
)
def test_the_prompts_are_those_that_were_meant(run, llm, name, content, prompts):
    assert [(r["text"], r["prompt_tokens"]) for r in results(run(name, content))] == [
        (llm.generate(prompt, 5), len(llm._engine.tokenizer.encode(prompt, True, None))) for prompt in prompts
    ]


def test_a_table_may_hold_settings(run, llm):
    first, second = results(run("p.csv", "Prompt;Temperature;Seed;Max new tokens\na;1,5;3;7\nb;;;\n"))
    assert (first["line"], first["text"]) == (2, llm.generate("a", 7, temperature=1.5, seed=3))
    assert (second["line"], second["text"]) == (3, llm.generate("b", 5))


def test_further_fields_never_replace_those_of_the_result(run, llm):
    record = {"prompt": "a", "text": "mine", "input_text": 1, "error": "none", "speed": float("nan")}
    (result,) = results(run("p.jsonl", json.dumps(record)))
    assert result["text"] == llm.generate("a", 5)
    assert [result[k] for k in ("input_input_text", "input_text", "input_error", "speed")] == [
        *("mine", 1, "none", None)
    ]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("p.csv", "id,question\n1,a\n", ["'id,question'", "column named prompt"]),
        ("p.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', ["row 3", "not valid CSV"]),
        ("p.csv", "prompt,Prompt\na,b\n", ["two columns named 'prompt'"]),
        ("p.csv", "id,prompt\n1,a\n2,café\n", ["line 3", "save it as UTF-8"]),
        ("p.csv", "id,prompt\n", ["holds no prompt"]),
        ("p.json", '// mine\n[\n"a",\n"b"\n]', ["not valid JSON", "line 1"]),
        ("p.json", '[\n"a",\n"b"\n', ["not valid JSON", "line 4"]),
    ],
)
def test_a_file_that_is_unclear_is_refused(run, name, content, words):
    assert_refused(run(name, content, "cp1252"), name, *words)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("p.csv", "id,prompt\n1,a, b\n", "line 2: it has 3 cells for 2 columns"),
        ("p.csv", "prompt;max_new_tokens\na;1,000\n", 'max_new_tokens is "1,000"'),
        ("p.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "'image'"),
    ],
)
def test_a_record_that_is_unclear_is_named(run, name, content, words):
    status, out, err = run(name, content)
    assert (status, out) == (2, "") and words in err
