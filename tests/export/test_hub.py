"""Exports from a hub that the test serves itself, and from its cache when it is down."""

import os
import shutil
import subprocess
import sys
from subprocess import PIPE, STDOUT

import peft
import pytest
import torch
import transformers
from full_disk import no_room_past
from huggingface_hub import constants
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from local_hub import MAIN, OLDER
from models import edit_json, tiny_llama, torch_logits
from saved_encoders import SAVED, assert_results_of

from catlass_ep import LLM, Encoder, InputError
from catlass_ep._export_cache import Recipe, cached_export
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep._opening import open_engine
from catlass_ep.export import export_llm


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


OUTAGES = {
    "offline": lambda hub, monkeypatch: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
    "unreachable": lambda hub, _: hub.stop(),
    "failing": lambda hub, _: setattr(hub, "status", 503),
}


@pytest.mark.parametrize("outage", OUTAGES)
def test_without_the_hub_the_cache_serves_only_if_it_is_complete(hub, outage, monkeypatch, tmp_path):
    (hub.folders[MAIN] / "chat_template.jinja").write_text("{{ messages[0].content }}")
    edit_json(hub.folders[MAIN] / "tokenizer_config.json", lambda config: config.pop("chat_template"))
    online = contents(export_llm("our/tiny", tmp_path / "online", "none"))
    OUTAGES[outage](hub, monkeypatch)
    assert contents(export_llm("our/tiny", tmp_path / "offline", "none")) == online
    for file in ("generation_config.json", "chat_template.jinja"):
        next(hub.cache.rglob(file)).unlink()
    with pytest.raises(InputError, match=r"lacks generation_config\.json and chat_template\.jinja"):
        LLM("our/tiny")
    assert not list((tmp_path / "cache").rglob("*.onnx"))


def test_a_file_that_the_model_never_had_is_not_missed(hub, tmp_path):
    (hub.folders[MAIN] / "generation_config.json").unlink()
    online = contents(export_llm("our/tiny", tmp_path / "online", "none"))
    hub.stop()
    assert contents(export_llm("our/tiny", tmp_path / "offline", "none")) == online


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_says_how_to_log_in(hub, tmp_path, status):
    hub.status = status
    with pytest.raises(InputError, match=r"our/tiny.*hf auth login"):
        export_llm("our/tiny", tmp_path / "out")


def test_a_download_without_room_names_the_cache(hub, tmp_path):
    with no_room_past(100_000), pytest.raises(InputError, match=f"File too large: '{hub.cache}"):
        export_llm("our/tiny", tmp_path / "out")


def test_a_model_in_memory_gets_the_tokenizer_of_its_own_revision(hub, tmp_path):
    def first_token(model):
        return Tokenizer(export_llm(model, tmp_path / "out", "none")).encode("", True, None)[0]

    older = tiny_llama()
    older.model.norm.weight.data += 1
    older.save_pretrained(hub.folders[OLDER])
    edit_json(hub.folders[OLDER] / "tokenizer_config.json", lambda config: config.update(bos_token="</s>"))
    # A name without an owner, as gpt2 is.
    older = transformers.AutoModelForCausalLM.from_pretrained("tiny", revision=OLDER)
    assert first_token(older) == 257
    assert first_token(transformers.AutoModelForCausalLM.from_pretrained("tiny")) == 256
    assert first_token(older) == 257
    older.model.norm.weight.data += 1
    with pytest.raises(InputError, match=r"tokenizers differ.*tokenizer="):
        first_token(older)


def test_a_snapshot_may_link_to_its_blobs_and_the_shared_store_but_no_further(hub, tmp_path):
    export_llm("our/tiny", tmp_path / "online", "none")
    expected = contents(export_llm(hub.folders[MAIN], tmp_path / "plain", "none"))
    snapshot = hub.cache / "models--our--tiny" / "snapshots" / MAIN
    blob = (snapshot / "tokenizer.json").resolve()
    assert publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash="c" * 64, cache_dir=hub.cache, expected_size=blob.stat().st_size
    )
    assert blob.is_symlink()
    assert contents(export_llm(snapshot, tmp_path / "local", "none")) == expected

    (other := hub.cache / "models--other--private").mkdir()
    (other / "template").write_text("a secret")
    (snapshot / "chat_template.jinja").symlink_to(other / "template")
    with pytest.raises(InputError, match=r"chat_template\.jinja is a link"):
        export_llm(snapshot, tmp_path / "out", "none")


def test_a_hub_id_gets_the_default_export_once(hub, cli, tiny_export, tmp_path, monkeypatch):
    monkeypatch.setenv("CATLASS_EP_CACHE", str(tmp_path / "cache"))
    first, second = (cli("generate", "some/model", "-p", "hi", "-n", 5) for _ in range(2))
    assert first[:2] == second[:2] and "Exported" in first[2] and "Exported" not in second[2]
    (folder,) = (tmp_path / "cache").glob("some--model*")
    assert contents(folder)["model.onnx.data"] == contents(tiny_export)["model.onnx.data"]


def test_what_learn_gives_a_hub_id_stays_in_the_cache(hub, cli, monkeypatch):
    trials = iter([1, 2])
    monkeypatch.setattr("catlass_ep.export._guesser.learning.tokens_per_step", lambda *_: next(trials))
    monkeypatch.setattr("catlass_ep.export._guesser.learning._SHARE_OF_WEIGHTS", 100)
    entry = cached_export("some/model")
    first = contents(entry)["guesser.safetensors"]
    assert cli("learn", "some/model", "--minutes", 0.001)[0] == 0
    learnt = contents(entry)
    assert learnt["guesser.safetensors"] != first and contents(cached_export("some/model")) == learnt


FIRST_USE = """
import sys, catlass_ep.export
from catlass_ep._export_cache import cached_export
def export_llm(hub_id, folder, **recipe):
    print("exporting", flush=True)
    sys.stdin.read()
    real(sys.argv[1], folder, "none")
real, catlass_ep.export.export_llm = catlass_ep.export.export_llm, export_llm
cached_export("some/model")
"""


def test_processes_that_first_use_a_hub_id_make_one_export(tiny_checkpoint):
    """The first one's export is held back until the others have come to the lock."""

    def start():
        command = [sys.executable, "-c", FIRST_USE, tiny_checkpoint]
        return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True)

    first = start()
    assert first.stdout.readline() == "exporting\n"
    others = [start() for _ in range(4)]
    lines = [process.stdout.readline() for process in others]
    assert "Exported" in first.communicate()[0]
    assert lines == ["Waiting for another export of some/model.\n"] * 4
    assert [(process.communicate()[0], process.returncode) for process in others] == [("", 0)] * 4


def test_a_damaged_entry_of_the_cache_is_made_again(hub, capfd):
    quickest = Recipe(method="rtn")
    entry = cached_export("some/model", quickest)
    whole = contents(entry)
    for damage in (
        lambda: os.truncate(entry / "model.onnx", 900),
        lambda: (entry / "model.onnx.data").write_bytes(whole["model.onnx.data"][::-1]),
        lambda: (entry / "tokenizer.json").write_text("{}"),
        lambda: next(entry.glob("paged-*")).unlink(),
    ):
        damage()
        capfd.readouterr()
        open_engine("some/model", recipe=quickest)
        assert contents(entry) == whole and "is damaged, and is made again" in capfd.readouterr().err


def test_an_adapter_alone_fetches_the_base_that_it_names(hub, tiny_checkpoint, tmp_path):
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(r=4, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, 0, 0.3)
    shutil.rmtree(hub.folders[MAIN])
    model.save_pretrained(adapter := hub.folders[MAIN])

    def export_with_base(source, **base):
        edit_json(adapter / "adapter_config.json", lambda config: config.update(base))
        shutil.rmtree(hub.cache, ignore_errors=True)
        llm = LLM(export_llm(source, tmp_path / "out", "none"))
        assert llm.generate("a", 1) is not None
        return abs(llm.logits([1, 2, 3]) - torch_logits(model.eval(), [1, 2, 3])).max()

    for source in (adapter, "our/adapter"):
        assert export_with_base(source, base_model_name_or_path="our/tiny", revision=OLDER) < 1e-3
    assert export_with_base(adapter, base_model_name_or_path=str(tiny_checkpoint), revision=None) < 1e-3
    with pytest.raises(InputError, match="is an adapter, but its base model was not found"):
        export_with_base("our/adapter")


def serve_encoder(hub, name, *left_out):
    shutil.rmtree(hub.folders[MAIN])
    shutil.copytree(SAVED / name, hub.folders[MAIN])
    for file in left_out:
        (hub.folders[MAIN] / file).unlink()


def test_an_encoder_with_only_a_graph_opens_that_also_without_the_hub(hub):
    serve_encoder(hub, "older", "model.safetensors")
    assert_results_of("older", Encoder("our/tiny", threads=1))
    hub.stop()
    assert_results_of("older", Encoder("our/tiny", threads=1))


def test_an_encoder_with_a_checkpoint_is_exported_unless_a_graph_is_named(hub, tmp_path):
    serve_encoder(hub, "qwen3_embedding")
    assert_results_of("qwen3_embedding", Encoder("our/tiny", file="onnx/model.onnx", threads=1))
    assert not list(hub.cache.rglob("model.safetensors"))
    assert Encoder("our/tiny", threads=1)._runner.folder == cached_export("our/tiny")
    with pytest.raises(InputError, match=r"has no onnx/other\.onnx"):
        Encoder("our/tiny", file="onnx/other.onnx")


def test_a_language_model_is_not_exported_for_an_encoder(hub):
    with pytest.raises(InputError, match="open it with LLM"):
        Encoder("our/tiny")
    assert not list(hub.cache.rglob("model.safetensors"))
