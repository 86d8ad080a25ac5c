"""`serve A B C`: names, loading on first use, and the budget of memory."""

import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import pytest
from in_process import ask, catalog_for, loaded
from models import assert_refused
from servers import ENCODER, HELLO, serving

from catlass_ep import LLM
from catlass_ep._model.footprint import weight_bytes
from catlass_ep._serve.app import make_app
from catlass_ep._serve.errors import Refusal
from catlass_ep._serve.loader import Loader, Offer
from catlass_ep._serve.models import LanguageModel, Model
from catlass_ep.export import export_llm


@pytest.fixture(scope="module")
def other_export(tiny_checkpoint, tmp_path_factory):
    return export_llm(tiny_checkpoint, tmp_path_factory.mktemp("other") / "other", "mxfp4", method="rtn")


def test_each_name_gets_its_own_model_on_first_use(tiny_export, other_export):
    app = make_app(catalog_for(f"first={tiny_export}", other_export, ENCODER), 4)
    assert loaded(app) == []
    scores = []
    for name, folder in {"other": other_export, "first": tiny_export}.items():
        reply = ask(app, "completions", model=name, prompt="Hello", logprobs=0, temperature=0)[1]
        expected = LLM(folder, threads=1).generate("Hello", 16, chat_template=False)
        assert (reply["model"], reply["choices"][0]["text"]) == (name, expected)
        scores.append(reply["choices"][0]["logprobs"]["token_logprobs"])
    assert scores[0] != scores[1]
    assert loaded(app) == ["first", "other"]
    # Only one model can serve this path, so the request need not name it.
    assert ask(app, "embeddings", input="a")[1]["model"] == "encoder_v3"


def test_a_request_opens_nothing_that_the_command_did_not_name(tiny_export, other_export):
    catalog = catalog_for(f"first={tiny_export}", f"second={tiny_export}", ENCODER)
    app = make_app(catalog, 4)
    for name in (str(other_export), str(tiny_export), "owner/name", "../first", "First", "encoder_v3"):
        status, reply = ask(app, "completions", model=name, prompt="a")
        assert (status, reply["error"]["code"]) == (404, "model_not_found")
        assert reply["error"]["message"].endswith("only 'first', 'second'")
    for body, words in [({}, "one of 'first', 'second'"), ({"model": ["first"]}, "must be a text")]:
        status, reply = ask(app, "completions", prompt="a", **body)
        assert status == 400 and words in reply["error"]["message"]
    assert catalog.loader.loads == 0


def test_one_model_is_loaded_at_once_and_takes_any_name(tiny_export, tmp_path):
    folders = [shutil.copytree(source, tmp_path / source.name / "out") for source in (tiny_export, ENCODER)]
    app = make_app(catalog_for(folders[0], "--encoder", folders[1]), 4)
    assert loaded(app) == ["out", "out-encoder"]
    assert ask(app, "completions", model="gpt-4", prompt="a")[1]["model"] == "out"
    assert ask(app, "embeddings", model="out", input="a")[1]["model"] == "out-encoder"


def test_wrong_arguments_are_refused_at_the_start(tiny_export, other_export, tmp_path, cli):
    assert_refused(cli("serve", f"a={tiny_export}", f"a={other_export}"), "2 models are named 'a'")
    assert_refused(cli("serve", f"={tiny_export}"), "NAME=MODEL")
    assert_refused(cli("serve", tiny_export, tmp_path), "no exported model")
    assert_refused(cli("serve", tiny_export, other_export, "--draft", tiny_export), "but 2 are given")
    assert_refused(cli("serve", tiny_export, other_export, "-o", "colour=red"), "colour")
    assert_refused(cli("serve", tiny_export, "--memory-mb=0"), "--memory-mb is 0")


def test_a_budget_below_one_model_is_refused(smollm, cli):
    assert_refused(cli("serve", f"big={smollm('w4a8')}", "--memory-mb=50"), "the weights of big alone take")


def test_a_model_that_fails_to_load_harms_no_other(tiny_export, tmp_path, capfd):
    folder = shutil.copytree(tiny_export, tmp_path / "private")
    app = make_app(catalog_for(f"a={folder}", f"b={tiny_export}"), 4)
    folder.rename(tmp_path / "away")
    status, reply = ask(app, "completions", model="a", prompt="a")
    assert status == 503 and "private" not in reply["error"]["message"]
    assert str(folder) in capfd.readouterr().err
    assert ask(app, "completions", model="b", prompt="a")[0] == 200
    (tmp_path / "away").rename(folder)
    assert ask(app, "completions", model="a", prompt="a")[0] == 200


def test_an_unloaded_model_is_freed_whatever_its_requests_did(tiny_export):
    catalog = catalog_for(f"a={tiny_export}", f"b={tiny_export}")
    catalog.loader._budget_bytes = 1.5 * weight_bytes(tiny_export)
    app = make_app(catalog, 4)
    with catalog.using(LanguageModel, {"model": "a"}, lambda: False) as model:
        runner = weakref.ref(model.engine.runner)
    del model
    chat = partial(ask, app, "chat/completions", model="a", messages=HELLO)
    assert chat(max_tokens=5, logprobs=True, response_format={"type": "json_object"})[0] == 200
    assert chat(max_tokens=5, logit_bias={"99999": 1})[0] == 400
    assert catalog.loader.held_bytes() > weight_bytes(tiny_export)
    assert ask(app, "completions", model="b", prompt="a")[0] == 200
    assert loaded(app) == ["b"] and runner() is None


def test_the_command_serves_several(tiny_export, other_export):
    with serving(f"org/first={tiny_export}", other_export, ENCODER) as server:
        models = {model.id: model.kind for model in server.client.models.list()}
        assert models == {"org/first": "language model", "other": "language model", "encoder_v3": "encoder"}
        assert (
            server.client.chat.completions.create(model="other", messages=HELLO, max_tokens=1).model
            == "other"
        )
        assert server.metric("model_loads") == 1 and server.metric("model_bytes") > weight_bytes(other_export)


@dataclass(frozen=True)
class Growing(Model):
    cache: list = field(default_factory=list)
    vocabulary = None
    longest = 0

    @property
    def cache_bytes(self):
        return sum(self.cache)


class Shelf:
    """Models named by letters, of 10 bytes each."""

    def __init__(self, names, budget):
        self.opened = []
        self.offers = {name: Offer((name,), Model, 10, partial(self._open, name)) for name in names}
        self.loader = Loader(self.offers.values(), budget)

    def _open(self, name):
        self.opened.append(name)
        return {name: Growing(name)}

    def using(self, name, is_abandoned=lambda: False):
        return self.loader.using(self.offers[name], is_abandoned)

    def use(self, name, is_abandoned=lambda: False):
        with self.using(name, is_abandoned):
            return self.loaded

    @property
    def loaded(self):
        return "".join(name for name, offer in self.offers.items() if self.loader.is_loaded(offer))

    def await_state(self, name, **state):
        slot = self.loader._slots[self.offers[name]]
        deadline = time.monotonic() + 120
        while any(getattr(slot, key) != value for key, value in state.items()):
            assert time.monotonic() < deadline
            time.sleep(0.005)


def test_the_model_unused_longest_leaves_first_and_a_busy_one_last():
    shelf = Shelf("abc", 25)
    assert [shelf.use(name) for name in "abac"] == ["a", "ab", "ab", "ac"]
    with shelf.using("a"):
        assert [shelf.use(name) for name in "cb"] == ["ac", "ab"]


def test_a_grown_cache_pushes_idle_models_out():
    shelf = Shelf("ab", 25)
    shelf.use("a")
    with shelf.using("b") as models:
        models["b"].cache.append(100)
    assert shelf.loaded == "b"


def test_a_stream_of_requests_for_one_model_cannot_starve_another():
    shelf = Shelf("ab", 10)
    with ThreadPoolExecutor(4) as pool, ExitStack() as first:
        first.enter_context(shelf.using("a"))
        waiting = [pool.submit(shelf.use, "b") for _ in range(3)]
        shelf.await_state("b", waiting=3)
        shelf.await_state("a", is_leaving=True)
        waiting.append(pool.submit(shelf.use, "a"))
        shelf.await_state("a", waiting=1)
        first.close()
        assert [result.result() for result in waiting] == ["b", "b", "b", "a"]
    assert shelf.opened == ["a", "b", "a"]


def test_a_client_that_leaves_while_it_waits_loads_nothing():
    shelf = Shelf("ab", 10)
    has_left = threading.Event()
    with ThreadPoolExecutor(1) as pool, shelf.using("a"):
        waiting = pool.submit(shelf.use, "b", has_left.is_set)
        shelf.await_state("a", is_leaving=True)
        has_left.set()
        with pytest.raises(Refusal, match="the client left"):
            waiting.result()
        assert shelf.use("a") == "a"
    assert shelf.opened == ["a"]
