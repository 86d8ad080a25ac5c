"""With prompt_cache, long prompts outlast the process, and the answers stay the same."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from families import tiny_model
from full_disk import no_room_past
from guessing import check_every_guess
from models import answered, assert_refused, in_order_of_ending, tiny_llama

from catlass_ep import LLM, InputError
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.saved_prompts import store, transfers, writer
from catlass_ep._engine.saved_prompts.folder import PromptFolder
from catlass_ep._engine.states import window
from catlass_ep.export import export_llm

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOKENS = np.random.default_rng(0).integers(0, 256, 1500).tolist()
OTHER_TOKENS = TOKENS[::-1]
PARAMS = SamplingParams(5, True, logprobs=0)


def opened(model, cache, options=None, **settings):
    return LLM(model, options, threads=1, prompt_cache=cache, **settings)._engine


def ask(engine, prompt, **named):
    """The request, once all that it saves is on the disk."""
    request = answered(engine, prompt, PARAMS, **named)
    engine.client.scheduler.transfers.writer.wait()
    return request


def assert_as_computed(engine, *requests):
    """The log-probabilities show any bit that differs."""
    for request in requests:
        assert request.logprobs == answered(engine, request.prompt, PARAMS, owner=None).logprobs


def pieces_in(cache):
    """The oldest first."""
    return sorted(cache.glob("*/*.piece"), key=lambda path: path.stat().st_mtime_ns)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    llama = tiny_llama(max_position_embeddings=2000)
    return export_llm(llama, tmp_path_factory.mktemp("model"), method="rtn", kv_cache="int8")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "prompts"


# What a restarted engine reuses of the same prompt, of one that parts from it at 1,200, and then at 1,250.
REUSED = {
    "qwen3": [1408, 1152, 1152],
    "mistral": [1408, 1152, 1152],
    "gemma3": [1408, 1152, 1152],
    "gemma4": [1408, 1152, 1152],
    "deepseek_v3": [1408, 1152, 1152],
    "phi3 longrope": [1408, 1152, 1152],
    "qwen3_5": [1408, 1024, 1152],
    "lfm2": [1408, 1024, 1152],
    "granite4": [1408, 1024, 1152],
}
QUICK = ["gemma3", "phi3 longrope", "qwen3_5"]


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in REUSED]
)
def test_each_kind_of_state_outlasts_a_restart(family, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(window, "_SPARE_TOKENS", 512)
    monkeypatch.setattr(transfers, "_BYTES_IN_A_STEP", 1)
    model = export_llm(tiny_model(family, max_position_embeddings=2000), tmp_path / "model", method="rtn")
    assert ask(opened(model, cache), TOKENS).reused == 0
    prompts = [TOKENS, TOKENS[:1200] + OTHER_TOKENS[:300], TOKENS[:1250] + OTHER_TOKENS[:9]]
    requests = [ask(opened(model, cache), prompt) for prompt in prompts]
    assert [request.reused for request in requests] == REUSED[family]
    assert_as_computed(opened(model, None), *requests)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_loading_beside_other_requests_in_a_small_pool(family, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(transfers, "_BYTES_IN_A_STEP", 1)
    model = export_llm(tiny_model(family, max_position_embeddings=2000), tmp_path / "model", method="rtn")
    first = opened(model, cache)
    ask(first, TOKENS)
    ask(first, OTHER_TOKENS[:700])
    engine = opened(model, cache, pool_tokens=2304)
    # The memory has the start of one prompt, up to a place within a page.
    ask(engine, TOKENS[:200])
    prompts = [TOKENS[:30], TOKENS, OTHER_TOKENS[:700], TOKENS[:1100], OTHER_TOKENS[:650]]
    requests = [engine.request(prompt, PARAMS) for prompt in prompts]
    in_order_of_ending(engine, requests)
    assert [request.reused for request in requests[1:3]] == [1408, 640]
    assert_as_computed(first, *requests)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_guesses_and_a_draft_behind_a_loaded_prompt(family, tmp_path, cache, steps, monkeypatch):
    check_every_guess(monkeypatch)
    model = export_llm(tiny_model(family), tmp_path / "model", method="rtn")
    params = SamplingParams(12, True, speculate=False, logprobs=0)
    first = opened(model, cache)
    expected = answered(first, TOKENS[:600], params)
    first.client.scheduler.transfers.writer.wait()
    request = answered(opened(model, cache, draft=model), TOKENS[:600], replace(params, speculate=True))
    assert (request.reused, request.logprobs) == (512, expected.logprobs)
    assert any(span.guesses for spans in steps for span in spans)


def test_others_get_steps_while_a_prompt_loads(model, cache, monkeypatch):
    monkeypatch.setattr(transfers, "_BYTES_IN_A_STEP", 1)
    ask(opened(model, cache), TOKENS)
    engine = opened(model, cache)
    requests = [engine.request(TOKENS[:9], PARAMS), engine.request(TOKENS, SamplingParams(1, True))]
    assert in_order_of_ending(engine, requests) == [0, 1]
    assert requests[1].reused == 1408


def test_a_slow_disk_holds_up_no_step_and_takes_bounded_memory(model, cache, monkeypatch):
    may_write = threading.Event()
    write = PromptFolder.write
    monkeypatch.setattr(PromptFolder, "write", lambda *given: may_write.wait(60) and write(*given))
    monkeypatch.setattr(writer, "_MAX_WAITING_BYTES", 1)
    engine = opened(model, cache)
    answered(engine, TOKENS, PARAMS)
    assert pieces_in(cache) == []
    may_write.set()
    engine.client.scheduler.transfers.writer.wait()
    assert len(pieces_in(cache)) == 1
    # What was left out is saved when the prompt comes again, although the memory then has it.
    monkeypatch.undo()
    ask(engine, TOKENS)
    assert len(pieces_in(cache)) == 11


def test_only_long_prompts_with_an_owner_are_saved(model, cache):
    engine = opened(model, cache)
    ask(engine, TOKENS[:511])
    ask(engine, TOKENS, owner=None)
    assert pieces_in(cache) == []
    ask(engine, TOKENS[:512])
    assert len(pieces_in(cache)) == 4


def test_without_the_option_nothing_is_written(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    before = sorted(model.rglob("*"))
    answered(opened(model, None), TOKENS, PARAMS)
    assert list(tmp_path.iterdir()) == [] and sorted(model.rglob("*")) == before


def test_a_prompt_is_tied_to_its_owner_model_and_options(model, tmp_path, cache):
    ask(opened(model, cache), TOKENS, owner="one")
    assert ask(opened(model, cache), TOKENS, owner="another").reused == 0
    for options in ({"compute": "fp32"}, {"isa": "portable"}, {"kernel.op.QuantLinear": "splitk"}):
        assert ask(opened(model, cache, options), TOKENS[:600], owner="one").reused == 0
    llama = tiny_llama(max_position_embeddings=2000)
    halves = export_llm(llama, tmp_path / "halves", method="rtn")
    llama.model.layers[1].self_attn.v_proj.weight.data[0] *= 2
    retrained = export_llm(llama, tmp_path / "retrained", method="rtn", kv_cache="int8")
    for other in (halves, retrained):
        assert ask(opened(other, cache), TOKENS[:600], owner="one").reused == 0
    moved = shutil.copytree(model, tmp_path / "moved")
    assert ask(LLM(moved, threads=2, prompt_cache=cache)._engine, TOKENS, owner="one").reused == 1408


def test_another_build_of_the_library_reuses_nothing(model, cache, monkeypatch):
    ask(opened(model, cache), TOKENS)
    monkeypatch.setattr(store, "get_library_path", lambda: __file__)
    assert ask(opened(model, cache), TOKENS).reused == 0


@pytest.mark.skipif(os.name != "posix", reason="needs the modes of POSIX")
def test_the_files_are_private(model, cache):
    umask = os.umask(0)
    try:
        ask(opened(model, cache), TOKENS, owner="a secret")
    finally:
        os.umask(umask)
    (folder,) = cache.iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert not any(b"a secret" in path.read_bytes() for path in folder.iterdir())
    folder.rename(cache / "elsewhere")
    folder.symlink_to("elsewhere")
    with pytest.raises(InputError, match="is a link or belongs to another user"):
        opened(model, cache)


DAMAGES = {
    "a changed bit": lambda data, other: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "cut short": lambda data, other: data[:-1],
    "longer": lambda data, other: data + b"\0",
    "empty": lambda data, other: b"",
    "another piece": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_piece_is_dropped_and_saved_again(model, cache, damage):
    ask(opened(model, cache), TOKENS)
    first_page, *_, sixth_page = pieces_in(cache)[::-1][:6]
    sixth_page.write_bytes(DAMAGES[damage](sixth_page.read_bytes(), first_page.read_bytes()))
    requests = [ask(opened(model, cache), TOKENS) for _ in range(2)]
    assert [request.reused for request in requests] == [640, 1408]
    assert_as_computed(opened(model, None), *requests)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_any_damaged_piece_of_other_states_leaves_the_answer(family, tmp_path, cache):
    model = export_llm(tiny_model(family), tmp_path / "model", method="rtn")
    engine = opened(model, cache, prefix_mb=0)
    expected = ask(engine, TOKENS[:600]).logprobs
    reused = set()
    for piece in pieces_in(cache):
        piece.write_bytes(b"")
        request = ask(engine, TOKENS[:600])
        assert request.logprobs == expected
        reused.add(request.reused)
    assert min(reused) < 512


def test_the_longest_unused_pieces_go_and_no_other_files(model, cache):
    engine = opened(model, cache, prefix_mb=0)
    ask(engine, TOKENS[:600])
    (folder,) = cache.iterdir()
    piece_bytes = pieces_in(cache)[0].stat().st_size
    strangers = [cache / "notes.txt", cache / f"{'0' * 64}.piece", folder / "notes.piece"]
    for path in strangers:
        path.write_bytes(bytes(20 * piece_bytes))
        os.utime(path, (0, 0))
    engine.client.scheduler.transfers._folder._max_bytes = 10 * piece_bytes
    prompts = [TOKENS[:600], OTHER_TOKENS[:600], TOKENS[1:601]]
    assert [ask(engine, prompts[index]).reused for index in (1, 0, 2, 0, 1)] == [0, 512, 0, 512, 256]
    assert len(pieces_in(cache)) == 10 + 1 and all(path.exists() for path in strangers)


def test_a_prompt_that_is_larger_than_the_folder_keeps_its_start(tmp_path, cache):
    model = export_llm(
        tiny_model("qwen3", head_dim=128, max_position_embeddings=2000), tmp_path / "m", "none"
    )
    reused = [ask(opened(model, cache, prompt_cache_mb=3), TOKENS).reused for _ in range(2)]
    assert reused == [0, 384] and sum(path.stat().st_size for path in pieces_in(cache)) <= 3e6


def test_a_full_disk_loses_nothing_else(model, cache, capsys):
    engine = opened(model, cache, prefix_mb=0)
    ask(engine, TOKENS)
    before = sorted(cache.rglob("*"))
    with no_room_past(1000):
        request = ask(engine, OTHER_TOKENS)
    assert capsys.readouterr().err.count("Prompts are not being saved") == 1
    assert sorted(cache.rglob("*")) == before
    assert_as_computed(engine, request)
    assert [ask(engine, prompt).reused for prompt in (TOKENS, OTHER_TOKENS, OTHER_TOKENS)] == [1408, 0, 1408]


KILLED_IN_THE_SIXTH_PIECE = """
import json, os, signal, sys
import catlass_ep
from catlass_ep._engine.params import SamplingParams

replace, written = os.replace, []

def replace_or_die(source, target):
    if len(written) == 5:
        os.truncate(source, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    written.append(replace(source, target))

os.replace = replace_or_die
engine = catlass_ep.LLM(sys.argv[1], threads=1, prompt_cache=sys.argv[2])._engine
list(engine.follow([engine.request(json.loads(sys.argv[3]), SamplingParams(1))]))
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_kill_in_the_middle_of_a_save_loses_nothing_else(model, cache):
    engine = opened(model, cache, prefix_mb=0)
    ask(engine, TOKENS)
    command = [sys.executable, "-c", KILLED_IN_THE_SIXTH_PIECE, model, cache, json.dumps(OTHER_TOKENS)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    requests = [ask(engine, prompt) for prompt in (TOKENS, OTHER_TOKENS, OTHER_TOKENS)]
    assert [request.reused for request in requests] == [1408, 640, 1408]
    assert_as_computed(engine, *requests)
    assert {path.name for path in cache.glob("*/*")} - {path.name for path in pieces_in(cache)} <= {"lock"}


@pytest.mark.slow
def test_the_command_saves_before_it_exits_and_processes_share_a_folder(
    tiny_checkpoint, tmp_path, cache, cli
):
    model = export_llm(tiny_checkpoint, tmp_path / "model", method="rtn")
    flags = ["generate", model, "--threads", "1", "-n", "4", "--prompt-cache", cache, "-p"]
    texts = ["abc" * 200, "xyz" * 200]
    commands = [[sys.executable, "-m", "catlass_ep", *flags, text] for text in texts]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    answers = [process.communicate()[0] for process in processes]
    for text, answer in zip(texts, answers, strict=True):
        status, out, err = cli(*flags, text)
        assert (status, out.encode()) == (0, answer) and "after 512 in the cache" in err


def test_the_stored_format(cache, monkeypatch):
    """The fixture is what this test writes if it does not copy the fixture first."""
    monkeypatch.setattr(store, "_identity", lambda *_: "any build")
    engine = opened(FIXTURES / "export_v4", cache, {"compute": "fp32"})
    shutil.copytree(FIXTURES / "saved_prompts_v1", cache, dirs_exist_ok=True)
    request = ask(engine, TOKENS[:520])
    computed = answered(engine, TOKENS[:520], PARAMS, owner=None)
    assert (request.reused, request.tokens) == (512, computed.tokens)
    found, expected = ([token.logprob for token in each.logprobs] for each in (request, computed))
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-3)


def test_what_cannot_be_saved_is_refused(model, tmp_path, cache, cli):
    (tmp_path / "file").touch()
    for source, settings, message in [
        (model / "model.onnx", {"prompt_cache": cache}, "needs a graph with pages"),
        (model, {"prompt_cache": tmp_path / "file"}, "cannot keep saved prompts in"),
        (model, {"prompt_cache": True}, "prompt_cache is True, but must be a folder"),
        (model, {"prompt_cache": cache, "prompt_cache_mb": 0}, "prompt_cache_mb is 0"),
    ]:
        with pytest.raises(InputError, match=message):
            LLM(source, **settings)
    assert_refused(cli("generate", model, "-p", "a", "--prompt-cache", ""), "prompt_cache is ''")
