"""`catlass-ep models`: what the cache holds, and removing it."""

import json
import shutil

import pytest
from gguf_variants import FILES
from models import assert_refused

import catlass_ep.export
from catlass_ep._export_cache import _lock_of, cached_export, linked_entry


@pytest.fixture
def cache(tiny_export, tmp_path, monkeypatch):
    monkeypatch.setattr(
        catlass_ep.export, "export_llm", lambda _, out, **recipe: shutil.copytree(tiny_export, out)
    )
    for hub_id in ("some/model", "other/model-v2"):
        cached_export(hub_id)
    for name in ("some--model--default-v1", "some--model--default-v999", "my--notes-v1"):
        (tmp_path / "cache" / name).mkdir()
        (tmp_path / "cache" / name / "file").write_bytes(bytes(300_000))
    return tmp_path / "cache"


def listed(cli, *arguments):
    return [(entry["model"], entry["state"]) for entry in json.loads(cli("models", "--json", *arguments)[1])]


def test_an_empty_cache_is_no_error(cli):
    status, out, _ = cli("models")
    assert status == 0 and out.startswith("0.0 MB in")


def test_entries_are_listed_with_their_sizes(cache, cli):
    states = [("some/model", state) for state in ("outdated", "ready", "newer")]
    assert sorted(listed(cli)) == sorted([("other/model-v2", "ready"), *states])
    assert ["some/model", "default", "0.3", "outdated"] in [
        line.split() for line in cli("models")[1].splitlines()
    ]


def test_only_what_was_asked_for_is_removed(cache, cli):
    assert_refused(cli("models", "--remove", "some/model", ".."), "the cache has no ..", "other/model-v2")
    assert listed(cli, "--remove-outdated") == [("some/model", "outdated")]
    assert len(listed(cli, "--remove", "some/model")) == 2
    assert listed(cli) == [("other/model-v2", "ready")]
    assert (cache / "my--notes-v1" / "file").exists()


def test_an_export_in_progress_stays(cache, cli):
    entry = cached_export("other/model-v2")
    with _lock_of(entry):
        assert_refused(cli("models", "--remove", "other/model-v2"), "is being exported")
    assert ("other/model-v2", "ready") in listed(cli)


def test_gguf_files_are_listed_by_their_paths_and_are_never_removed(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = [tmp_path / f"my--{name}.gguf" for name in ("changed", "kept", "moved")]
    for file in files:
        linked_entry(shutil.copy(FILES / "llama.gguf", file))
    changed, kept, moved = files
    assert listed(cli) == [(str(file), "ready") for file in files]
    shutil.copy(FILES / "qwen2.gguf", changed)
    moved.rename("elsewhere.gguf")
    assert listed(cli, "--remove-outdated") == [(str(changed), "outdated"), (str(moved), "outdated")]
    assert listed(cli, "--remove", kept.name) == [(str(kept), "ready")]
    assert listed(cli) == [] and kept.exists() and changed.exists()
