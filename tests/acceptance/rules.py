"""The comparison rules. y is a result and e the expected value. Under every rule, a NaN fails."""

import re

import numpy as np


def number(text):
    return 2.0 ** int(text[2:]) if text.startswith("2^") else float(text)


def wide(y, e):
    assert y.shape == e.shape
    y, e = y.astype(np.float64), e.astype(np.float64)
    assert np.isfinite(y).all() and np.isfinite(e).all()
    return y, e, np.abs(y - e)


def rule_e(y, e, r, floor=1):
    y, e, d = wide(y, e)
    assert (d / np.maximum(floor, np.abs(e))).max() <= r


def rule_b(y, e, r):
    rule_e(y, e, r, floor=2**-8)


def rule_p(y, e, epsilon):
    y, e, d = wide(y, e.astype(y.dtype))
    assert np.count_nonzero((d > epsilon) & (d > epsilon * np.abs(e))) <= int(y.size * epsilon)
    assert np.count_nonzero((np.abs(y) <= 1e-6) & (np.abs(e) > 1e-6)) <= 1000


def rule_t(y, e, epsilon):
    y, e, d = wide(y, e.astype(y.dtype))
    misses = np.count_nonzero(d > epsilon), np.count_nonzero(d > epsilon * np.maximum(np.abs(y), np.abs(e)))
    assert min(misses) <= y.size * epsilon


def rule_r(y, baseline, truth, floors, small=0):
    """The result's errors, as ratios to a plain baseline's. Elements up to `small` are only counted."""

    def figures(result):
        result, t, d = wide(result, truth)
        large = (np.minimum(np.abs(result), np.abs(t)) > small) if small else np.full(t.shape, True)
        relative = d[large] / (np.abs(t[large]) + 1e-7)
        return np.array([relative.max(), relative.mean(), np.sqrt(np.mean(d * d))]), np.count_nonzero(
            d[~large] > small
        )

    (ours, our_misses), (plain, plain_misses) = figures(y), figures(baseline)
    assert (ours / np.maximum(plain, floors) < [10, 2, 2]).all()
    assert our_misses < 2 * max(plain_misses, 1)


def rule_q(y, truth):
    """The baseline is the truth itself, so the bound is twice the floor."""
    rule_e(y, truth, 2 * 2**-4)


def floors_of(rule):
    return [[number(item) for item in group.split("|")] for group in re.findall(r"R\((.+?)\)", rule)]


def check(rule, y, e):
    """For the rules that need only the expected value."""
    if rule == "exact":
        return np.testing.assert_array_equal(y, e.astype(y.dtype), strict=True)
    letter, bound = re.search(r"\b([EBPT])\((.+?)\)", rule).groups()
    {"E": rule_e, "B": rule_b, "P": rule_p, "T": rule_t}[letter](y, e, number(bound))
