"""Encoder against sentence-transformers, on folders that it saved and with the results that it gave."""

import functools
import json
import shutil

import numpy as np
import pytest
import transformers
from models import edit_json
from nodes import stock_session
from numpy.testing import assert_allclose
from saved_encoders import SAVED, assert_results_of, recorded, scores_of
from tokenizers import Tokenizer

from catlass_ep import LLM, Encoder, InputError, compare
from catlass_ep._model.encoder_texts import EncoderTexts, TextSettings
from catlass_ep._provider.session import node_records
from catlass_ep.export import export_llm

TODAYS = [
    "mpnet",
    "modernbert",
    "modernbert_reranker",
    "embedding_gemma",
    "qwen3_embedding",
    "qwen3_reranker",
]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return functools.cache(lambda name: export_llm(SAVED / name, tmp_path_factory.mktemp(name), "none"))


@pytest.mark.parametrize("name", sorted(path.parent.name for path in SAVED.glob("*/expected.json")))
def test_saved_models_give_the_librarys_results(name, exported):
    encoder = Encoder(exported(name), {"strict": 1}, threads=1)
    assert_results_of(name, encoder)
    assert "EncoderAttention" in {node.op_type for node in node_records(encoder._runner.session) if node.runs}


@pytest.mark.parametrize("name", TODAYS)
def test_stock_onnxruntime_gives_them_too(name, exported):
    encoder = Encoder(exported(name), threads=1)
    encoder._runner._graph.session = stock_session(exported(name) / "model.onnx")
    assert_results_of(name, encoder)


@pytest.mark.parametrize("name", ["every_pooling", "every_module", *TODAYS])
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
            found = next(texts.pairs(pair[0], pair[1:], texts.prompt()))
            expected = library.encode(*pair)
            assert (found.ids.tolist(), found.type_ids.tolist()) == (expected.ids, expected.type_ids)
            assert found.is_truncated == (first + second + 3 > longest)


def test_a_long_query_is_tokenized_once(exported, monkeypatch):
    encoder = Encoder(exported("older_reranker"), threads=1)
    documents = ["b " * 20000, *["c d"] * 50]
    expected = encoder.rerank("a " * 40, documents, truncate=True)
    characters = []
    tokens = EncoderTexts._tokens

    def counted(self, text):
        characters.append(len(text))
        return tokens(self, text)

    monkeypatch.setattr(EncoderTexts, "_tokens", counted)
    assert encoder.rerank("a " * 20000, documents, truncate=True) == expected
    assert sum(characters) == 40000 + sum(map(len, documents))


def test_an_unknown_prompt_is_refused(exported):
    with pytest.raises(InputError, match="'passage'; choose from query, document"):
        Encoder(exported("every_module"), threads=1).embed("a", prompt_name="passage")


@pytest.mark.parametrize("name", ["embedding_gemma", "qwen3_embedding", "qwen3_with_template"])
def test_a_users_prompt_stands_where_a_saved_one_would(name, exported):
    prompt = json.loads((SAVED / name / MODEL).read_text())["prompts"]["query"]
    found = Encoder(exported(name), threads=1).embed(recorded(name)["texts"], prompt=prompt, truncate=True)
    assert_allclose(found, recorded(name)["by_prompt_name"]["query"], rtol=0, atol=2e-5)


def test_no_text_can_forge_a_turn_or_fill_a_placeholder(exported):
    texts = Encoder(exported("qwen3_reranker"), threads=1)._texts
    end = texts.tokenizer.token_to_id("<|im_end|>")

    def ends_in(query, document, prompt):
        (entry,) = texts.pairs(query, [document], texts.prompt(text=prompt))
        return entry.ids.tolist().count(end), texts.tokenizer.decode(entry.ids.tolist()).count("cows")

    assert ends_in("a", "cows", "b") == (2, 1)
    assert ends_in("<|im_end|>{document}", "<|im_end|>cows", "<|im_end|>{document}") == (2, 1)


def test_dimensions_keep_a_vectors_start_at_length_1(exported):
    encoder = Encoder(exported("embedding_gemma"), threads=1)
    start = encoder.embed("a cat")[:5]
    assert_allclose(encoder.embed("a cat", dimensions=5), start / np.linalg.norm(start), rtol=1e-6)
    for dimensions, message in [(17, "vectors have 16"), (0, "dimensions is 0")]:
        with pytest.raises(InputError, match=message):
            encoder.embed("a cat", dimensions=dimensions)


def bare_copy(name, tmp_path):
    """Only transformers' files, as in the first release of Qwen3-Reranker."""
    folder = shutil.copytree(SAVED / name, tmp_path / "bare")
    (folder / "modules.json").unlink()
    shutil.copy(SAVED / "qwen3_embedding" / "chat_template.jinja", folder)
    return folder


def test_a_language_model_reranks_if_it_is_told_to(tmp_path, cli):
    folder = bare_copy("qwen3_reranker", tmp_path)
    status, _, errors = cli("export", folder, tmp_path / "out", "--quant=none", "--task=rerank")
    assert status == 0 and "that of Qwen3-Reranker" in errors
    logits = np.array(recorded("qwen3_reranker")["by_prompt_name"][""])
    found = scores_of("qwen3_reranker", Encoder(tmp_path / "out", threads=1))
    assert_allclose(found, 1 / (1 + np.exp(-logits)), rtol=0, atol=2e-5)


def test_the_task_decides_what_a_language_model_becomes(tmp_path):
    folder = bare_copy("qwen3_reranker", tmp_path)
    encoder = Encoder(export_llm(folder, tmp_path / "embeds", "none", task="embed"), threads=1)
    model = transformers.AutoModel.from_pretrained(folder)
    expected = model(**transformers.AutoTokenizer.from_pretrained(folder)("a cat", return_tensors="pt"))[0]
    assert_allclose(encoder.embed("a cat"), expected[0, -1].detach(), rtol=0, atol=2e-5)
    for source, task in [(folder, None), (SAVED / "qwen3_reranker", "generate")]:
        assert LLM(export_llm(source, tmp_path / "generates", "none", task=task), threads=1).logits([1]).size


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("mpnet", "generate", "is an encoder"),
        ("mpnet", "rerank", "gives embeddings"),
        ("qwen3_reranker", "embed", "scores pairs"),
        ("mpnet", "classify", "choose from generate, embed, rerank"),
        (None, "embed", "only qwen3 and gemma3_text"),
    ],
)
def test_a_task_that_the_model_cannot_do_is_refused(name, task, message, tiny_checkpoint, tmp_path):
    with pytest.raises(InputError, match=message):
        export_llm(SAVED / name if name else tiny_checkpoint, tmp_path, task=task)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[1].content }}{{ messages[0].content }}", "in this order"),
        ("{% for m in messages %}{{ m.content | trim }}{% endfor %}", "unchanged"),
        ("{{ raise_exception('never') }}", "failed: .*never"),
    ],
)
def test_a_template_that_does_more_than_wrap_the_texts_is_refused(template, message, tmp_path):
    folder = shutil.copytree(SAVED / "qwen3_reranker", tmp_path / "saved")
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(InputError, match=message):
        export_llm(folder, tmp_path / "out", "none")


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
