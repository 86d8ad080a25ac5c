"""Encoder on graphs that optimum wrote, against the results of sentence-transformers."""

import shutil

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from saved_encoders import SAVED, assert_results_of, recorded

from catlass_ep import Encoder, InputError
from catlass_ep._provider.session import node_records

ENCODER_V3 = SAVED.parent / "encoder_v3"


@pytest.fixture
def bare(tmp_path):
    """As transformers.js has its models: a graph, a config and a tokenizer."""
    folder = shutil.copytree(SAVED / "every_pooling", tmp_path / "bare")
    for file in ("modules.json", "model.safetensors", "config_sentence_transformers.json"):
        (folder / file).unlink()
    return folder


@pytest.mark.parametrize("name", sorted(path.parents[1].name for path in SAVED.glob("*/onnx/model.onnx")))
def test_a_graph_gets_its_folders_pooling_and_prompts(name):
    encoder = Encoder(SAVED / name, threads=1)
    assert_results_of(name, encoder)
    assert any(node.runs for node in node_records(encoder._runner.session))


def test_a_graph_that_pools_is_not_pooled_again():
    assert_results_of("older", Encoder(SAVED / "older", file="onnx/pooled.onnx", threads=1))
    assert_results_of("older", Encoder(SAVED / "older" / "onnx" / "pooled.onnx", threads=1))


def test_the_original_model_may_say_how_to_pool(bare):
    assert_results_of("every_pooling", Encoder(bare, pooling=SAVED / "every_pooling", threads=1))


@pytest.mark.parametrize(("mode", "place"), [("lasttoken", 0), ("cls", 2), ("max", 4), ("mean", 5)])
def test_a_mode_of_pooling_gives_vectors_of_length_1(mode, place, bare):
    whole = Encoder(SAVED / "every_pooling", threads=1)
    texts = recorded("every_pooling")["texts"][:3]
    part = np.split(whole.embed(texts, prompt=""), 6, axis=1)[place]
    expected = part / np.linalg.norm(part, axis=1, keepdims=True)
    assert_allclose(Encoder(bare, pooling=mode, threads=1).embed(texts), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        (None, {}, "does not say how to pool"),
        (None, {"pooling": "median"}, "a folder, a hub id, or one of cls"),
        (None, {"pooling": 3}, "pooling is 3"),
        (None, {"pooling": ENCODER_V3}, "has no modules.json"),
        (SAVED / "older", {"pooling": "mean"}, "says itself how to pool"),
        (ENCODER_V3, {"pooling": "mean"}, "has its own"),
        (
            SAVED / "older",
            {"file": "onnx/other.onnx"},
            r"has no onnx/other\.onnx, only onnx/model\.onnx, onnx/pool",
        ),
        (SAVED / "older", {"file": "../reranker/onnx/model.onnx"}, "outside"),
        (SAVED / "older", {"file": 3}, "file is a int"),
        (SAVED / "older" / "onnx" / "model.onnx", {"file": "model.onnx"}, "is a file already"),
        (SAVED / "mpnet", {}, "export it first"),
    ],
)
def test_what_would_need_a_guess_is_refused(source, keywords, message, bare):
    with pytest.raises(InputError, match=message):
        Encoder(source or bare, threads=1, **keywords)


def test_of_graphs_with_unusual_names_one_must_be_chosen(bare):
    first = (bare / "onnx" / "model.onnx").rename(bare / "onnx" / "first.onnx")
    assert Encoder(bare, pooling="mean", threads=1).embed("a").shape == (16,)
    shutil.copy(first, bare / "second.onnx")
    with pytest.raises(InputError, match=r"onnx/first\.onnx, second\.onnx; give the path of one"):
        Encoder(bare, pooling="mean")


def test_a_graph_that_is_no_encoder_is_refused(bare):
    path = bare / "onnx" / "model.onnx"
    graph = onnx.load(path)
    graph.graph.input.append(onnx.helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, [1]))
    onnx.save(graph, path)
    with pytest.raises(InputError, match="has the input 'pixels'"):
        Encoder(bare, pooling="mean", threads=1)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"model\.onnx"):
        Encoder(bare, pooling="mean", threads=1)
