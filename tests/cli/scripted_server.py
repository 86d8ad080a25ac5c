"""A server in this process, so that a test can script its model and read the prompts that reach it."""

import contextlib
import json
import socket
import threading
from unittest import mock

import anthropic
import openai
import pydantic
import uvicorn
from fuzz.server import catalog_of
from replies import END, call, scripted

from catlass_ep import LLM, InputError
from catlass_ep._engine.sampling import Sampler
from catlass_ep._serve import transport
from catlass_ep._serve.app import make_app
from catlass_ep._serve.models import LanguageModel

KEY = "a key"
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"Oslo": "rain", "Rome": "sun", "Bern": "snow"}
# A model's replies in a loop of tool calls.
LOOP = [
    f"Two cities.</think>I will look.\n{call(city='Oslo')}\n{call(city='Rome')}",
    f"One more.</think>{call(city='Bern')}",
    "Done.</think>Take a coat.",
]


class ScriptedServer:
    def __init__(self, llm, url):
        self.llm = llm
        self.engine = llm._engine
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0)

    @contextlib.contextmanager
    def saying(self, *replies):
        """The model gives these replies in turn. Yields a list, which gets the text of each prompt."""
        prompts = []
        tokenizer = self.engine.tokenizer
        request = self.engine.request

        def recorded(ids, *arguments, **keywords):
            prompts.append(tokenizer.decode(ids, tokenizer.added_ids))
            return request(ids, *arguments, **keywords)

        with scripted(self.llm, END.join(replies)), mock.patch.object(self.engine, "request", recorded):
            yield prompts


@contextlib.contextmanager
def scripted_server(folder):
    llm = LLM(folder, threads=1)
    app = make_app(catalog_of(LanguageModel("tiny", llm._engine)), 4, [KEY])
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield ScriptedServer(llm, f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()


def checked_events(raw_response, specification):
    """The events of a stream, each checked against a client's type, which the client itself does not do."""
    adapter = pydantic.TypeAdapter(specification)
    events = []
    for text in raw_response.http_response.read().decode().removesuffix("\n\n").split("\n\n"):
        if text.startswith(":"):
            continue
        name, data = text.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
        if events[-1]["type"] != "ping":
            adapter.validate_python(events[-1])
    return events


def stall_and_fail(monkeypatch):
    """No token comes until the returned event is set, and the answer then fails."""
    may_fail = threading.Event()

    def fail(*_):
        may_fail.wait(60)
        raise InputError("no luck")

    monkeypatch.setattr(Sampler, "pick", fail)
    monkeypatch.setattr(transport, "KEEP_ALIVE_SECONDS", 0.01)
    return may_fail
