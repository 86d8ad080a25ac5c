"""An interrupted export goes on where it stopped."""

import os
import subprocess
import sys

import pytest
import torch
from models import tiny_llama

from catlass_ep import InputError
from catlass_ep._base.cache import cache_dir
from catlass_ep.export import export_llm
from catlass_ep.export._quantize.calibrated import quantizer

KILLED_IN_THE_SECOND_LAYER = """
import os, sys
from catlass_ep.export import export_llm
from catlass_ep.export._quantize.calibrated import quantizer
right = quantizer.round_matrix
quantizer.round_matrix = lambda name, *rest: os._exit(9) if "layers.1." in name else right(name, *rest)
export_llm(*sys.argv[1:])
"""


@pytest.fixture
def rounded(monkeypatch):
    """The names of the matrices that get rounded. Ctrl-C comes at any that is in the list already."""
    names, right = [], quantizer.round_matrix

    def recording(name, *arguments):
        if name in names:
            names.clear()
            raise KeyboardInterrupt
        names.append(name)
        return right(name, *arguments)

    monkeypatch.setattr(quantizer, "round_matrix", recording)
    return names


def interrupt(model, folder, rounded):
    rounded.append("model.layers.1.mlp.up_proj.weight")
    with pytest.raises(KeyboardInterrupt):
        export_llm(model, folder)
    assert not folder.exists()


def journals():
    return list((cache_dir() / "unfinished").iterdir())


def weights_of(folder):
    return (folder / "model.onnx.data").read_bytes()


def test_a_killed_export_goes_on_to_the_same_bits(tiny_checkpoint, tiny_export, tmp_path, rounded, capfd):
    command = [sys.executable, "-c", KILLED_IN_THE_SECOND_LAYER, tiny_checkpoint, tmp_path / "out"]
    assert subprocess.run(command).returncode == 9
    assert (cache_dir() / "unfinished").stat().st_mode & 0o077 == 0
    assert weights_of(export_llm(tiny_checkpoint, tmp_path / "out")) == weights_of(tiny_export)
    assert "Going on with an export" in capfd.readouterr().err
    assert rounded and not any("layers.0." in name for name in rounded)
    assert not journals()


def test_steps_that_were_cut_short_are_made_again(tiny_checkpoint, tiny_export, tmp_path, rounded):
    interrupt(tiny_checkpoint, tmp_path / "out", rounded)
    for number, path in enumerate(journals()[0].glob("*.step")):
        os.truncate(path, number % 2 * path.stat().st_size // 2)
    assert weights_of(export_llm(tiny_checkpoint, tmp_path / "out")) == weights_of(tiny_export)


@pytest.mark.parametrize("change", ["weights", "settings"])
def test_another_export_takes_nothing_over(change, tmp_path, rounded):
    model = tiny_llama()
    interrupt(model, tmp_path / "out", rounded)
    if change == "weights":
        with torch.no_grad():
            model.model.layers[0].mlp.down_proj.weight[3, 4] += 0.5
    export_llm(model, tmp_path / "out", size=0.06 if change == "settings" else None)
    assert any("layers.0." in name for name in rounded) and len(journals()) == 1


def test_old_journals_go_and_so_does_that_of_a_refused_export(tmp_path, rounded):
    model = tiny_llama()
    interrupt(model, tmp_path / "out", rounded)
    os.utime(journals()[0], (0, 0))
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = float("nan")
    with pytest.raises(InputError):
        export_llm(model, tmp_path / "out")
    assert not journals()


@pytest.mark.parametrize("obstacle", ["a file", "a link to a stranger's folder"])
def test_an_export_needs_no_cache(obstacle, tiny_checkpoint, tiny_export, tmp_path, capfd):
    if obstacle == "a file":
        cache_dir().touch()
    else:
        cache_dir().mkdir()
        (cache_dir() / "unfinished").symlink_to(tmp_path)
    assert weights_of(export_llm(tiny_checkpoint, tmp_path / "out")) == weights_of(tiny_export)
    assert "cannot be resumed" in capfd.readouterr().err
