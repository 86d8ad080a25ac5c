"""Embedding and reranking models against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from families import randomized
from huggingface_hub import hf_hub_download
from nodes import stock_session
from numpy.testing import assert_allclose
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from catlass_ep import LLM, Encoder, InputError, compare
from catlass_ep._provider.session import node_records
from catlass_ep.export import export_llm

TEXTS = ["a cat", "", "the dog sat on a mat " * 3, "b", "c d e f g"]
SIZES = {"vocab_size": 40, "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def letters():
    words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *"abcdefghijklmnopqrstuvwxyz []"]
    built = Tokenizer(models.BPE({word: id_ for id_, word in enumerate(words)}, [], unk_token="[UNK]"))
    built.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    built.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=built,
        pad_token="[PAD]",
        sep_token="[SEP]",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def saved(folder, kind="bert", task=transformers.AutoModel, pooling=None, **changes):
    own = {"hidden_dim": 72} if kind == "distilbert" else {"intermediate_size": 72}
    own |= {"type_vocab_size": 1} if "roberta" in kind else {}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **own, max_position_embeddings=130, **changes)
    torch.manual_seed(0)
    model = randomized(task.from_config(config))
    for name, parameter in model.named_parameters():
        parameter.data += name.endswith("LayerNorm.weight")
    model.save_pretrained(folder)
    letters().save_pretrained(folder)
    if pooling:
        steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
        (folder / "modules.json").write_text(
            json.dumps([{"path": k, "type": f"sentence_transformers.models.{v}"} for k, v in steps.items()])
        )
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return model


def by_transformers(model, *texts, tokenizer=None):
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    with torch.no_grad():
        return model(
            **(tokenizer or letters())(*texts, return_tensors="pt", return_token_type_ids=has_types)
        )[0][0]


@pytest.mark.parametrize(
    ("kind", "task", "pooling", "pool"),
    [
        ("bert", "AutoModel", None, lambda x: x.mean(0)),
        ("roberta", "AutoModelForMaskedLM", {"pooling_mode_cls_token": True}, lambda x: x[0] / x[0].norm()),
        ("distilbert", "AutoModel", {"pooling_mode": "max"}, lambda x: x.amax(0) / x.amax(0).norm()),
    ],
)
def test_embeddings_match_transformers_alone_and_in_a_batch(kind, task, pooling, pool, tmp_path):
    model = saved(tmp_path, kind, getattr(transformers, task), pooling).base_model
    encoder = Encoder(export_llm(tmp_path, tmp_path / "out", "none"), {"strict": 1})
    expected = [pool(by_transformers(model, text)) for text in TEXTS]
    assert_allclose(encoder.embed(TEXTS * 20), expected * 20, rtol=0, atol=1e-4)
    assert_allclose(encoder.embed(TEXTS[0]), expected[0], rtol=0, atol=1e-4)
    assert encoder.embed([]).shape == (0, 48)
    assert "EncoderAttention" in {
        record.op_type for record in node_records(encoder._runner.session) if record.runs
    }
    feeds = dict(letters()(TEXTS, padding=True, return_tensors="np", return_token_type_ids=kind == "bert"))
    assert_allclose(
        stock_session(tmp_path / "out" / "model.onnx").run(None, feeds)[0], expected, rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "distilbert"])
def test_scores_match_transformers(kind, tmp_path):
    model = saved(tmp_path, kind, transformers.AutoModelForSequenceClassification, num_labels=1)
    documents = [text for text in TEXTS if text]
    expected = [by_transformers(model, "a query", text).sigmoid().item() for text in documents]
    for source, tokenizer in [(tmp_path, None), (model, letters())]:
        encoder = Encoder(export_llm(source, tmp_path / "out", "none", tokenizer=tokenizer))
        ranked = encoder.rerank("a query", documents)
        assert [(own.place, own.document) for own in ranked] == [
            (i, documents[i]) for i in np.argsort(expected)[::-1]
        ]
        assert_allclose([own.score for own in ranked], sorted(expected, reverse=True), rtol=0, atol=1e-5)


def test_the_default_export_verifies_compares_and_replaces_a_decoder(tiny_checkpoint, tmp_path, cli):
    saved(tmp_path)
    folder = export_llm(tiny_checkpoint, tmp_path / "out", "none")
    with pytest.raises(InputError, match="with LLM"):
        Encoder(folder)
    export_llm(tmp_path, folder, verify_options={"enable_pass_verify": True})
    assert compare(folder).passed and cli("explain", folder, "--profile")[0] == 0
    with pytest.raises(InputError, match="with Encoder"):
        LLM(folder)


def test_texts_stay_text_and_are_never_cut_in_silence(tmp_path):
    saved(tmp_path)
    encoder = Encoder(export_llm(tmp_path, tmp_path / "out", "none"))
    assert np.array_equal(encoder.embed("a [SEP] b"), encoder.embed("a [XYZ] b"))
    assert np.array_equal(encoder.embed("a" * 199, truncate=True), encoder.embed("a" * 128))
    for call, message in [
        (lambda: encoder.embed(["a", "a" * 129]), "text 1 has more than the model's 130 tokens"),
        (lambda: encoder.embed([1]), "a text is a int"),
        (lambda: encoder.embed({"a": 1}), "are a dict"),
        (lambda: encoder.embed("\ud800"), "not valid Unicode"),
        (lambda: encoder.rerank("a", ["b"]), "call embed"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"task": transformers.AutoModelForSequenceClassification}, {}, "2 classes"),
        ({"task": transformers.AutoModelForTokenClassification}, {}, "BertForTokenClassification"),
        ({"position_embedding_type": "relative_key"}, {}, "position_embedding_type"),
        ({}, {"paged": True}, "takes no paged"),
    ],
)
def test_what_is_not_implemented_is_refused(settings, arguments, message, tmp_path):
    saved(tmp_path, **settings)
    with pytest.raises(InputError, match=message):
        export_llm(tmp_path, tmp_path / "out", **arguments)


def real(name, task):
    for file in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        folder = hf_hub_download(name, file).removesuffix(file)
    return task.from_pretrained(folder).eval(), transformers.AutoTokenizer.from_pretrained(folder)


SENTENCES = [
    "The cat sat on the mat.",
    "Berlin has about 3.7 million inhabitants, which makes it the largest city of Germany.",
    "def add(a, b): return a + b",
    "Hi",
    "Quarterly revenue rose by nine percent, beating every forecast. " * 12,
]


def test_minilm_at_8_bits():
    model, tokenizer = real(name := "sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel)
    expected = [by_transformers(model, text, tokenizer=tokenizer).mean(0) for text in SENTENCES]
    encoder = Encoder(name)
    cosines = np.vecdot(encoder.embed(SENTENCES), [own / own.norm() for own in expected])
    print(f"cosines {cosines}")
    assert cosines.min() > 0.999 and cosines.max() < 1.00001 and encoder.max_tokens == 256


@pytest.mark.slow
def test_minilm_reranks():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    model, tokenizer = real(name, transformers.AutoModelForSequenceClassification)
    ranked = Encoder(name).rerank(query, SENTENCES)
    expected = [by_transformers(model, query, own.document, tokenizer=tokenizer).item() for own in ranked]
    assert ranked[0].place == 1
    assert_allclose([own.score for own in ranked], expected, rtol=0, atol=0.1)


def test_the_released_format_still_runs():
    folder = Path(__file__).parents[1] / "fixtures" / "encoder_v3"
    found = Encoder(folder, {"compute": "fp32"}).embed(TEXTS)
    assert_allclose(found, np.load(folder / "embeddings.npy"), rtol=0, atol=1e-4)
