"""Encoder against sentence-transformers, on folders that it saved and with the results that it gave."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from models import edit_json
from numpy.testing import assert_allclose
from tokenizers import Tokenizer

from catlass_ep import Encoder, InputError, compare
from catlass_ep._model.encoder_texts import EncoderTexts, TextSettings
from catlass_ep.export import export_llm

SAVED = Path(__file__).parents[1] / "fixtures" / "sentence_transformers"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return functools.cache(lambda name: export_llm(SAVED / name, tmp_path_factory.mktemp(name), "none"))


def assert_results_of(name, encoder):
    recorded = json.loads((SAVED / name / "expected.json").read_text())
    for prompt_name, expected in recorded["by_prompt_name"].items():
        keywords = {"truncate": True, "prompt_name": prompt_name or None}
        if "reranker" in name:
            ranks = [encoder.rerank(query, recorded["texts"], **keywords) for query in recorded["queries"]]
            found = [[entry.score for entry in sorted(ranked)] for ranked in ranks]
        else:
            found = encoder.embed(recorded["texts"], **keywords)
        assert_allclose(found, expected, rtol=0, atol=2e-5, err_msg=f"prompt {prompt_name!r}")


@pytest.mark.parametrize("name", sorted(path.parent.name for path in SAVED.glob("*/expected.json")))
def test_saved_models_give_the_librarys_results(name, exported):
    assert_results_of(name, Encoder(exported(name), threads=1))


@pytest.mark.parametrize("name", ["every_pooling", "every_module"])
def test_a_quantized_export_verifies_and_compares(name, tmp_path):
    folder = export_llm(SAVED / name, tmp_path, verify_options={"enable_pass_verify": True})
    assert compare(folder, sizes={"sequence_length": 30}).passed


def test_a_vocabulary_in_vocab_txt_and_settings_under_an_older_name(tmp_path):
    folder = shutil.copytree(SAVED / "older", tmp_path / "saved")
    (folder / "tokenizer.json").unlink()
    (folder / "sentence_bert_config.json").rename(folder / "sentence_distilbert_config.json")
    assert_results_of("older", Encoder(export_llm(folder, tmp_path / "out", "none"), threads=1))


def test_an_open_encoder_keeps_what_it_opened(exported, tmp_path, monkeypatch):
    shutil.copytree(exported("older"), tmp_path / "out")
    monkeypatch.chdir(tmp_path)
    encoder = Encoder("./out", threads=1)
    export_llm(SAVED / "every_module", tmp_path / "out", "none")
    monkeypatch.chdir(tmp_path / "out")
    assert_results_of("older", encoder)


@pytest.mark.parametrize("side", ["right", "left"])
def test_pairs_are_truncated_as_the_tokenizer_would(side, exported):
    folder = exported("reranker")
    library = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for longest in (9, 10):
        library.enable_truncation(longest, direction=side)
        texts = EncoderTexts(folder, TextSettings(longest=longest, truncation_side=side))
        for first, second in np.ndindex(9, 9):
            pair = " ".join("abcdefghi"[:first]), " ".join("jklmnopqr"[:second])
            found = texts.framed([texts.tokens(text) for text in pair], texts.prompt())
            expected = library.encode(*pair)
            assert (found.ids.tolist(), found.type_ids.tolist()) == (expected.ids, expected.type_ids)
            assert found.is_truncated == (first + second + 3 > longest)


def test_a_long_query_is_tokenized_once(exported, monkeypatch):
    encoder = Encoder(exported("older_reranker"), threads=1)
    documents = ["b " * 20000, *["c d"] * 50]
    expected = encoder.rerank("a " * 40, documents, truncate=True)
    characters = []
    tokens = EncoderTexts.tokens

    def counted(self, text, prompt=None):
        characters.append(0 if prompt else len(text))
        return tokens(self, text, prompt)

    monkeypatch.setattr(EncoderTexts, "tokens", counted)
    assert encoder.rerank("a " * 20000, documents, truncate=True) == expected
    assert sum(characters) == 40000 + sum(map(len, documents))


def test_an_unknown_prompt_is_refused(exported):
    with pytest.raises(InputError, match="'passage'; choose from query, document"):
        Encoder(exported("every_module"), threads=1).embed("a", prompt_name="passage")


def changed(**values):
    return lambda content: content.update(values)


def module_changed(index, **values):
    return lambda modules: modules[index].update(values)


MODEL = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("every_module", "modules.json", module_changed(0, type="custom_st.Transformer"), "own code"),
        ("every_module", "modules.json", module_changed(0, path="0_Transformer"), "'0_Transformer'"),
        ("every_module", "modules.json", module_changed(3, type="sentence_transformers.CNN"), "a CNN"),
        ("every_pooling", "modules.json", list.pop, "start with Transformer and Pooling"),
        ("every_pooling", "1_Pooling/config.json", changed(pooling_mode="median"), "'median'"),
        ("every_pooling", "1_Pooling/config.json", changed(window=3), "'window'"),
        ("every_pooling", MODEL, changed(model_type="SparseEncoder"), "'SparseEncoder'"),
        ("every_pooling", MODEL, changed(default_prompt_name="passage"), "'passage'"),
        ("every_pooling", TRANSFORMER, changed(transformer_task="fill-mask"), "'fill-mask'"),
        ("every_pooling", TRANSFORMER, changed(query_length=8), "query_length"),
        ("every_pooling", TRANSFORMER, changed(config_args={"hidden_act": "relu"}), "'hidden_act'"),
        ("every_pooling", TRANSFORMER, changed(processing_kwargs={"text": {"max_length": 4}}), "processing"),
        ("every_pooling", "tokenizer_config.json", changed(chat_template="{{ messages }}"), "chat template"),
        ("every_module", "2_Dense/config.json", changed(activation_function="torch.nn.Mish"), "'Mish'"),
        ("every_module", "2_Dense/config.json", changed(module_input_name="token_embeddings"), "input_name"),
        ("every_module", "2_Dense/config.json", changed(bias=True), "'linear.bias' .* is missing"),
        ("every_module", "6_Normalize/config.json", changed(module_input_name="token_embeddings"), "input"),
        ("reranker", MODEL, changed(activation_fn="mine.Sigmoid"), "'mine.Sigmoid'"),
        ("reranker_of_modules", "modules.json", list.pop, "one score"),
    ],
)
def test_a_rule_that_is_not_followed_is_refused(name, file, change, message, tmp_path):
    folder = shutil.copytree(SAVED / name, tmp_path / "saved")
    edit_json(folder / file, change)
    with pytest.raises(InputError, match=message):
        export_llm(folder, tmp_path / "out", "none")
