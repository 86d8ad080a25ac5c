"""Whole models on the GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from families import FAMILIES, tiny_model
from models import mean_kl, tiny_llama, torch_logits

import catlass_ep
from catlass_ep import LLM, InputError
from catlass_ep._engine.cache import Cache
from catlass_ep._engine.runners import Span, open_runner, pages_for
from catlass_ep._model.folder import open_folder
from catlass_ep._provider.gpu import empty_on_gpu
from catlass_ep._provider.plugin import describe_gpu
from catlass_ep.export import export_llm

from .sessions import CUDA, assert_only_indices_stay_on_the_cpu

TOKENS = np.random.default_rng(0).integers(0, 256, 300).tolist()
# Of fp16's rounding. Four bits cost a thousand times as much.
KL = 1e-4


@pytest.fixture(scope="module", params=[False, True], ids=["contiguous", "paged"])
def llama(request, tmp_path_factory):
    """Llama's proportions, and enough layers for several segments of launches."""
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 1792,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
    }
    model = tiny_llama(**sizes, num_hidden_layers=4)
    for name, parameter in model.named_parameters():
        parameter.data /= 1 if "norm" in name else 4
    return export_llm(model, tmp_path_factory.mktemp("llama"), "w4a8", method="rtn", paged=request.param)


def test_compare_passes_against_the_cpu_provider(llama):
    assert_only_indices_stay_on_the_cpu(llama)
    result = catlass_ep.compare(llama, options=CUDA, tokens=160)
    print(max(node.own_error for node in result.nodes), result.kernel_error)
    assert result.passed and {node.kernel for node in result.nodes} == {"cuda"}


def test_decode_steps_replay_as_graphs(llama):
    expected = LLM(llama, {"compute": "fp32"}).logits(TOKENS)
    cache = Cache(open_runner(open_folder(llama), CUDA), pages_for(len(TOKENS)))
    place = cache.allocate(len(TOKENS), len(TOKENS))

    def last_logits(tokens):
        end = place.length + len(tokens)
        return cache.run({place: Span(tokens, end, place.pages, 1, end)})[0]

    def decode(tokens):
        return [last_logits([token]) for token in tokens]

    found = [last_logits(TOKENS[:10]), *decode(TOKENS[10:13])]
    before = describe_gpu()
    found += decode(TOKENS[13:100])
    after = describe_gpu()
    assert after["launched_kernels"] == before["launched_kernels"]
    assert after["replayed_graphs"] - before["replayed_graphs"] >= 87
    assert mean_kl(expected[9:], np.array(found + decode(TOKENS[100:]))) < KL


def test_threads_share_the_gpu_and_memory_comes_back(llama):
    gc.collect()
    held = describe_gpu()["held_bytes"]
    llm = LLM(llama, CUDA)
    weights = describe_gpu()["held_bytes"] - held
    assert 0.9 < weights / (llama / "model.onnx.data").stat().st_size < 1.03, "the tied table is held once"

    def answer(length):
        return list(llm.stream(TOKENS[:length], 40, ignore_eos=True))

    alone = [answer(length) for length in (5, 140, 20, 200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, (5, 140, 20, 200))) == alone
    with pytest.raises(InputError, match="out of memory"):
        empty_on_gpu([1 << 40], np.float32)
    assert answer(5) == alone[0]
    llm = None
    gc.collect()
    assert describe_gpu()["held_bytes"] == held


def test_several_prompts_at_once(paged_export):
    llm, prompts = LLM(paged_export, CUDA), ["one", "a second prompt", "3"]
    assert llm.generate(prompts, 20) == [llm.generate(prompt, 20) for prompt in prompts]


@pytest.mark.parametrize("family", FAMILIES)
def test_families_match_transformers(family, tmp_path):
    """Many of these have nodes that stay on the CPU."""
    model = tiny_model(family)
    logits = LLM(export_llm(model, tmp_path, "none"), CUDA).logits(TOKENS[:150])
    # A router may choose another expert for a few tokens.
    errors = np.abs(logits - torch_logits(model, TOKENS[:150])).max(axis=-1)
    assert np.median(errors) < 0.01 * np.abs(logits).max()
