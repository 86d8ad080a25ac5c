"""The server's page in Chromium. `make test-page` runs these, since they need that browser on the PATH."""

import contextlib
import shutil
import socket
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import uvicorn
from fuzz.server import catalog_of
from models import SEEING_EXPORT
from playwright.sync_api import expect, sync_playwright
from replies import export_reasoning_model, scripted
from seeing_models import data_url, file_bytes, noise
from servers import KEY

from catlass_ep import LLM
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.sampling import Sampler
from catlass_ep._serve.app import make_app
from catlass_ep._serve.models import LanguageModel

MARKUP = '<img src="x" onerror="document.title=1"><script>document.title=1</script> **a** &amp; é🦊'
NAME = "<b>tiny</b>"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return LLM(export_reasoning_model(tmp_path_factory), threads=1)


@contextlib.contextmanager
def served(llm):
    app = make_app(catalog_of(LanguageModel(NAME, llm._engine)), 4, [KEY])
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def url(llm):
    with served(llm) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need chromium, such as Debian's package of that name"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path) as started:
        yield started


@pytest.fixture
def visit(browser, url):
    """The page, before its key is entered. It may neither throw an error nor ask any other server."""
    with browser.new_context() as context:
        seen = SimpleNamespace(page=context.new_page(), requests=[], errors=[])
        seen.page.set_default_timeout(60_000)
        seen.page.on("request", lambda request: seen.requests.append(request))
        seen.page.on("pageerror", lambda error: seen.errors.append(error))
        seen.page.goto(url)
        yield seen
        assert seen.errors == []
        assert all(request.url.startswith(url) for request in seen.requests)


@pytest.fixture
def page(visit):
    enter_key(visit.page, KEY)
    expect(visit.page.get_by_role("button", name="Send")).to_be_enabled()
    return visit.page


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Connect").click()


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def converse(page, llm, question, script):
    count = page.locator(".answer").count()
    with scripted(llm, script):
        send(page, question)
        answer = page.locator(".answer").nth(count)
        expect(answer.locator("footer")).to_contain_text("written")
    return answer


def last_chat(visit):
    return [request for request in visit.requests if request.url.endswith("completions")][-1].post_data_json


def test_the_page_asks_for_the_key_and_stores_none(visit):
    page = visit.page
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.get_by_role("alert")).to_be_hidden()
    enter_key(page, "a wrong key")
    expect(page.get_by_role("alert")).to_have_text("the API key is missing or wrong")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    enter_key(page, KEY)
    expect(page.get_by_label("Model")).to_have_value(NAME)
    expect(page.get_by_label("API key")).to_be_hidden()
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


def test_markup_stays_text_and_reasoning_is_folded(page, llm):
    answer = converse(page, llm, MARKUP, f"I think {MARKUP}</think>{MARKUP}")
    assert page.locator(".user").inner_text() == MARKUP
    assert answer.locator("> .text").inner_text() == MARKUP
    reasoning = answer.locator("details .text")
    expect(reasoning).to_be_hidden()
    answer.get_by_text("Reasoning").click()
    assert reasoning.inner_text() == f"I think {MARKUP}"
    assert page.locator("body img, body script, body b").count() == 0
    assert page.title() == "catlass_ep"


def test_the_settings_and_the_history_are_sent(visit, page, llm):
    converse(page, llm, "One", "Hm</think>Two")
    assert set(last_chat(visit)) == {"model", "messages", "stream", "stream_options"}
    page.get_by_label("System prompt").fill("Be brief")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("3")
    page.get_by_role("combobox", name="Reasoning").select_option("off")
    answer = converse(page, llm, "Three", "Four")
    expect(answer).to_contain_text("3 written")
    expect(answer).to_contain_text("cut off")
    sent = last_chat(visit)
    assert (sent["temperature"], sent["max_tokens"], sent["reasoning_effort"]) == (0, 3, "none")
    assert [message["content"] for message in sent["messages"]] == ["Be brief", "One", "Two", "Three"]
    page.get_by_role("button", name="New chat").click()
    converse(page, llm, "Five", "Six")
    assert len(last_chat(visit)["messages"]) == 2


@contextlib.contextmanager
def pausing_after(count):
    """The engine waits before it picks any further token, until the event that this yields is set."""
    may_go_on = threading.Event()
    picked = []
    pick = Sampler.pick

    def pausing(sampler, logits):
        if len(picked) >= count:
            may_go_on.wait()
        picked.append(pick(sampler, logits))
        return picked[-1]

    with mock.patch.object(Sampler, "pick", pausing):
        try:
            yield may_go_on
        finally:
            may_go_on.set()


def test_an_answer_streams_and_shows_its_rate(page, llm):
    page.get_by_role("combobox", name="Reasoning").select_option("off")
    with scripted(llm, "Hello there"), pausing_after(1) as may_go_on:
        send(page, "Hi")
        expect(page.locator(".answer > .text")).to_have_text("H")
        page.wait_for_timeout(50)
        may_go_on.set()
        expect(page.locator(".answer footer")).to_contain_text("tokens/s")
    expect(page.locator(".answer > .text")).to_have_text("Hello there")


def test_stop_cancels_the_request(page, llm):
    page.get_by_role("combobox", name="Reasoning").select_option("off")
    spy = mock.patch.object(Engine, "follow", autospec=True, side_effect=Engine.follow)
    with scripted(llm, "Hello there"), pausing_after(1), spy as follow:
        send(page, "Hi")
        expect(page.locator(".answer > .text")).to_have_text("H")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".answer footer")).to_have_text("Stopped")
        (request,) = follow.call_args.args[1]
        for _ in range(600):
            if not request.cancelled:
                page.wait_for_timeout(100)
        assert request.cancelled


def test_a_refusal_is_shown_and_the_message_is_kept(page):
    send(page, "word " * 1000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value("word " * 1000)
    assert page.locator("article").count() == 0


def test_a_narrow_screen_has_all_controls_and_never_scrolls_sideways(page, llm):
    page.set_viewport_size({"width": 320, "height": 560})
    converse(page, llm, "w" * 150, "</think>" + "m" * 300)
    widest = "Math.max(...[...document.querySelectorAll('body *')].map(e => e.getBoundingClientRect().right))"
    assert page.evaluate(widest) <= 320
    for name in ("Send", "New chat", "Settings"):
        expect(page.get_by_role("button", name=name)).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Temperature")).to_be_in_viewport()
    expect(page.get_by_role("row", name="QuantLinear").first).to_be_visible()
    assert page.evaluate(widest) <= 320


def test_a_pasted_or_dropped_picture_is_sent(browser):
    llm = LLM(SEEING_EXPORT, threads=1)
    urls = [data_url(noise(50, 40, seed)) for seed in range(3)]
    give = """([kind, type, bytes]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], "a file", { type }));
        const event = kind === "paste"
            ? new ClipboardEvent(kind, { clipboardData: transfer, bubbles: true })
            : new DragEvent(kind, { dataTransfer: transfer, bubbles: true });
        document.getElementById("message").dispatchEvent(event);
    }"""
    with served(llm) as url, browser.new_context() as context:
        page = context.new_page()
        page.goto(url)
        enter_key(page, KEY)
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        page.evaluate(give, ["drop", "application/pdf", [0]])
        expect(page.get_by_role("alert")).to_have_text("a file is no picture.")
        waiting = page.get_by_role("button", name="Remove this picture")
        for seed, kind in enumerate(["paste", "paste", "drop"]):
            page.evaluate(give, [kind, "image/png", list(file_bytes(noise(50, 40, seed)))])
            expect(waiting).to_have_count(seed + 1)
        waiting.nth(1).click()
        with page.expect_request("**/completions") as sent:
            converse(page, llm, "Look", "I see")
        *images, text = sent.value.post_data_json["messages"][0]["content"]
        assert [part["image_url"]["url"] for part in images] == urls[::2] and text["text"] == "Look"
        assert page.locator(".user img").evaluate_all("all => all.map(image => image.naturalWidth)") == [
            50,
            50,
        ]
        expect(waiting).to_have_count(0)

        page.evaluate(give, ["paste", "image/png", [0]])
        expect(waiting).to_have_count(1)
        send(page, "And this?")
        expect(page.get_by_role("alert")).to_contain_text("image 3 is no image")
        expect(waiting).to_have_count(1)
