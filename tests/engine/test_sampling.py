"""The native sampler against the same rules in float64 NumPy, on every instruction set."""

import math

import numpy as np
import pytest

from catlass_ep._base.errors import InputError
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.sampling import Sampler, logprob_of

FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.6},
    {"top_k": 7},
    {"top_k": 700, "temperature": 2.0},
    {"top_p": 0.9, "temperature": 0.7},
    {"top_p": 0.3, "temperature": 1.5},
    {"min_p": 0.05},
    {"top_k": 300, "top_p": 0.8, "min_p": 0.01, "temperature": 1.3},
]


class FixedMask:
    def __init__(self, is_allowed):
        self.bits = np.packbits(is_allowed, bitorder="little").tobytes()
        self.masks_given = 0

    def allowed(self):
        self.masks_given += 1
        return self.bits

    def add(self, token):
        assert self.bits[token // 8] >> token % 8 & 1


def logits_of(kind, size, seed=0):
    random = np.random.default_rng(seed)
    if kind == "peaked":
        return (random.permutation(-2.2 * np.log(np.arange(1, size + 1))) + 20).astype(np.float32)
    flat = random.normal(size=size).astype(np.float32)
    if kind == "masked":
        flat[1:][random.random(size - 1) < 0.9] = -np.inf
    return {"flat": flat, "masked": flat, "tied": np.round(flat), "rising": np.sort(flat)}[kind]


def probabilities(logits, temperature=1.0, top_k=None, top_p=None, min_p=0):
    order = np.argsort(-logits, kind="stable")
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    if top_k:
        weights[order[top_k:]] = 0
    if top_p:
        totals = weights[order].cumsum()
        weights[logits < logits[order[np.searchsorted(totals, top_p * totals[-1])]]] = 0
    weights[weights < min_p] = 0
    return weights / weights.sum()


def noise_of(key, position, size):
    """Every token's noise, as csrc/sampling/noise.h defines it. Seeded answers change if this does."""
    state = (key + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    high, low = divmod(state ^ state >> 31, 2**32)
    bits = (np.arange(size, dtype=np.uint32) ^ low) * 0x9E3779B1
    bits = (bits ^ bits >> 16) * 0x85EBCA6B + high
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    uniform = (((bits ^ bits >> 16) >> 1) + 0.5) / 2**31
    return -np.log(-np.log1p(-uniform))


def assert_fits(counts, shares):
    """Pearson's test at 4.5 standard deviations. Tokens that are expected under ten times count as one."""
    assert not counts[shares == 0].any()
    expected = shares * counts.sum()
    is_rare = expected < 10
    counts = np.append(counts[~is_rare], counts[is_rare].sum())
    expected = np.append(expected[~is_rare], expected[is_rare].sum())
    chi_square = ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum()
    freedom = np.count_nonzero(expected) - 1
    # The cube root is nearly normal (Wilson and Hilferty).
    variance = 2 / (9 * freedom)
    assert abs((chi_square / freedom) ** (1 / 3) - 1 + variance) < 4.5 * math.sqrt(variance)


@pytest.mark.parametrize("kind", ["peaked", "flat"])
@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_draws_have_the_right_distribution(settings, kind):
    logits = logits_of(kind, 1000) / (2 if kind == "peaked" else 1)
    sampler = Sampler(SamplingParams(**settings, seed=1))
    counts = np.bincount([sampler.pick(logits) for _ in range(20_000)], minlength=len(logits))
    assert_fits(counts, probabilities(logits, **settings))


def test_neighbouring_seeds_and_positions_are_independent():
    logits = np.zeros(12, np.float32)
    samplers = [Sampler(SamplingParams(temperature=1.0, seed=seed)) for seed in range(200)]
    tokens = np.array([[sampler.pick(logits) for _ in range(200)] for sampler in samplers])
    for first, second in [(tokens[::2], tokens[1::2]), (tokens[:, ::2], tokens[:, 1::2])]:
        assert_fits(np.bincount((12 * first + second).ravel()), np.full(144, 1 / 144))


def test_without_a_seed_answers_differ():
    assert Sampler(SamplingParams()).key != Sampler(SamplingParams()).key


@pytest.mark.parametrize("kind", ["peaked", "flat", "tied", "masked", "rising"])
def test_the_best_tokens_are_those_of_the_gumbel_max_rule(kind, isa):
    for size in (1, 5, 64, 1001, 20_011):
        logits = logits_of(kind, size)
        for seed, settings in enumerate(FILTERS):
            sampler = Sampler(SamplingParams(**settings, seed=seed), isa=isa)
            is_kept = probabilities(logits, **settings) > 0
            scores = logits.astype(np.float64) / sampler.temperature + noise_of(sampler.key, 2, size)
            ranked = [token for token in np.argsort(-scores).tolist() if is_kept[token]]
            best = sampler.likeliest(logits, 2, 9)
            assert [token for token, _ in best] == ranked[:9]
            np.testing.assert_allclose([score for _, score in best], scores[ranked[:9]], atol=1e-4)
            assert {token for token, _ in sampler.likeliest(logits, 0, size)} == set(ranked)
            assert [sampler.pick(logits) for _ in range(3)][2] == ranked[0]


def test_every_instruction_set_gives_the_same_bits(isa):
    def results(isa):
        logits = logits_of("flat", 262_144 - 3)
        mask = FixedMask(np.arange(len(logits)) % 7 > 0)
        params = SamplingParams(top_k=200_000, top_p=0.5, repetition_penalty=1.2, seed=0)
        sampler = Sampler(params, range(0, 9000, 3), mask, isa)
        picked = [sampler.pick(logits) for _ in range(10)]
        return picked, sampler.likeliest(logits, 0, 20), logprob_of(5, logits, 20, isa)

    assert results(isa) == results("portable")


@pytest.mark.parametrize("size", [3, 64, 77, 5000])
def test_penalties_biases_and_the_mask_apply_in_that_order(size, isa):
    logits = logits_of("flat", size)
    untouched = logits.copy()
    is_allowed = np.arange(size) % 3 != 1
    prompt = [0, 2, 2, size - 1]
    biases = {0: 2.5, 1: 100, 2: -0.5}
    params = SamplingParams(
        repetition_penalty=1.7, presence_penalty=0.3, frequency_penalty=0.11, logit_bias=biases
    )
    mask = FixedMask(is_allowed)
    sampler = Sampler(params, prompt, mask, isa)
    counts = np.zeros(size)
    for _ in range(30):
        is_seen = (counts > 0) | np.isin(np.arange(size), prompt)
        expected = np.where(is_seen, np.where(logits > 0, logits / 1.7, logits * 1.7), logits)
        expected = expected - np.where(counts > 0, 0.3 + 0.11 * counts, 0)
        expected[list(biases)] += list(biases.values())
        expected[~is_allowed] = -np.inf
        token = int(expected.argmax())
        assert sampler.likeliest(logits, 0, 1) == [(token, pytest.approx(expected[token], abs=1e-5))]
        assert sampler.pick(logits) == token
        counts[token] += 1
    assert (sampler.position, mask.masks_given) == (30, 30)
    np.testing.assert_array_equal(logits, untouched)
    # The grammar says nothing of later tokens.
    assert sampler.likeliest(logits, 1, 1)[0][0] == 1


def test_a_draft_may_have_fewer_logits_than_the_model():
    sampler = Sampler(SamplingParams(logit_bias={1: 5, 900: 9}), (), FixedMask(np.arange(1000) > 0))
    assert sampler.likeliest(np.zeros(3, np.float32), 0, 5) == [(1, 5), (2, 0)]
    assert sampler.likeliest(np.zeros(1, np.float32), 0, 5) == []


@pytest.mark.parametrize("settings", [{}, {"top_k": 1}, {"top_k": 1, "top_p": 0.5, "temperature": 9.0}])
def test_of_equal_logits_the_lowest_id_wins(settings, isa):
    logits = np.zeros(300, np.float32)
    logits[[70, 71, 299]] = 1
    sampler = Sampler(SamplingParams(**settings), isa=isa)
    assert {sampler.pick(logits) for _ in range(50)} == {70}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 5e-324}, {1}),
        ({"temperature": 1e308}, {0, 1, 3, 4}),
        ({"temperature": 1e308, "top_k": 2}, {1, 4}),
        ({"temperature": 1e308, "top_p": 0.4}, {1, 4}),
        ({"temperature": 100.0, "top_k": 10**30, "seed": 10**30}, {0, 1, 4}),
        ({"top_p": 5e-324}, {1}),
        ({"top_p": 1.0}, {0, 1, 4}),
        ({"top_p": 1 - 1e-16}, {0, 1, 4}),
        ({"min_p": 1.0}, {1}),
        ({"min_p": 5e-324}, {0, 1, 4}),
    ],
    ids=str,
)
def test_extreme_settings(settings, expected, isa):
    logits = np.array([0, 1, -np.inf, -1e20, 0.999], np.float32)
    sampler = Sampler(SamplingParams(**{"seed": 0} | settings), isa=isa)
    assert {sampler.pick(logits) for _ in range(200)} == expected


@pytest.mark.parametrize("settings", [{}, *FILTERS], ids=str)
def test_the_largest_floats_are_logits_like_any_other(settings, isa):
    largest = np.finfo(np.float32).max
    logits = np.array([-largest, 0, largest, 1e-45], np.float32)
    assert Sampler(SamplingParams(**settings), isa=isa).pick(logits) == 2


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 100, 130])
def test_a_row_without_a_finite_largest_logit_is_refused(bad, place, isa):
    logits = np.full(131, -np.inf if bad < 0 else 0, np.float32)
    logits[place] = bad
    for settings in ({}, {"top_p": 0.5}):
        with pytest.raises(InputError, match=f"gave a logit of {bad};"):
            Sampler(SamplingParams(**settings), isa=isa).pick(logits)
    with pytest.raises(InputError, match=f"gave a logit of {bad};"):
        logprob_of(1, logits, 3, isa)


@pytest.mark.parametrize("kind", ["peaked", "flat", "tied", "masked", "rising"])
@pytest.mark.parametrize("size", [1, 19, 1001, 262_144])
def test_log_probabilities(kind, size, isa):
    logits = logits_of(kind, size)
    with np.errstate(divide="ignore"):
        expected = np.log(probabilities(logits))
    ranked = [token for token in np.argsort(-logits, kind="stable")[:20].tolist() if logits[token] > -np.inf]
    found = logprob_of(0, logits, 20, isa)
    assert list(found.top) == ranked
    np.testing.assert_allclose(
        [found.logprob, *found.top.values()], expected[[0, *ranked]], rtol=0, atol=1e-6
    )
    assert logprob_of(0, logits, 0, isa) == (0, found.logprob, {})
