"""Our exports under onnxruntime-genai, and its builder's under LLM, give transformers' results."""

import json

import numpy as np
import onnxruntime_genai as genai
import pytest
from families import FAMILIES, LONG_AFTER, tiny_model, tiny_model_with_images, with_mxfp4_experts
from models import built_by_genai, decoded_logits, genai_config_for_us, mean_kl, tiny_llama, torch_logits
from nodes import ORT_VERSION, stock_session
from numpy.testing import assert_allclose

import catlass_ep
from catlass_ep import LLM
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.runners import runner_for
from catlass_ep._model.folder import open_folder
from catlass_ep._provider.session import node_records
from catlass_ep.export import export_llm

TOKENS = np.random.default_rng(0).integers(0, 256, 4100).tolist()


def generator_for(folder, prompts, length):
    model = genai.Model(genai_config_for_us(folder))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=length, batch_size=len(prompts))
    generator, width = genai.Generator(model, parameters), max(map(len, prompts))
    padding = json.loads((folder / "genai_config.json").read_text())["model"]["pad_token_id"]
    generator.append_tokens(np.array([prompt + [padding] * (width - len(prompt)) for prompt in prompts]))
    return generator


def test_a_batch_that_genai_pads_on_the_right(tmp_path):
    folder, prompts = export_llm(tiny_llama(), tmp_path, "none"), [TOKENS[:3], TOKENS[3:20], TOKENS[20:29]]
    generator, llm = generator_for(folder, prompts, 17 + 6), LLM(folder)
    while not generator.is_done():
        generator.generate_next_token()
    for row, prompt in enumerate(prompts):
        assert generator.get_sequence(row)[17:].tolist() == list(llm.stream(prompt, 6))


def test_genai_carries_our_longrope_export_past_4096_tokens(tmp_path):
    sizes = {"original_max_position_embeddings": 4096, "max_position_embeddings": 8192, "sliding_window": 64}
    model = tiny_model("phi3 longrope", num_hidden_layers=1, **sizes)
    generator = generator_for(export_llm(model, tmp_path, "none"), [TOKENS[:4095]], 4200)
    for _ in range(4):
        generator.generate_next_token()
    expected = torch_logits(model, generator.get_sequence(0).tolist())[-1]
    assert_allclose(generator.get_logits().ravel(), expected, rtol=0, atol=1e-3)


def test_a_caller_that_keeps_a_stale_cache_gets_an_error(tmp_path):
    generator = generator_for(export_llm(tiny_model("phi3 longrope"), tmp_path, "none"), [TOKENS[:40]], 60)
    generator.generate_next_token()
    with pytest.raises(RuntimeError, match=f"past {LONG_AFTER} tokens, run the whole sequence again"):
        generator.generate_next_token()


@pytest.mark.slow
def test_genais_longrope_folder(tiny_checkpoint, tmp_path):
    factors = {"short_factor": np.linspace(1, 2, 16).tolist(), "long_factor": np.linspace(1, 16, 16).tolist()}
    rope = {"rope_type": "longrope", "type": "longrope", **factors}
    model = tiny_model(
        "phi3 longrope", hidden_size=128, original_max_position_embeddings=600, rope_parameters=rope
    )
    llm, tokens = LLM(built_by_genai(model, tiny_checkpoint, tmp_path)), TOKENS[:603]
    short, long = torch_logits(model, tokens[:600]), torch_logits(model, tokens)
    assert_allclose(llm.logits(tokens), long, rtol=0, atol=2e-3)
    decoded = decoded_logits(llm, tokens, 599)
    assert_allclose(decoded, [*short[598:], *long[600:]], rtol=0, atol=2e-3)


@pytest.mark.skipif(ORT_VERSION < (1, 32), reason="an older onnxruntime may not know sliding_window_cache")
@pytest.mark.slow
def test_genais_gemma_folder_with_its_windowed_cache(tiny_checkpoint, tmp_path):
    model = tiny_model("gemma2", head_dim=32)
    folder = built_by_genai(model, tiny_checkpoint, tmp_path)
    for length in (5, 600):
        expected = torch_logits(model, TOKENS[:length])
        assert_allclose(LLM(folder).logits(TOKENS[:length]), expected, rtol=0, atol=1e-3)
    assert catlass_ep.compare(folder).passed


def _yarn(family):
    return {
        "head_dim": 32,
        "rope_parameters": FAMILIES[family][1]["rope_parameters"] | {"beta_fast": 4.0, "beta_slow": 1.0},
    }


_AXES = {
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "mrope_section": [3, 3, 2],
    "mrope_interleaved": True,
}
_QWEN = {"rope_parameters": {"rope_type": "default", **_AXES}, "linear_value_head_dim": 32}
# The builder's limits on sizes, and the nodes that must then run here.
BY_GENAI = {
    "qwen3_5_moe": (
        _QWEN | {"shared_expert_intermediate_size": 64},
        {"QMoE", "LinearAttention", "MRotaryEmbedding"},
    ),
    "qwen3_5": (_QWEN, {"LinearAttention", "CausalConvWithState", "GatedRMSNorm", "LinearAttentionGate"}),
    "lfm2": ({"hidden_size": 128}, {"CausalConvWithState"}),
    "lfm2_moe": ({"hidden_size": 128, "conv_bias": False}, {"QMoE", "CausalConvWithState"}),
    "ministral3": (_yarn("ministral3"), set()),
    "gpt_oss": (_yarn("gpt_oss"), {"QMoE"}),
    # The builder has neither its Mamba-2 layers nor its experts.
    "granite4": (
        {
            "layer_types": ["attention"] * 3,
            "hidden_size": 128,
            "shared_intermediate_size": 64,
            "position_embedding_type": "rope",
        },
        set(),
    ),
}


@pytest.mark.skipif(ORT_VERSION < (1, 32), reason="an older onnxruntime lacks some of these nodes")
@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=[pytest.mark.slow] * bool(i)) for i, family in enumerate(BY_GENAI)]
)
@pytest.mark.slow
def test_genais_folders_of_recent_families(family, tiny_checkpoint, tmp_path):
    changes, needed = BY_GENAI[family]
    model = (tiny_model_with_images if family.startswith(("qwen", "minis")) else tiny_model)(
        family, **changes
    )
    model.save_pretrained(tmp_path)
    if family == "gpt_oss":
        with_mxfp4_experts(model, tmp_path)
    folder, tokens = open_folder(built_by_genai(None, tiny_checkpoint, tmp_path, "int4")), TOKENS[:50]
    llm, theirs = (
        LLM(folder.path, {"compute": "fp32"}),
        Engine(runner_for(folder, stock_session(folder.model))),
    )
    exact, logits = torch_logits(model, tokens), llm.logits(tokens)
    assert mean_kl(exact, logits) < 1.2 * mean_kl(exact, theirs.forward(tokens))
    assert_allclose(decoded_logits(llm, tokens, 5), logits[4:], rtol=0, atol=1e-3)
    assert needed | {"GroupQueryAttention"} <= {
        r.op_type for r in node_records(llm._engine.session) if r.runs
    }
    assert catlass_ep.compare(folder.path, tokens=30).passed
