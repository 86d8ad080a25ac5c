"""Calls share the batch and the pool, and none can hold another up."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from families import tiny_model
from models import answered, in_order_of_ending, tiny_llama

from catlass_ep import LLM
from catlass_ep._engine.batch import Batch
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.engine import STEPS_AHEAD, tokens_of
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.runners import CHUNK, PAGE_TOKENS
from catlass_ep._engine.thread import EngineThread
from catlass_ep.export import export_llm

TOKENS = np.random.default_rng(0).integers(0, 250, 3000).tolist()
SHORT = [251, 252, 253]


def sampled(count, seed=0, **settings):
    return SamplingParams(count, True, temperature=1, seed=seed, **{"speculate": False, **settings})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export_llm(tiny_llama(max_position_embeddings=4000), tmp_path_factory.mktemp("long"), method="rtn")


@pytest.fixture
def beside(monkeypatch, steps):
    """Runs two calls, of which the second arrives during a given step. Returns the steps after that one."""

    def run_both(engine, first, second, step):
        has_arrived = threading.Event()
        submit = EngineThread.submit
        run = CacheManager.run
        joined = []

        def noting_submit(thread, call, requests):
            submit(thread, call, requests)
            if any(request is second[0] for _, request in requests):
                has_arrived.set()

        def holding_run(*arguments):
            if len(steps) == step:
                joined.append(threads.submit(in_order_of_ending, engine, second))
                assert has_arrived.wait(60)
            return run(*arguments)

        with monkeypatch.context() as patch, ThreadPoolExecutor(1) as threads:
            patch.setattr(EngineThread, "submit", noting_submit)
            patch.setattr(CacheManager, "run", holding_run)
            steps.clear()
            # With pauses, the steps would depend on how fast this thread reads.
            list(engine.follow(first, steps_ahead=10**6))
            joined[0].result()
        return steps[step + 1 :]

    return run_both


def assert_as_alone(folder, requests):
    engine = LLM(folder, threads=1)._engine
    for request in requests:
        alone = answered(engine, request.prompt, request.params, scored_from=request.scored_from, owner=None)
        assert (request.tokens, request.prompt_logprobs) == (alone.tokens, alone.prompt_logprobs)


@pytest.mark.parametrize(
    ("graph", "sizes", "count", "length", "scored_from"),
    [
        pytest.param("", {}, 32, 20, None, id="a full batch"),
        pytest.param("", {"batch_size": 1}, 2, 20, None, id="a batch of one"),
        pytest.param("", {"pool_tokens": 8 * PAGE_TOKENS}, 32, 20, None, id="a full pool"),
        pytest.param("", {"pool_tokens": 4 * PAGE_TOKENS}, 1, 400, None, id="a pool that one fills"),
        pytest.param("", {}, 2, 3000, None, id="a long prefill"),
        pytest.param("", {}, 2, 900, 1, id="a scored prompt"),
        pytest.param("model.onnx", {}, 3, 20, None, id="no pages"),
        pytest.param("model.onnx", {}, 1, 3000, None, id="no pages and a long prefill"),
    ],
)
def test_a_short_request_starts_at_the_next_step(folder, beside, graph, sizes, count, length, scored_from):
    engine = LLM(folder / graph, threads=1, **sizes)._engine
    heavy = [
        engine.request(TOKENS[:length], sampled(20, seed, logprobs=2), scored_from=scored_from)
        for seed in range(count)
    ]
    short = engine.request(SHORT, sampled(2))
    later = beside(engine, heavy, [short], step=2)
    assert SHORT in [span.tokens for span in later[0]]
    assert any((span.tokens, span.end) == (short.tokens[:1], 4) for spans in later[1:3] for span in spans)
    assert max(map(len, later)) <= sizes.get("batch_size", 32)
    if scored_from:
        assert max(sum(span.output_rows for span in spans) for spans in later) <= 128 + 2
    assert_as_alone(folder, [*heavy, short])


def test_two_large_calls_get_half_of_the_batch_each(folder, beside):
    engine = LLM(folder, threads=1, batch_size=8)._engine
    first = [engine.request([1], sampled(30, seed)) for seed in range(20)]
    second = [engine.request(TOKENS[:60], sampled(30, seed)) for seed in range(20)]
    later = beside(engine, first, second, step=2)
    assert [sum(span.end > 60 for span in spans) for spans in later[4:20]] == [4] * 16
    assert {len(spans) for spans in later[4:20]} == {8}


def test_a_long_prompt_goes_in_small_chunks_while_another_call_decodes(folder, beside):
    engine = LLM(folder, threads=1)._engine
    later = beside(engine, [engine.request(SHORT, sampled(40))], [engine.request(TOKENS, sampled(1))], step=1)
    assert [[len(span.tokens) for span in spans] for spans in later[:20]] == [[1, 128]] * 20


def test_a_suspended_sequence_loses_only_the_pages_that_others_need(folder, beside):
    engine = LLM(folder, threads=1, pool_tokens=8 * PAGE_TOKENS)._engine
    long = engine.request(TOKENS[:1000], sampled(20))
    later = beside(engine, [long], [engine.request(SHORT, sampled(2))], step=4)
    assert sum(len(span.tokens) for spans in later for span in spans) < PAGE_TOKENS + 25
    assert long.reused == 0


def test_the_samples_of_a_long_prompt_compute_little_of_it_again(folder, steps):
    engine = LLM(folder, threads=1)._engine
    in_order_of_ending(engine, [engine.request(TOKENS, sampled(2, seed)) for seed in range(32)])
    assert sum(len(span.tokens) for spans in steps for span in spans) < len(TOKENS) + 3 * CHUNK


def test_a_stream_of_short_calls_cannot_starve_a_large_one(folder):
    engine = LLM(folder, threads=1, pool_tokens=4 * PAGE_TOKENS)._engine
    large = engine.request(TOKENS[:400], sampled(100))

    def keep_asking(_):
        for count in itertools.count():
            answered(engine, SHORT, sampled(9))
            if large.done or count == 500:
                return count

    with ThreadPoolExecutor(3) as threads:
        counts = threads.map(keep_asking, range(3))
        in_order_of_ending(engine, [large])
        assert max(counts) < 500
    assert_as_alone(folder, [large])


def test_the_scheduler_sees_only_a_few_batches_of_a_long_list(tiny_export, monkeypatch):
    queued = []
    next_step = Batch.next_step

    def counted(batch):
        queued.append(sum(len(batch.sequences_of(call)) for call in batch.calls))
        return next_step(batch)

    monkeypatch.setattr(Batch, "next_step", counted)
    llm = LLM(tiny_export, threads=1)
    prompts = [f"{number % 10}" for number in range(1000)]
    assert llm.generate(prompts, 2) == 100 * llm.generate(prompts[:10], 2)
    assert max(queued) == 4 * 32


@pytest.mark.parametrize(("graph", "sizes"), [("", {"pool_tokens": 3 * PAGE_TOKENS}), ("model.onnx", {})])
def test_a_reader_that_stops_gives_up_its_place_and_can_go_on_later(folder, graph, sizes):
    llm = LLM(folder / graph, threads=1, batch_size=1, **sizes)
    requests = [llm._engine.request(TOKENS[n : n + 130], sampled(200)) for n in range(6)]
    streams = [tokens_of(llm._engine.follow([request])) for request in requests]
    firsts = [next(stream) for stream in streams]
    assert len(list(llm.stream(TOKENS[:200], 150, True))) == 150
    assert max(len(request.tokens) for request in requests) <= STEPS_AHEAD
    assert [[first, *stream] for first, stream in zip(firsts, streams, strict=True)] == [
        request.tokens for request in requests
    ]
    assert_as_alone(folder, requests)


def test_a_waiting_request_can_be_cancelled(folder):
    engine = LLM(folder, threads=1, batch_size=1)._engine
    running, waiting = (engine.request(SHORT, sampled(3000)) for _ in range(2))
    pieces = engine.follow([running, waiting])
    next(pieces)
    waiting.cancel()
    assert next(piece for index, piece in pieces if index == 1) == (None, "")
    assert waiting.finish == "cancelled" and not waiting.tokens and not running.done


@pytest.mark.parametrize(
    ("family", "graph"),
    [("qwen3_5", ""), ("qwen3_5", "model.onnx"), ("gemma3", ""), ("phi3 longrope", ""), ("qwen3", "")],
)
def test_random_crowds_in_a_small_pool_get_the_tokens_that_each_gets_alone(family, graph, tmp_path):
    path = export_llm(tiny_model(family), tmp_path, method="rtn") / graph
    sizes = {} if graph else {"pool_tokens": 5 * PAGE_TOKENS}
    engine = LLM(path, threads=1, batch_size=2, **sizes)._engine

    def call_at_random(seed):
        random = np.random.default_rng(seed)
        requests = []
        for _ in range(random.integers(1, 4)):
            length = random.choice([3, 30, 128, 140, 250, 400])
            prompt = TOKENS[:length] + random.integers(0, 2, random.integers(3)).tolist()
            params = SamplingParams(random.integers(1, 30), True, top_k=2, seed=seed, speculate=seed % 2 == 0)
            requests.append(engine.request(prompt, params, history_length=random.choice([0, length - 2])))
        pieces = engine.follow(requests, steps_ahead=random.choice([1, 3, 64]))
        list(itertools.islice(pieces, random.choice([2, 1000, 1000])))
        pieces.close()
        return [request for request in requests if request.finish == "length"]

    with ThreadPoolExecutor(6) as threads:
        finished = list(itertools.chain(*threads.map(call_at_random, range(18))))
    assert len(finished) > 15
    assert_as_alone(path, finished)
    # No page has been lost.
    assert len(answered(engine, TOKENS[1:630], sampled(5)).tokens) == 5
