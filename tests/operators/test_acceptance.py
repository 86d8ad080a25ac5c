"""Every case of acceptance/cases.csv, by its own rule."""

import numpy as np
import pytest
import torch
from acceptance import rules
from acceptance.case import ROWS, Case
from acceptance.runners import RUNNERS

from catlass_ep.export import export, set_verify_golden_data, set_verify_options
from catlass_ep.export._verify import options as verify_options


def cases(verifying):
    rows = [row for row in ROWS if row["case"].startswith("verify_") == verifying]
    return pytest.mark.parametrize("row", rows, ids=lambda row: row["case"])


def test_the_list_is_whole():
    assert len({row["case"] for row in ROWS}) == 153


@cases(verifying=False)
def test_case(row):
    RUNNERS[row["op"]](case := Case(row))
    for again in case.replays(row):
        RUNNERS[row["op"]](again)


class Polynomial(torch.nn.Module):
    """Computed view by view, so the views at the edges are partial."""

    def forward(self, x, y):
        def view(a, b):
            return (a * (a + b) - b) * b

        bands = zip(x.split(64), y.split(64), strict=True)
        return torch.cat([torch.cat(list(map(view, a.split(64, 1), b.split(64, 1))), 1) for a, b in bands])


class Threshold(torch.nn.Module):
    def forward(self, x):
        return torch.where(x >= 0.5, 1.0, 0.0)


@cases(verifying=True)
def test_verification_case(row, tmp_path, monkeypatch):
    monkeypatch.setattr(verify_options, "_options", verify_options.VerifyOptions())
    monkeypatch.chdir(tmp_path)
    case = Case(row)
    inputs = [
        torch.from_numpy(case.data(name, *case.sizes("rows", "cols"))) for name in case.types if name != "out"
    ]
    module = Polynomial() if len(inputs) == 2 else Threshold()
    golden = module(*(x.float() for x in inputs)).numpy().astype(case.type("out"))
    options = case.flags("enable_pass_verify", "pass_verify_save_tensor")
    if case.options["options_scope"] == "global":
        set_verify_options(**options)
        options = None
    set_verify_golden_data(goldens=[None] * len(inputs) + [golden])
    export(module, inputs, "model.onnx", verify_options=options)
    (saved,) = tmp_path.glob("verify_*/*_choose_kernels.npz")
    result = list(np.load(saved).values())[len(inputs)]
    np.testing.assert_allclose(result.astype(golden.dtype), golden, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("rule", ["E(2^-8)", "B(2^-7)", "P(0.006)", "T(1e-3)", "exact", "R", "Q"])
@pytest.mark.parametrize("factor", [1.2, np.nan])
def test_each_rule_can_fail(rng, rule, factor):
    e = rng.standard_normal(1000) * 4
    special = {"R": lambda y, e: rules.rule_r(y, e + 1e-3, e, 0), "Q": rules.rule_q}
    check = special.get(rule, lambda y, e: rules.check(rule, y, e))
    check(e, e)
    with pytest.raises(AssertionError):
        check(e * factor, e)
