"""Starts `catlass-ep serve` in a process of its own on loopback, and talks to it."""

import contextlib
import http.client
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import openai
from models import TEMPLATE

ENCODER = Path(__file__).parents[1] / "fixtures" / "encoder_v3"
KEY = "a key for the tests"
OTHER_KEY = "another key"
HELLO = [{"role": "user", "content": "a private word"}]


def with_tools(export, folder):
    """A copy of the tiny export whose template shows tools."""
    shutil.copytree(export, folder)
    (folder / "chat_template.jinja").write_text(
        "{% if tools %}{{ tools | tojson }}<tool_call>{% endif %}" + TEMPLATE
    )
    return folder


class Server:
    def __init__(self, process):
        self.process = process
        url = json.loads(process.stdout.readline())["url"]
        self.client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.client.base_url.port, timeout=60)
        body = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {KEY}"} | headers
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, *arguments, **headers):
        with contextlib.closing(self.send(*arguments, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def answer(self, path, body, **headers):
        status, text = self.ask(f"/v1/{path}", body, **headers)
        assert status == 200, text
        return json.loads(text)

    def refusal(self, path, body, status=400):
        found, text = self.ask(f"/v1/{path}", body)
        assert found == status, text[:400]
        return json.loads(text)["error"]

    def metric(self, name):
        lines = self.ask("/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"catlass_ep_{name}"))

    def resident_megabytes(self):
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * 4096 / 1e6

    def await_in_flight(self, count):
        deadline = time.monotonic() + 60
        while self.metric("requests_in_flight") != count:
            assert time.monotonic() < deadline
            time.sleep(0.02)


@contextlib.contextmanager
def serving(*arguments, **seconds):
    """`seconds` replace the waiting times of the module `connections`."""
    script = (
        "import runpy, signal, catlass_ep._serve.connections as module;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"  # a background job inherits "ignore"
        f"vars(module).update({seconds}); runpy.run_module('catlass_ep', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "serve", *arguments, "--port=0", "--json", "--threads=1"]
    environment = os.environ | {"CATLASS_EP_API_KEY": f"{KEY}, {OTHER_KEY}"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            yield Server(process)
        finally:
            process.kill()
