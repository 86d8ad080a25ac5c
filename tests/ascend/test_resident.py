"""Decoders that stay on the emulated device."""

import gc
import re

import numpy as np
import pytest
import torch
from families import tiny_model
from models import mean_kl, tiny_llama
from nodes import assert_close

import catlass_ep
from ascend.test_backend import ASCEND
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.step import Span
from catlass_ep._provider.session import node_records
from catlass_ep.export import export_llm

EXACT = {"compute": "fp32"}


class Steps:
    """Sequences in one cache, which grow by made-up tokens."""

    def __init__(self, llm, count=1, room=600):
        self.cache = CacheManager(llm._engine.runner, count * (room // 128 + 1))
        self.places = [self.cache.allocate(room, 1) for _ in range(count)]

    def __call__(self, *sizes):
        spans = {}
        for number, (place, size) in enumerate(zip(self.places, sizes, strict=True)):
            end = place.length + size
            assert self.cache.grow(place, end)
            tokens = [(7 * position + number) % 200 for position in range(place.length, end)]
            spans[place] = Span(tokens, end, place.pages, 1, end)
        return self.cache.run(spans)["logits"]


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], torch.npu.NPUGraph.replay
    monkeypatch.setattr(torch.npu.NPUGraph, "replay", lambda graph: graphs.append(graph) or replay(graph))
    return graphs


@pytest.mark.parametrize(
    ("family", "quant"),
    [
        ("qwen3", "rotated"),
        ("qwen2", "w8a8-token"),
        ("gemma2", "w4a8"),
        ("phi3", "rotated"),
        ("gpt2", "w8a8"),
        ("granitemoe", "rotated"),
        ("granitemoe", "w8a8"),
        ("gpt_oss", "rotated"),
        ("deepseek_v3", "rotated"),
    ],
)
def test_resident_steps_give_the_logits_of_a_session_and_of_the_cpu(family, quant, tmp_path, replays):
    folder = export_llm(tiny_model(family), tmp_path, quant, method="rtn", kv_cache="fp16")
    llm, by_node = (catlass_ep.LLM(folder, ASCEND) for _ in range(2))
    by_node._engine.runner.device_binder = None
    sides = [Steps(side, 3) for side in (llm, by_node, catlass_ep.LLM(folder, EXACT))]
    divergences = []
    # The first sequence crosses into a second page, which makes the block table wider.
    for sizes in [(124, 50, 50), (1, 3, 1), *[(1, 1, 1)] * 6]:
        resident, in_session, on_cpu = (steps(*sizes) for steps in sides)
        assert_close(resident, in_session, 1e-3)
        divergences.append(mean_kl(on_cpu, resident))
    # Now and then, rounding flips a choice between two experts.
    assert np.median(divergences) < 0.005
    assert len(replays) == 4 and len(set(replays)) == 2
    assert not any(node.runs for node in node_records(llm._engine.session))


def test_a_decode_step_moves_little_more_than_its_logits_at_any_length(tmp_path, replays):
    folder = export_llm(
        tiny_llama(max_position_embeddings=20000, num_hidden_layers=1), tmp_path, method="rtn"
    )
    steps, moved = Steps(catlass_ep.LLM(folder, ASCEND), room=9000), []
    for chunks in (1, 16):
        for _ in range(chunks):
            steps(512)
        for _ in range(3):
            before, logits = torch.npu.transferred_bytes(), steps(1)
            moved.append(torch.npu.transferred_bytes() - before - logits.nbytes)
    # The first step of a shape sends its whole block table.
    assert moved[1:3] == moved[4:] == [32, 32] and max(moved) < 1024 and len(replays) == 4


def test_batches_and_shared_prefixes_give_the_text_of_each_prompt_alone(tiny_export):
    prompts = ["a b c " * 30 + "d", "a b c " * 30 + "e f", "g"]
    expected = [catlass_ep.LLM(tiny_export, ASCEND).generate(prompt, 5) for prompt in prompts]
    assert catlass_ep.LLM(tiny_export, ASCEND, pool_tokens=768).generate(prompts, 5) == expected


def test_paged_batches_give_the_cpu_back_ends_text(paged_export):
    prompts = ["a b c", "d e f g h i"]
    expected = catlass_ep.LLM(paged_export, EXACT).generate(prompts, 5)
    assert catlass_ep.LLM(paged_export, ASCEND).generate(prompts, 5) == expected


@pytest.mark.slow
@pytest.mark.parametrize("quant", ["w8a8", "w8a8-token"])
def test_smollm_gives_the_cpu_back_ends_logits(smollm, quant):
    # By blocks, the NPU leaves activations in fp16, which the CPU's fp32 stands for.
    cpu = catlass_ep.LLM(smollm(quant), EXACT if quant == "w8a8" else {})
    llm = catlass_ep.LLM(smollm(quant), ASCEND)
    tokens = cpu._engine.tokenizer.encode(
        "Paris is the capital of France, and Rome is the capital of Italy. One, two, three,", False, None
    )
    found, expected = llm.logits(tokens), cpu.logits(tokens)
    # By token, the two sides round to int8 from slightly different floats, and so flip codes.
    assert mean_kl(expected, found) < (1e-4 if quant == "w8a8" else 0.1)
    assert list(llm.stream(tokens, 3)) == list(cpu.stream(tokens, 3))
    assert llm._engine.runner.device_binder


def run_three_tokens(llm, outputs=("logits",), **more):
    steps = Steps(llm)
    (place,) = steps.places
    return steps.cache.run({place: Span([1, 2, 3], 3, place.pages, 1, 3, **more)}, outputs=outputs)


@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize(("name", "value"), [("parents", [-1, 0, 0]), ("positions", [0, 5, 9])])
def test_trees_and_positions_are_refused(tiny_export, is_resident, name, value):
    llm = catlass_ep.LLM(tiny_export, ASCEND)
    if not is_resident:
        llm._engine.runner.device_binder = None
    assert not llm._engine.runner.takes("parents")
    with pytest.raises(catlass_ep.InputError, match=f"PagedAttention 'model.layers.0.*: {name} is not empty"):
        run_three_tokens(llm, **{name: value})


def test_a_resident_decoder_takes_only_ids_and_computes_only_logits(tiny_export):
    llm = catlass_ep.LLM(tiny_export, ASCEND)
    width = llm._engine.runner.output_widths["token_embeddings"]
    with pytest.raises(catlass_ep.InputError, match=r"ScatterND 'given_embeddings': .* only token ids"):
        run_three_tokens(llm, embeddings={1: np.ones(width, np.float32)})
    with pytest.raises(catlass_ep.InputError, match="only its logits, but not 'hidden_states'"):
        run_three_tokens(llm, ["hidden_states"])
    steps = Steps(llm).cache._device_binding._program._steps
    computed = {name for step in steps for name, _ in step.outputs}
    assert "logits" in computed and "token_embeddings" not in computed


@pytest.mark.parametrize(
    ("kernel", "node"), [("gemv", "QuantLinear 'lm_head'"), ("cpu_ep", "'lm_head/body/")]
)
def test_a_node_on_the_cpu_is_reported_and_the_model_still_runs(tiny_export, capfd, kernel, node):
    llm = catlass_ep.LLM(tiny_export, ASCEND | {"kernel.node.lm_head": kernel})
    assert re.search(f"copied to the NPU at each node, since .*{node}", capfd.readouterr().err)
    tokens = list(range(40))
    assert mean_kl(catlass_ep.LLM(tiny_export, EXACT).logits(tokens), llm.logits(tokens)) < 0.01


def test_a_large_vocabulary_passes_compare_and_takes_the_memory_of_its_file(tmp_path):
    model = tiny_llama(vocab_size=151936, hidden_size=128, num_attention_heads=4, num_hidden_layers=1)
    folder = export_llm(model, tmp_path, method="rtn")
    gc.collect()
    before, llm = torch.npu.memory_allocated(), catlass_ep.LLM(folder, ASCEND)
    size = sum(path.stat().st_size for path in folder.glob("*.data"))
    assert 0.95 < (torch.npu.memory_allocated() - before) / size < 1.1
    tokens = np.linspace(0, 151935, 9).astype(int).tolist()
    assert_close(llm.logits(tokens), catlass_ep.LLM(folder, EXACT).logits(tokens), 0.02)
    assert catlass_ep.compare(folder, None, ASCEND, tokens=8).passed


@pytest.mark.slow
def test_smollm_passes_the_owners_command(cli, smollm):
    status, out, _ = cli("ascend", "check", smollm("rotated"), "--emulate")
    assert status == 0 and "PASSED" in out
