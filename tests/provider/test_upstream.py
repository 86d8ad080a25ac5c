"""What we have written down about other projects agrees with the versions that are installed."""

import json
import shutil

import numpy as np
import onnx
import pytest
import transformers
from nodes import StockNode, make_model, normal, our_session, quiet_options, run_ours
from onnxruntime.capi._pybind_state import get_all_operator_schema

import catlass_ep
from catlass_ep._model.messages import Conversation
from catlass_ep._model.tokenizer import Tokenizer
from catlass_ep._provider.plugin import describe
from catlass_ep._tools.compare.distance import relative_error
from catlass_ep.export._families.catalog import read_config

STOCK = [op for op in describe()["ops"] if op["domain"] != "ai.catlass"]
NEWEST_OPSET = 27


@pytest.mark.parametrize("op", STOCK, ids=lambda op: op["type"])
def test_stock_attributes_have_onnxruntimes_defaults(op):
    versions = [s for s in get_all_operator_schema() if (s.domain, s.name) == (op["domain"], op["type"])]
    if not versions:
        pytest.skip("this onnxruntime is older than the op")
    schema = max((s for s in versions if s.since_version <= NEWEST_OPSET), key=lambda s: s.since_version)
    for attribute in op["attributes"]:
        theirs = schema.attributes.get(attribute["name"])
        if theirs is not None and (stored := onnx.AttributeProto.FromString(theirs._default_value)).type:
            default = onnx.helper.get_attribute_value(stored)
            assert attribute["default"] == (
                default.decode() if isinstance(default, bytes) else pytest.approx(default)
            )


def test_gemma3_with_images_has_no_cap_on_its_logits():
    text = transformers.Gemma3TextConfig(final_logit_softcapping=5.0).to_dict()
    assert read_config("text", text)[0].logits_softcap == 5
    assert (
        read_config("both", {"model_type": "gemma3", "text_config": text, "tie_word_embeddings": True})[
            0
        ].logits_softcap
        == 0
    )


def test_chat_templates_see_what_transformers_shows_them(tiny_checkpoint, tmp_path):
    folder, messages = shutil.copytree(tiny_checkpoint, tmp_path / "copy"), [{"role": "user", "content": "a"}]
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": "</s>"}))
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}{% if tools is not none or documents is not none %}T{% endif %}"
        "{% generation %}{{ messages[0].content * 2 }}{% endgeneration %}"
    )
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        messages, tokenize=False
    )
    assert Tokenizer(folder).template().render(Conversation(messages)) == theirs == "</s>aa"


def test_a_scale_for_each_row_is_left_to_the_cpu_provider(rng):
    inputs = {"a": normal(rng, 4, 8), "b": rng.integers(-9, 9, (8, 4), np.int8), "s": normal(rng, 4, 1)}
    (node,) = catlass_ep.explain(StockNode("com.microsoft.DynamicQuantizeMatMul", inputs, "bs").model)
    assert node.reason == "B's scales may not lie along its columns"


def test_a_negative_softcap_is_left_to_the_cpu_provider(rng):
    inputs = {name: normal(rng, 1, 1, 2, 8, dtype=np.float16) for name in "qkv"}
    assert "its softcap is negative" in [
        n.reason for n in catlass_ep.explain(StockNode("Attention", inputs, softcap=-1.0).model)
    ]


def test_a_session_that_saves_a_context_model_fuses_nothing(rng, tmp_path):
    helper = onnx.helper
    nodes = [
        helper.make_node("DequantizeLinear", ["b", "s"], ["w"]),
        helper.make_node("MatMul", ["a", "w"], ["y"]),
    ]
    arrays = {"a": normal(rng, 2, 32), "b": rng.integers(-9, 9, (32, 16), np.int8), "s": normal(rng, 16)}
    model, feeds = make_model(nodes, arrays, "bs", ["y"])
    entries = {"ep.context_enable": "1", "ep.context_file_path": str(tmp_path / "saved.onnx")}
    (found,) = catlass_ep.create_session(model, None, quiet_options(**entries)).run(None, feeds)
    assert relative_error(found, run_ours(our_session(model), feeds)[0]) < 0.02
