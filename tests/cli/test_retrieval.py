"""The server's paths for search: embeddings, reranking and tokenizing."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import transformers
from fuzz.server import call
from models import TEMPLATE, assert_refused
from numpy.testing import assert_allclose
from saved_encoders import SAVED, recorded
from servers import HELLO, serving

from catlass_ep._cli.main import _parser
from catlass_ep._cli.served_models import open_catalog
from catlass_ep._serve.app import make_app
from catlass_ep.export import export_llm

VECTORS = recorded("embedding_gemma")
SCORES = recorded("qwen3_classifier_reranker")
QUERY = SCORES["queries"][0]
# The last of the recorded texts is too long for its model.
*SHORT_TEXTS, LONG_TEXT = VECTORS["texts"]
*SHORT_DOCUMENTS, LONG_DOCUMENT = SCORES["texts"]
SMALLEST = {
    "embeddings": {"model": "embedder", "input": "a"},
    "rerank": {"model": "reranker", "query": "a", "documents": ["b"]},
    "tokenize": {"model": "language", "prompt": "a"},
    "detokenize": {"model": "language", "tokens": [1]},
}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return export_llm(SAVED / "embedding_gemma", tmp_path_factory.mktemp("embedder"), "none")


@pytest.fixture(scope="module")
def server(tiny_export, embedder):
    reranker = SAVED / "qwen3_classifier_reranker"
    with serving(f"language={tiny_export}", f"embedder={embedder}", f"reranker={reranker}") as started:
        yield started


def embedded(server, texts, **fields):
    reply = server.client.embeddings.create(model="embedder", input=texts, extra_body=fields)
    return np.array([entry.embedding for entry in reply.data])


def reranked(server, documents, **fields):
    return server.answer("rerank", {"model": "reranker", "query": QUERY, "documents": documents} | fields)


def in_order_of_documents(reply):
    return [entry["relevance_score"] for entry in sorted(reply["results"], key=lambda entry: entry["index"])]


@pytest.mark.parametrize(
    ("fields", "prompt_name"),
    [
        ({}, ""),
        ({"prompt_name": "query"}, "query"),
        ({"input_type": "search_query"}, "query"),
        ({"input_type": "passage"}, "document"),
        ({"task": "retrieval.passage"}, "document"),
        ({"instruction": "title: none | text: "}, "document"),
    ],
)
def test_embeddings_take_the_models_prompts(server, fields, prompt_name):
    found = embedded(server, VECTORS["texts"], truncate=True, **fields)
    assert_allclose(found, VECTORS["by_prompt_name"][prompt_name], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate": "END"}, slice(78)),
        ({"truncation": True}, slice(78)),
        ({"truncate_prompt_tokens": -1}, slice(78)),
        ({"truncate_prompt_tokens": 7}, slice(5)),
        ({"truncate": "START"}, slice(-78, None)),
        ({"truncate": True, "truncation_direction": "Left"}, slice(-78, None)),
    ],
)
def test_each_way_to_ask_for_truncation(server, fields, kept):
    """Each letter is a token, and two more go around them."""
    text = "abcdefghijklm" * 7
    assert np.array_equal(embedded(server, text, **fields), embedded(server, text[kept]))


def test_the_server_may_truncate_for_clients_that_cannot_ask(embedder):
    app = make_app(
        open_catalog(_parser().parse_args(["serve", str(embedder), "--truncate", "--threads=1"])), 1
    )

    def ask(**fields):
        return asyncio.run(call(app, "embeddings", json.dumps({"input": LONG_TEXT} | fields).encode()))

    found = json.loads(ask()[1])["data"][0]["embedding"]
    assert_allclose(found, VECTORS["by_prompt_name"][""][-1], rtol=0, atol=2e-5)
    assert ask(truncate=False)[0] == ask(truncate="NONE")[0] == 400


def test_a_graph_without_its_pooling_is_served_with_the_flag(tmp_path, cli):
    folder = shutil.copytree(SAVED / "older", tmp_path / "bare")
    (folder / "modules.json").unlink()
    assert_refused(cli("serve", folder), "how to pool")
    assert_refused(cli("serve", folder, "--pooling=mean"), "--encoder")
    arguments = ["serve", f"--encoder={folder}", f"--pooling={SAVED / 'older'}", "--threads=1"]
    app = make_app(open_catalog(_parser().parse_args(arguments)), 1)
    reply = json.loads(asyncio.run(call(app, "embeddings", b'{"input": "a cat"}'))[1])
    assert_allclose(reply["data"][0]["embedding"], recorded("older")["by_prompt_name"][""][0], atol=2e-5)


def test_reranking_gives_the_librarys_scores_the_best_first(server):
    expected = SCORES["by_prompt_name"][""][0]
    reply = reranked(server, SCORES["texts"], truncate=True)
    assert_allclose(in_order_of_documents(reply), expected, rtol=0, atol=2e-5)
    best_first = np.argsort(expected)[::-1].tolist()
    assert [entry["index"] for entry in reply["results"]] == best_first
    assert [entry["document"]["text"] for entry in reply["results"]] == [
        SCORES["texts"][i] for i in best_first
    ]
    objects = [{"text": text} for text in SCORES["texts"]]
    top = reranked(server, objects, truncate=True, top_n=2, return_documents=False)
    assert top["results"] == [{k: x[k] for k in ("index", "relevance_score")} for x in reply["results"][:2]]
    assert top["usage"] == reply["usage"] and reply["model"] == "reranker"
    assert reranked(server, [])["results"] == []


@pytest.mark.parametrize("fields", [{"prompt_name": "cows"}, {"instruction": "all cows"}])
def test_reranking_takes_a_prompt(server, fields):
    found = in_order_of_documents(reranked(server, SHORT_DOCUMENTS, **fields))
    assert_allclose(found, SCORES["by_prompt_name"]["cows"][0][:-1], rtol=0, atol=2e-5)


def test_reranking_as_the_clients_of_cohere_and_of_tei_ask(server):
    body = {"model": "reranker", "query": QUERY}
    status, text = server.ask("/v2/rerank", body | {"documents": [LONG_DOCUMENT], "max_tokens_per_doc": 2})
    (cut,) = in_order_of_documents(json.loads(text))
    assert (status, [cut]) == (200, in_order_of_documents(reranked(server, ["every good"])))
    _, text = server.ask("/rerank", body | {"texts": ["every good"], "return_text": True})
    assert json.loads(text) == [{"index": 0, "score": cut, "text": "every good"}]


@pytest.mark.parametrize("model", ["language", "embedder"])
def test_tokens_are_those_of_transformers(server, model, tiny_checkpoint):
    folder = tiny_checkpoint if model == "language" else SAVED / "embedding_gemma"
    library = transformers.AutoTokenizer.from_pretrained(folder)
    text = "a cat"
    ids = library.encode(text)
    plain = library.encode(text, add_special_tokens=False)
    reply = server.answer("tokenize", {"model": model, "prompt": text, "return_token_strs": True})
    assert (reply["tokens"], reply["count"]) == (ids, len(ids))
    assert reply["token_strs"] == library.convert_ids_to_tokens(ids)
    assert server.answer("tokenize", {"model": model, "content": text})["tokens"] == plain
    assert server.answer("detokenize", {"model": model, "tokens": ids})["prompt"] == library.decode(ids)
    assert json.loads(server.ask("/detokenize", {"model": model, "tokens": plain})[1])["content"] == text


def test_a_piece_that_is_part_of_a_character_comes_as_bytes(server):
    reply = server.answer("tokenize", {"model": "language", "content": "aé", "with_pieces": True})
    assert [token["piece"] for token in reply["tokens"]] == ["a", [0xC3], [0xA9]]


def test_messages_give_the_prompt_of_a_chat(server, tiny_checkpoint):
    library = transformers.AutoTokenizer.from_pretrained(tiny_checkpoint)
    body = {"model": "language", "messages": HELLO}
    library.chat_template = TEMPLATE.replace("assistant:", "{{ 'assistant:' if add_generation_prompt }}")
    for adds in (True, False):
        found = server.answer("tokenize", body | {"add_generation_prompt": adds})["tokens"]
        assert found == library.apply_chat_template(HELLO, add_generation_prompt=adds)["input_ids"]
    usage = server.answer("chat/completions", body | {"max_tokens": 1})["usage"]
    assert server.answer("tokenize", body)["count"] == usage["prompt_tokens"]


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        ("embeddings", {"model": "reranker"}, "model", "use /v1/rerank"),
        ("embeddings", {"input": ["a", LONG_TEXT]}, "input", "input[1] comes to more"),
        ("embeddings", {"input": "a" * 400_001, "truncate": True}, "input", "400,000"),
        ("embeddings", {"input": "\ud800"}, "input", "Unicode"),
        ("embeddings", {"truncate_prompt_tokens": 2}, "input", "leave no room"),
        ("embeddings", {"instruction": "a" * 79}, "input", "comes to more"),
        ("embeddings", {"truncate": "MIDDLE"}, "truncate", "START or END"),
        ("embeddings", {"prompt_name": "poem"}, "prompt_name", "choose from query, document"),
        ("embeddings", {"input_type": "poem"}, "input_type", "choose from query, document"),
        ("embeddings", {"prompt_name": "query", "input_type": "query"}, "input_type", "only one"),
        ("embeddings", {"output_dimension": 17}, "output_dimension", "have 16"),
        ("embeddings", {"add_special_tokens": False}, "add_special_tokens", "must be true"),
        ("rerank", {"model": "embedder"}, "model", "use /v1/embeddings"),
        ("rerank", {"documents": None}, "documents", "no documents"),
        ("rerank", {"documents": [{"title": "a"}]}, "documents[0]", "the field text"),
        ("rerank", {"documents": ["a", LONG_DOCUMENT]}, "documents", "documents[1] comes to more"),
        ("rerank", {"documents": ["a"] * 2049}, "documents", "the limit is 2,048"),
        ("rerank", {"query": "a" * 4000, "documents": ["b"] * 1000}, "documents", "4,000,000"),
        ("rerank", {"texts": ["a"]}, "texts", "only one"),
        ("rerank", {"top_n": -1}, "top_n", "-1"),
        ("tokenize", {"prompt": None}, "prompt", "no prompt, content or messages"),
        ("tokenize", {"prompt": "a" * 1_000_001}, "prompt", "1,000,000"),
        ("tokenize", {"parse_special": False}, "parse_special", "cannot be changed"),
        ("tokenize", {"model": "embedder", "prompt": None, "messages": HELLO}, "messages", "an encoder"),
        ("detokenize", {"tokens": [1, 9999]}, "tokens", "the id 9999"),
        ("detokenize", {"tokens": [-1]}, "tokens[0]", "-1"),
    ],
)
def test_refusals_name_the_field(server, path, fields, param, words):
    error = server.refusal(path, SMALLEST[path] | fields)
    assert error["param"] == param and words in error["message"]
