"""Runs the manual's examples for the openai and anthropic packages. The other clients are not installed."""

from replies import call
from scripted_server import KEY, scripted_server
from test_manual import ROOT, blocks


def test_the_examples_need_only_the_address_and_the_key(reasoning_export, monkeypatch, capsys):
    examples = blocks(ROOT / "docs" / "apis.md", "py")[:3]
    with scripted_server(reasoning_export) as server:
        for name, client in {"OPENAI": server.openai, "ANTHROPIC": server.anthropic}.items():
            monkeypatch.setenv(f"{name}_BASE_URL", str(client.base_url))
            monkeypatch.setenv(f"{name}_API_KEY", KEY)
        with server.saying("</think>Who knows?", call(city="Oslo"), "It rains.") as prompts:
            exec("\n".join(examples), {})
    assert capsys.readouterr().out == "Who knows?\nIt rains.\n"
    assert "tool\nrain" in prompts[-1]
