"""Runs the examples in the README and the manual, with a tiny model in place of those on the hub."""

import io
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import SEEING_EXPORT, SMOLLM_135M, SMOLLM_360M, SMOLVLM
from nodes import StockNode, normal
from seeing_models import SEEING, noise

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These need a device or PyPTO; tests/ascend covers them.
ELSEWHERE = re.compile("catlass-ep ascend")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def seeing_checkpoint(tmp_path_factory):
    return SEEING["qwen3_5"]().save(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def desk(seeing_checkpoint, tiny_checkpoint, tiny_export, tiny_adapters, tmp_path, monkeypatch, rng):
    """What a reader of the examples has at hand. A folder of that name is taken before a hub id."""
    monkeypatch.chdir(tmp_path)
    for name in (SMOLLM_135M, SMOLLM_360M):
        for part in (tiny_checkpoint, tiny_export):  # a hub id may stand for either
            shutil.copytree(part, name, dirs_exist_ok=True)
    shutil.copytree(tiny_export, "out")
    shutil.copytree(seeing_checkpoint, SMOLVLM)
    shutil.copytree(SEEING_EXPORT, "smolvlm")
    noise(30, 50).save("receipt.png")
    shutil.copytree(tiny_adapters[0], "sql-lora")
    case = StockNode(
        "MatMul", {"x": normal(rng, 2, 64, dtype=np.float16), "w": normal(rng, 64, 8, dtype=np.float16)}, "w"
    )
    onnx.save(case.model, "model.onnx")
    np.savez("x.npz", **case.feeds)
    # One turn of a chat: a random model's answer, read back as text, can fill the tiny context.
    Path("prompt.txt").write_text("One line.\n")
    for name in ("prompts.txt", "notes.txt"):
        Path(name).write_text("One line.\nAnd another one, which is longer.\n")
    Path("prompts.jsonl").write_text('{"prompt": "Hello"}\n')
    Path("manual.txt").write_text(PAGES[0].read_text())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=lambda page: page.stem)
def test_commands(page, desk, cli, monkeypatch):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "cc":
            Path("mine.c").write_text(blocks(page, "c")[0])
            subprocess.run(
                line.replace("catlass-ep", f"{shlex.quote(sys.executable)} -m catlass_ep"),
                shell=True,
                check=True,
            )
        elif program == "make":
            assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        elif program != "pip" and not ELSEWHERE.search(line):
            assert program == "catlass-ep"
            words, piped = (words[:-2], words[-1]) if "<" in words else (words, "prompt.txt")
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(piped).read_bytes())))
            status, _, err = cli(*words)
            assert status == 0, f"{line}\n{err}"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem
)
def test_python(page, desk):
    """In a process of its own, as a reader would, since some register libraries or kernels for good."""
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(blocks(page, "python"))], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-2000:]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {"", *(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)}


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (
                f"{page.name}: {file}#{anchor}"
            )
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
