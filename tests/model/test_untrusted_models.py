"""Loading a model runs none of its code, and reads nothing outside its folder."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from models import assert_refused, edit_json
from safetensors.numpy import load_file

import catlass_ep
from catlass_ep._model.templates.template import ChatTemplate
from catlass_ep.export._checkpoint.locations import Folder
from catlass_ep.export._checkpoint.opening import open_checkpoint


class Trap:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def checkpoint(tiny_checkpoint, tmp_path):
    return Path(shutil.copytree(tiny_checkpoint, tmp_path / "checkpoint"))


@pytest.fixture
def export(tiny_export, tmp_path):
    return Path(shutil.copytree(tiny_export, tmp_path / "export"))


def test_pickles_are_never_opened(cli, checkpoint, export, tmp_path):
    sprung = tmp_path / "sprung"
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(sprung)))
    np.savez(tmp_path / "feeds.npz", input_ids=np.array([Trap(sprung)]))
    assert_refused(cli("export", checkpoint, tmp_path / "out"), "safetensors")
    assert_refused(cli("compare", export, "--source", checkpoint), "safetensors")
    assert_refused(cli("compare", export / "model.onnx", "--inputs", tmp_path / "feeds.npz"), "feeds.npz")
    assert not sprung.exists()
    pickle.loads((checkpoint / "pytorch_model.bin").read_bytes())
    assert sprung.exists()


def test_a_checkpoints_own_code_is_never_imported(cli, checkpoint, tmp_path):
    (checkpoint / "own.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(checkpoint / "config.json", lambda config: config.update(auto_map=classes))
    assert cli("export", checkpoint, tmp_path / "out", "--method", "rtn")[0] == 0
    assert cli("compare", tmp_path / "out", "--source", checkpoint, "--tokens", 16)[0] == 0
    edit_json(checkpoint / "config.json", lambda config: config.update(model_type="own"))
    assert cli("compare", tmp_path / "out", "--source", checkpoint)[0] == 2
    assert not (tmp_path / "sprung").exists()


def test_libraries_that_a_genai_config_names_are_not_loaded(export, tiny_export):
    options = {"custom_ops_library": "absent.so", "provider_options": [{"cuda": {}}]}
    edit_json(export / "genai_config.json", lambda c: c["model"]["decoder"].update(session_options=options))
    assert catlass_ep.LLM(export).generate("a", 3) == catlass_ep.LLM(tiny_export).generate("a", 3)


@pytest.mark.parametrize("absolute", [False, True])
def test_no_path_leaves_the_folder(cli, checkpoint, export, tmp_path, absolute):
    def moved_out(path):
        path.rename(tmp_path / path.name)
        return str(tmp_path / path.name) if absolute else f"../{path.name}"

    index = {"weight_map": {"x": moved_out(checkpoint / "model.safetensors")}}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_refused(cli("export", checkpoint, tmp_path / "out"), "outside that folder")

    model, place = (
        onnx.load(export / "model.onnx", load_external_data=False),
        moved_out(export / "model.onnx.data"),
    )
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = place if entry.key == "location" else entry.value
    (export / "model.onnx").write_bytes(model.SerializeToString())
    for command in (["generate", "-p", "a"], ["explain", "-o", "kernel.op.RmsNorm=cpu_ep"], ["compare"]):
        assert_refused(cli(command[0], export, *command[1:]), "path")

    place = moved_out(export / "model.onnx")
    edit_json(export / "genai_config.json", lambda c: c["model"]["decoder"].update(filename=place))
    assert_refused(cli("generate", export, "-p", "a"), "outside that folder")


def link_out(path, private):
    """Moves a file or a folder away, and leaves a link to it."""
    private.mkdir(exist_ok=True)
    path.symlink_to(path.rename(private / path.name))


@pytest.mark.parametrize(
    "file", ["chat_template.jinja", "config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_no_linked_text_is_exported(cli, checkpoint, tmp_path, file):
    (checkpoint / "chat_template.jinja").write_text("a secret")
    link_out(checkpoint / file, tmp_path / "private")
    assert_refused(cli("export", checkpoint, tmp_path / "out"), file, "outside the model's folder")
    assert not (tmp_path / "out").exists()


def test_no_text_is_read_through_a_linked_subfolder(checkpoint, tmp_path):
    (checkpoint / "1_Pooling").mkdir()
    (checkpoint / "1_Pooling" / "config.json").write_text("{}")
    link_out(checkpoint / "1_Pooling", tmp_path / "private")
    with pytest.raises(catlass_ep.InputError, match="outside the model's folder"):
        Folder(str(checkpoint)).find("1_Pooling/config.json")


@pytest.mark.parametrize(
    "file", ["genai_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_no_linked_text_is_read_in_a_run(cli, export, tmp_path, file):
    (export / "chat_template.jinja").write_text("a secret")
    link_out(export / file, tmp_path / "private")
    assert_refused(cli("generate", export, "-p", "a"), file, "outside the model's folder")


def test_weights_and_the_folder_itself_may_be_links(cli, checkpoint, tmp_path):
    link_out(checkpoint / "model.safetensors", tmp_path / "disk")
    link_out(checkpoint / "config.json", checkpoint / "configs")
    link_out(checkpoint, tmp_path / "elsewhere")
    assert cli("export", checkpoint, tmp_path / "out", "--quant", "none")[0] == 0


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ cycler.__init__.__globals__.os.getcwd() }}", "unsafe"),
        ("{% include '/etc/passwd' %}", "no loader"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% for i in range(99999) %}{% for j in range(99999) if false %}{% endfor %}{% endfor %}", "steps"),
        pytest.param(
            "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
            "steps",
            marks=pytest.mark.slow,
        ),
        ("{{ 'a' * 10 ** 11 }}", "too large"),
        ("{{ 9 ** (9 ** 99) }}", "too large"),
    ],
)
def test_a_template_can_neither_escape_nor_run_for_ever(cli, export, template, words):
    (export / "chat_template.jinja").write_text(template)
    assert_refused(cli("generate", export, "-p", "a"), "chat template", words)


@pytest.mark.parametrize("condition", ["true", "tools", "messages | length > 1"])
def test_an_endless_template_is_refused_at_its_first_endless_run(condition):
    runs = []
    loops = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    source = "{{ messages[-1].content }}{% if " + condition + " %}{{ count_run(1) }}" + loops + "{% endif %}"
    with pytest.raises(catlass_ep.InputError, match="chat template of model failed: it has not ended"):
        ChatTemplate(source, "model", {"count_run": runs.append}, ())
    assert len(runs) == 1


def test_tensors_are_read_without_the_header_and_a_file_cut_meanwhile_is_refused(checkpoint):
    path, name = checkpoint / "model.safetensors", "model.norm.weight"
    expected, opened = load_file(path)[name].copy(), open_checkpoint(checkpoint)
    read = opened.reader(name, [expected.dtype.name], expected.shape)
    # Parsing the header again for each tensor would take quadratic time.
    path.write_bytes(bytes(16) + path.read_bytes()[16:])
    np.testing.assert_array_equal(read(), expected)
    path.write_bytes(bytes(16))
    with pytest.raises(catlass_ep.InputError, match=f"cut short while it was being read, at '{name}'"):
        read()


def test_a_nodes_name_that_is_no_utf8(paged_export, tmp_path):
    copy = shutil.copytree(paged_export, tmp_path / "copy")
    graph = copy / "model.onnx"
    # Field 3 of a node is its name.
    assert graph.read_bytes().count(b"\x1a\x07lm_head") == 1
    graph.write_bytes(graph.read_bytes().replace(b"\x1a\x07lm_head", b"\x1a\x07lm\x93head"))
    assert catlass_ep.LLM(copy).generate("a", 3) == catlass_ep.LLM(paged_export).generate("a", 3)
