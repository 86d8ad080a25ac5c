"""The exporter gives the paged graph an int8 cache only where that costs little."""

import numpy as np
import pytest
import torch
from models import mean_kl, tiny_llama

from catlass_ep import LLM, InputError, compare, explain
from catlass_ep._engine.engine import Engine
from catlass_ep.export import export_llm


def attention_of(model, options=None):
    return {(node.op_type, node.compute) for node in explain(model, options) if "Attention" in node.op_type}


@pytest.fixture(scope="module")
def mild(tmp_path_factory):
    return export_llm(tiny_llama(), tmp_path_factory.mktemp("mild"))


def test_a_mild_model_gets_it_and_the_tools_follow_llm(mild):
    assert attention_of(mild) == {("PagedAttention", "int8_attention")}
    assert attention_of(mild / "model.onnx") == {("CachedAttention", "fp32")}
    assert attention_of(mild, {"kernel.op.CachedAttention": "flash"}) == attention_of(mild)
    assert attention_of(mild, {"kernel.op.QuantLinear": "basic"}) == attention_of(mild)
    result = compare(mild, tokens=200)
    assert result.passed and "int8_attention" in {node.compute for node in result.nodes}
    rounded, plain = (
        LLM(path, {"compute": "fp32"}).logits(range(200)) for path in (mild, mild / "model.onnx")
    )
    assert 0 < mean_kl(plain, rounded) < 0.002


@pytest.mark.parametrize(
    "options", [{"kernel.op.CachedAttention": "flash"}, {"kernel.op.LayerNormalization": "cpu_ep"}]
)
def test_no_option_switches_to_the_graph_with_the_other_cache(mild, options):
    assert LLM(mild, options).logits(range(200)).tobytes() == LLM(mild).logits(range(200)).tobytes()


def test_what_needs_the_other_graph_is_refused(mild):
    with pytest.raises(InputError, match=r"model\.onnx has no pool of pages; name its folder"):
        LLM(mild / "model.onnx", pool_tokens=256)


def test_given_sizes_go_to_the_padded_graph_and_say_so(mild, cli):
    code, _, error = cli(
        "explain", mild, "--profile", "--dim", "sequence_length=3", "--dim", "total_sequence_length=3"
    )
    assert code == 0 and f"go to {mild / 'model.onnx'}, and not to the paged graph" in error


def test_keys_with_an_outlier_keep_fp16(tmp_path, capfd):
    model = tiny_llama(attention_bias=True)
    with torch.no_grad():
        for layer in model.model.layers:
            # As in Qwen2: a large constant in a channel that turns slowly, which no query weighs much.
            attention = layer.self_attn
            attention.k_proj.bias[5::12] = 400
            for rows in (np.s_[5::12], np.s_[11::12]):
                attention.q_proj.weight[rows] = attention.q_proj.bias[rows] = 0
    assert attention_of(export_llm(model, tmp_path)) == {("PagedAttention", "fp32")}
    assert "keeps an fp16 cache" in capfd.readouterr().err


def test_a_cost_that_shows_only_in_a_long_sequence_keeps_fp16(tmp_path, monkeypatch, capfd):
    forward = Engine.forward

    def worse_when_long(engine, tokens, first):
        logits = forward(engine, tokens, first)
        is_int8 = engine.runner.cache_type(engine.runner.states[0]) == np.int8
        return 1.3 * logits if is_int8 and len(tokens) > 500 else logits

    monkeypatch.setattr(Engine, "forward", worse_when_long)
    assert attention_of(export_llm(tiny_llama(), tmp_path)) == {("PagedAttention", "fp32")}
    assert "tokens, so the paged graph keeps an fp16 cache" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("settings", "compute"),
    [
        ({"kv_cache": "fp16"}, "fp32"),
        ({"method": "rtn"}, "fp32"),
        ({"method": "rtn", "kv_cache": "int8"}, "int8_attention"),
    ],
)
def test_a_given_cache_type_is_kept_and_rtn_tries_nothing(tmp_path, settings, compute):
    assert attention_of(export_llm(tiny_llama(), tmp_path, **settings)) == {("PagedAttention", compute)}
