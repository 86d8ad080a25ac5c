"""Long use of a real model, with flat memory and repeatable results. `make test-full` runs this."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from test_plugin import resident_megabytes

import catlass_ep

PROMPT = list(range(1000, 1040))


@pytest.fixture(scope="module")
def folder(smollm):
    return smollm("w4a8")


def assert_steady(job, rounds, settled):
    """After `settled` rounds the allocators have what they need. Medians ignore a passing rise."""
    results, sizes = set(), []
    for _ in range(rounds):
        results.add(repr(job()))
        sizes.append(resident_megabytes())
    early, late = (sorted(part)[len(part) // 2] for part in (sizes[settled : 2 * settled], sizes[-settled:]))
    print(f"{early:.1f} MB, and at the end {late:.1f}")
    assert len(results) == 1 and late - early < 8


def test_20000_decode_steps(folder):
    llm = catlass_ep.LLM(folder)
    assert_steady(lambda: list(llm.stream(PROMPT, 500, ignore_eos=True)), 40, 5)


def test_200_sessions_in_turn(folder):
    assert_steady(lambda: list(catlass_ep.LLM(folder).stream(PROMPT, 3, ignore_eos=True)), 200, 20)


@pytest.mark.parametrize("pool", ["own", "onnxruntime"])
def test_4_threads_on_one_session(folder, pool):
    llm = catlass_ep.LLM(folder, {"pool": pool})

    def answer(length):
        return list(llm.stream(PROMPT[:length], 12, ignore_eos=True))

    def together():
        assert list(threads.map(answer, lengths)) == alone

    lengths = (3, 10, 25, 40)
    alone = list(map(answer, lengths))
    with ThreadPoolExecutor(4) as threads:
        assert_steady(together, 30, 7)
