"""Our exports under onnxruntime-genai, and its builder's under LLM, give transformers' results."""

import json

import numpy as np
import onnxruntime_genai as genai
import pytest
from families import LONG_AFTER, tiny_model
from models import built_by_genai, decoded_logits, genai_config_for_us, tiny_llama, torch_logits
from nodes import ORT_VERSION
from numpy.testing import assert_allclose

import catlass_ep
from catlass_ep import LLM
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
def test_genais_gemma_folder_with_its_windowed_cache(tiny_checkpoint, tmp_path):
    model = tiny_model("gemma2", head_dim=32)
    folder = built_by_genai(model, tiny_checkpoint, tmp_path)
    for length in (5, 600):
        expected = torch_logits(model, TOKENS[:length])
        assert_allclose(LLM(folder).logits(TOKENS[:length]), expected, rtol=0, atol=1e-3)
    assert catlass_ep.compare(folder).passed
