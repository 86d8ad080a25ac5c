"""Files as people save them give the clean file's result."""

import io
import json
import shutil
import sys
from pathlib import Path

import pytest
from models import TEMPLATE, assert_refused

from catlass_ep._provider.plugin import describe

FORMS = {
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}
PROMPT = "Grüße, мир\n你好"
every_form = pytest.mark.parametrize("save", FORMS.values(), ids=FORMS)


def saved_copy(source, tmp_path, save):
    folder = Path(shutil.copytree(source, tmp_path / "Мои модели (2)"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(save(path.read_text() + "\n\n" * (path.suffix == ".json")))
    return folder


def answer(cli, *arguments):
    status, out, err = cli("generate", *arguments, "-n", 4, "--json")
    assert status == 0, err
    return [json.loads(out)[key] for key in ("prompt_tokens", "token_ids")]


@every_form
def test_export_and_checkpoint(cli, tiny_checkpoint, tiny_export, tmp_path, save):
    assert answer(cli, saved_copy(tiny_export, tmp_path, save), "-p", PROMPT) == answer(
        cli, tiny_export, "-p", PROMPT
    )
    outs = tmp_path / "clean", tmp_path / "出力 a"
    for source, out in zip(
        [tiny_checkpoint, saved_copy(tiny_checkpoint, tmp_path / "b", save)], outs, strict=True
    ):
        assert cli("export", source, out, "--method", "rtn")[0] == 0
    assert answer(cli, outs[1], "-p", PROMPT) == answer(cli, outs[0], "-p", PROMPT)


@every_form
def test_piped_prompt(cli, tiny_export, monkeypatch, save):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(save(PROMPT + "\n\n"))))
    assert answer(cli, tiny_export) == answer(cli, tiny_export, "-p", PROMPT)


def test_a_chat_in_utf16_is_refused(cli, tiny_export, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("a\nb\n".encode("utf-16"))))
    assert_refused(cli("generate", tiny_export, "--chat"), "UTF-8")


@every_form
def test_prompts_and_text(cli, paged_export, tiny_export, tmp_path, save):
    def results(data):
        path = tmp_path / "мой текст.txt"
        path.write_bytes(data)
        jobs = cli("generate", paged_export, "--prompts", path, "-n", 2)
        comparison = json.loads(cli("compare", tiny_export, "--text", path, "--json")[1])
        return jobs[:2], comparison["kernel_error"]

    text = f"{PROMPT}\n\nthe last line\n"
    assert results(save(text)) == results(text.encode())


@every_form
def test_tuning_file(cli, tiny_export, tmp_path, save):
    lines = [
        "catlass_ep_tuning 1",
        "",
        "# für 测试",
        f"cpu {describe()['cpu']}",
        f"isa {describe()['isas'][-1]}",
    ]
    lines += ["use reference 1 RmsNorm float32 float32[72]", "end", ""]
    (path := tmp_path / "mein Profil.tuning").write_bytes(save("\n".join(lines)))
    status, out, err = cli("explain", tiny_export, "-o", f"tuning_file={path}")
    assert status == 0 and "reference@1" in out, err
