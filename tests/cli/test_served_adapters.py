"""`serve --adapter` and `serve --prompt-cache`."""

import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
from in_process import ask, catalog_for, loaded
from models import assert_refused
from servers import ENCODER, HELLO, KEY, OTHER_KEY, serving

from catlass_ep import LLM
from catlass_ep._model.footprint import weight_bytes
from catlass_ep._serve.app import make_app
from catlass_ep._serve.models import LanguageModel

OLD_EXPORT = Path(__file__).parents[1] / "fixtures" / "export_v4"
GREEDY = {"temperature": 0, "max_tokens": 8}
LONG_PROMPT = list(range(200)) * 3


def completed(app, model):
    status, reply = ask(app, "completions", model=model, prompt="Hello", logprobs=0, **GREEDY)
    assert (status, reply["model"]) == (200, model)
    return reply["choices"][0]["logprobs"]["token_logprobs"]


def test_model_chooses_the_adapter_on_every_path(tiny_export, tiny_adapters):
    sources = {"base": None, "sql": tiny_adapters[0], "org/poems": tiny_adapters[1]}
    llm = LLM(tiny_export, threads=1)
    flags = [f"--adapter={name}={source}" for name, source in sources.items() if source]
    with serving(f"base={tiny_export}", *flags) as server:
        client = server.client
        other = anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key=KEY)

        def answers(name):
            chat = client.chat.completions.create(model=name, messages=HELLO, **GREEDY)
            response = client.responses.create(model=name, input=HELLO, temperature=0, max_output_tokens=8)
            message = other.messages.create(model=name, messages=HELLO, max_tokens=8, extra_body=GREEDY)
            plain = server.answer("completions", {"model": name, "prompt": "Hello", **GREEDY})
            assert {chat.model, response.model, message.model, plain["model"]} == {name}
            texts = [chat.choices[0].message.content, response.output_text, message.content[0].text]
            return set(texts), plain["choices"][0]["text"]

        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(answers, sources))
        for (texts, continuation), source in zip(found, sources.values(), strict=True):
            assert texts == {llm.chat(HELLO, max_new_tokens=8, temperature=0, adapter=source).text}
            assert continuation == llm.generate("Hello", 8, chat_template=False, adapter=source)
        assert len({texts.pop() for texts, _ in found}) == 3

        models = [(model.id, model.parent, model.loaded) for model in client.models.list()]
        assert models == [("base", None, True), ("sql", "base", True), ("org/poems", "base", True)]
        assert server.metric("model_loads") == 1
        for name in ("gpt-4", str(tiny_adapters[2]), str(tiny_adapters[0]), "sql@base"):
            body = {"model": name, "messages": HELLO, "max_tokens": 1}
            assert server.refusal("chat/completions", body, 404)["code"] == "model_not_found"
            assert server.refusal("messages", body, 404)["type"] == "not_found_error"
            server.refusal("responses", {"model": name, "input": "a"}, 404)


def test_adapters_count_in_the_budget_and_load_and_unload_with_their_model(tiny_export, tiny_adapters):
    flags = ["--adapter", f"x@a={tiny_adapters[0]}", "--adapter", f"y@b={tiny_adapters[1]}"]
    catalog = catalog_for(f"a={tiny_export}", f"b={tiny_export}", *flags)
    stored = (tiny_adapters[0] / "adapter_model.safetensors").stat().st_size
    assert stored / 4 < catalog.offers["x"].weight_bytes - weight_bytes(tiny_export) < stored
    catalog.loader._budget_bytes = 1.5 * weight_bytes(tiny_export)
    app = make_app(catalog, 4)
    first = completed(app, "x")
    assert loaded(app) == ["a", "x"]
    with catalog.using(LanguageModel, {"model": "x"}, lambda: False) as model:
        adapter = weakref.ref(model.adapter)
    del model
    assert first != completed(app, "y") != completed(app, "b")
    assert loaded(app) == ["b", "y"] and adapter() is None
    assert completed(app, "x") == first != completed(app, "a")
    assert catalog.loader.loads == 3


def test_an_adapter_is_named_after_its_folder(tiny_export, tiny_adapters, tmp_path):
    folder = shutil.copytree(tiny_adapters[0], tmp_path / "rank=4@step 9")
    app = make_app(catalog_for(f"base={tiny_export}", "--encoder", ENCODER, "--adapter", folder), 4)
    assert loaded(app) == ["base", "rank=4@step 9", "encoder_v3"]


def test_wrong_flags_are_refused_at_the_start(tiny_export, tiny_adapters, tmp_path, cli):
    adapter = tiny_adapters[0]
    two = [f"a={tiny_export}", f"b={tiny_export}"]
    (tmp_path / "file").touch()
    for flags, words in [
        ([*two, f"--adapter=x={adapter}"], "as in --adapter x@a="),
        ([*two, f"--adapter=x@c={adapter}"], "is for 'c', but the models are named 'a', 'b'"),
        ([*two, f"--adapter=x@={adapter}"], "NAME@MODEL=ADAPTER"),
        ([*two, "--adapter=x="], "NAME=ADAPTER"),
        ([*two, f"--adapter=b@a={adapter}"], "name 'b' is taken"),
        ([tiny_export, *(f"--adapter={folder}" for folder in tiny_adapters)], "name 'adapter' is taken"),
        ([*two, f"e={ENCODER}", f"--adapter=x@e={adapter}"], "only language models"),
        ([*two, f"--adapter=x@b={tmp_path}"], "has no adapter_config.json"),
        ([*two, f"old={OLD_EXPORT}", f"--adapter=x@old={adapter}"], "takes no adapters"),
        ([*two, f"--prompt-cache={tmp_path / 'file'}"], "cannot keep saved prompts"),
        ([*two, f"--prompt-cache={tmp_path}", "--prompt-cache-mb=0"], "--prompt-cache-mb is 0"),
        ([*two, f"c={tiny_export / 'model.onnx'}", f"--prompt-cache={tmp_path}"], "a graph with pages"),
    ]:
        assert_refused(cli("serve", "--port=0", *flags), words)


def test_a_restarted_server_finds_each_models_and_each_keys_own_prompts(
    tiny_export, paged_export, tiny_adapters, tmp_path
):
    flags = [f"a={tiny_export}", f"b={paged_export}", f"--adapter=x@a={tiny_adapters[0]}"]
    flags.append(f"--prompt-cache={tmp_path}")

    def complete(server, model, key=KEY, **fields):
        body = {"model": model, "prompt": LONG_PROMPT, "logprobs": 0, **GREEDY, **fields}
        reply = server.answer("completions", body, Authorization=f"Bearer {key}")
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["logprobs"]

    with serving(*flags) as server:
        before = [complete(server, model) for model in "abx"]
        server.process.terminate()
        server.process.wait(60)
    assert [cached for cached, _ in before] == [0, 0, 0]
    with serving(*flags) as server:
        assert complete(server, "a", OTHER_KEY)[0] == complete(server, "a", cache_salt="mine")[0] == 0
        assert [complete(server, model) for model in "abx"] == [(512, scores) for _, scores in before]


def test_several_models_share_the_size(tiny_export, paged_export, tmp_path):
    flags = [f"--prompt-cache={tmp_path}", "--prompt-cache-mb=1"]
    catalog = catalog_for(f"a={tiny_export}", f"b={paged_export}", *flags)
    app = make_app(catalog, 4)

    def save_prompts(name):
        for first in range(8):
            assert ask(app, "completions", model=name, prompt=[first, *LONG_PROMPT], max_tokens=1)[0] == 200
        with catalog.using(LanguageModel, {"model": name}, lambda: False) as model:
            model.engine.client.scheduler.transfers.writer.wait()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(save_prompts, "ab"))
    assert 0.8e6 < sum(path.stat().st_size for path in tmp_path.glob("*/*")) <= 1e6
