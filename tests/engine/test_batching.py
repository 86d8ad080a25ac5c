"""Many prompts at once on a pool of pages."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from families import tiny_model
from guessing import guess_with
from models import answered, in_order_of_ending

from catlass_ep import LLM, InputError
from catlass_ep._base.errors import ContextLengthError
from catlass_ep._engine.bindings import SessionBinding
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.runners import PAGE_TOKENS
from catlass_ep.export import export_llm

LENGTHS = [1, 2, 5, 17, 30, 39, 40, 41, 100, 120, 127, 128, 129, 250, 300, 600]
PROMPTS = [np.random.default_rng(length).integers(256, size=length).tolist() for length in LENGTHS]


def together(llm, prompts, count, **settings):
    requests = [
        llm._engine.request(ids, SamplingParams(count, True, temperature=1, seed=seed, **settings))
        for seed, ids in enumerate(prompts)
    ]
    assert sorted(in_order_of_ending(llm._engine, requests)) == list(range(len(requests)))
    return [request.tokens for request in requests]


def alone(llm, prompts, count):
    return [list(llm.stream(ids, count, True, temperature=1, seed=seed)) for seed, ids in enumerate(prompts)]


@pytest.mark.parametrize(
    ("family", "kv_cache"),
    [
        ("gemma3", "fp16"),
        ("gpt2", "fp32"),
        ("phi3 longrope", "fp16"),
        ("mixtral", "int8"),
        ("deepseek_v3", "fp16"),
    ],
)
def test_sixteen_prompts_give_the_tokens_that_each_gives_alone(family, kv_cache, tmp_path, steps):
    model = tiny_model(family)
    paged, plain = (
        LLM(export_llm(model, tmp_path, kv_cache=kv_cache, method="rtn") / name)
        for name in ("", "model.onnx")
    )
    assert paged._engine.is_paged and plain._engine.is_paged == ("deepseek" in family)
    assert together(paged, PROMPTS, 30) == alone(paged, PROMPTS, 30) == alone(plain, PROMPTS, 30)
    assert paged.logits(PROMPTS[-1]).tobytes() == plain.logits(PROMPTS[-1]).tobytes()
    sizes = [[len(span.tokens) for span in spans] for spans in steps]
    assert [1] * 16 in sizes and max(map(sum, sizes)) == 512
    assert any(size.count(1) > 5 and max(size) > 100 for size in sizes)


def test_a_full_pool_makes_requests_wait(paged_export, steps):
    llm, prompts = LLM(paged_export, pool_tokens=5 * PAGE_TOKENS), PROMPTS[:-1]
    assert together(llm, prompts, 300) == alone(llm, prompts, 300)
    for spans in steps:
        pages = [page for span in spans for page in span.pages]
        assert len(set(pages)) == len(pages) and set(pages) <= set(range(5))
    starts = sum(span.end == len(span.tokens) for spans in steps for span in spans)
    assert starts > len(prompts), "some sequence gave its pages back and started again"


def test_requests_may_speculate_in_a_batch_and_in_a_full_pool(paged_export, steps, monkeypatch, rng):
    llm, prompts = LLM(paged_export, pool_tokens=5 * PAGE_TOKENS), PROMPTS[4:12]
    expected = alone(llm, prompts, 200)
    texts = {tuple(prompt): prompt + answer for prompt, answer in zip(prompts, expected, strict=True)}

    def mostly_right(known):
        truth = next(text for text in texts.values() if text[: len(known)] == known)[len(known) :]
        return [token if rng.random() < 0.8 else 0 for token in truth[:7]]

    guess_with(monkeypatch, mostly_right)
    assert together(llm, prompts, 200, speculate=True) == expected
    assert any(sum(span.output_rows > 1 for span in spans) > 2 for spans in steps)


def test_a_conversation_goes_on_after_an_answer_that_was_dropped(paged_export, tiny_export):
    params = SamplingParams(9, True, speculate=False)
    for engine in (LLM(folder)._engine for folder in (paged_export, tiny_export / "model.onnx")):
        first = engine.follow([engine.request(PROMPTS[9], params)], steps_ahead=1)
        prompt = [*PROMPTS[9], next(first)[1].token, next(first)[1].token, *PROMPTS[4]]
        first.close()
        request = answered(engine, prompt, params)
        assert request.tokens == answered(engine, prompt, params, owner=None).tokens
        assert request.reused == len(PROMPTS[9]) + 1


def test_a_finished_prompt_makes_room_at_once(paged_export, steps):
    llm = LLM(paged_export, batch_size=2)
    requests = [
        llm._engine.request([1], SamplingParams(count, True, speculate=False)) for count in (20, 3, 0, 3, 3)
    ]
    assert in_order_of_ending(llm._engine, requests) == [2, 1, 3, 4, 0]
    assert len(steps) == 20 and max(map(len, steps)) == 2


def test_a_list_of_texts_with_a_stop_string(paged_export, tiny_export, steps):
    llm, prompts, sampling = (
        LLM(paged_export),
        ["one", "a second prompt", "три"],
        {"temperature": 2, "seed": 0},
    )
    stop = next(letter for letter in llm.generate(prompts[1], 40, **sampling)[10:] if letter.isascii())
    expected = [
        LLM(tiny_export / "model.onnx").generate(prompt, 40, stop=stop, **sampling) for prompt in prompts
    ]
    steps.clear()
    assert llm.generate(prompts, 40, stop=stop, **sampling) == expected and len(steps[0]) == 3
    assert llm.generate([]) == []


def test_an_answer_ends_where_the_pool_is_full(paged_export):
    request = answered(LLM(paged_export, pool_tokens=100)._engine, PROMPTS[2], SamplingParams(200, True))
    assert request.finish == "length"
    assert request.tokens == list(LLM(paged_export).stream(PROMPTS[2], 128 - 5 + 1, True))


def test_a_kernel_sees_only_the_part_of_the_pool_that_was_used(paged_export, monkeypatch):
    pages_seen = []
    bind = SessionBinding.bind_output
    monkeypatch.setattr(
        SessionBinding, "bind_output", lambda *given: pages_seen.append(given[2].shape()[0]) or bind(*given)
    )
    llm = LLM(paged_export)
    llm.logits(PROMPTS[-2])
    assert set(pages_seen) == {4} and llm._engine._pool_tokens() > 100 * PAGE_TOKENS


def test_limits_are_named(paged_export, tiny_export):
    with pytest.raises(ContextLengthError, match="has 129 tokens, but the pool holds 128; raise pool_tokens"):
        LLM(paged_export, pool_tokens=100).generate("a" * 129, chat_template=False)
    with pytest.raises(InputError, match="has no pool of pages"):
        LLM(Path(__file__).parents[1] / "fixtures" / "export_v1", pool_tokens=100)
    with pytest.raises(InputError, match="batch_size is 0"):
        LLM(paged_export, batch_size=0)


def test_a_newcomer_shares_the_start_of_a_running_sequence(paged_export):
    llm, start = LLM(paged_export, batch_size=2), PROMPTS[-2]
    prompts, counts = [[*start, 1], [2], [*start, 3], [*start[:200], 4]], [40, 2, 5, 60]
    requests = [
        llm._engine.request(ids, SamplingParams(n, True)) for ids, n in zip(prompts, counts, strict=True)
    ]
    in_order_of_ending(llm._engine, requests)
    assert [request.reused for request in requests] == [0, 0, 256, 128]
    # The last one outlives the sequence whose page it took.
    assert [r.tokens for r in requests] == [list(llm.stream(r.prompt, r.limit, True)) for r in requests]


def test_a_calibrated_export_runs_on_pages_to_the_same_bits_until_its_graph_is_edited(
    tiny_checkpoint, tmp_path
):
    folder = export_llm(tiny_checkpoint, tmp_path, kv_cache="fp16")
    paged, plain = LLM(folder), LLM(folder / "model.onnx")
    assert paged._engine.is_paged and not plain._engine.is_paged
    assert paged.logits(PROMPTS[-2]).tobytes() == plain.logits(PROMPTS[-2]).tobytes()
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    model.doc_string = "edited"
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    assert not LLM(folder)._engine.is_paged
