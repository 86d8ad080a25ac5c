"""A model whose weights are scaled against each other gives the unscaled model's answer."""

import numpy as np
import pytest
import torch
from families import tiny_model
from models import torch_logits

from catlass_ep import LLM, InputError
from catlass_ep.export import export_llm

TOKENS = np.random.default_rng(0).integers(0, 256, 60).tolist()
ALL, ONE_HEAD = slice(None), slice(0, 16)
# The family, then each parameter with the part of it that is scaled, and the factor.
CASES = {
    "keys": ("qwen2", {"k_proj": (ALL, 32768), "q_proj": (ALL, 1 / 32768)}),
    "queries": ("phi3", {"qkv_proj": (slice(0, 96), torch.tensor([1e6] * 64 + [1e-6] * 32)[:, None])}),
    "values": ("qwen2", {"v_proj": (ALL, 1e-5), "o_proj": (ALL, 1e5)}),
    "one head": ("qwen2", {"v_proj": (ONE_HEAD, 1e6), "o_proj": ((ALL, slice(0, 32)), 1e-6)}),
    "head norms": ("qwen3", {"k_norm": (ALL, 1e6), "q_norm": (ALL, 1e-6)}),
    "up": ("mistral", {"up_proj": (ALL, 1e-6), "down_proj": (ALL, 1e6)}),
    "gains": ("mistral", {"input_layernorm": (ALL, 1e6)} | {f"{x}_proj": (ALL, 1e-6) for x in "qkv"}),
}


def scaled(family, changes):
    model = tiny_model(family)
    for name, parameter in model.named_parameters():
        if change := changes.get(name.split(".")[-2]):
            parameter.data[change[0]] *= change[1]
    return model


@pytest.mark.parametrize("case", CASES)
def test_a_pair_that_is_far_apart_loses_nothing(case, tmp_path):
    def error(model):
        found = LLM(export_llm(model, tmp_path, "w8a8", method="rtn")).logits(TOKENS)
        return np.linalg.norm(found - expected)

    plain, model = tiny_model(CASES[case][0]), scaled(*CASES[case])
    expected = torch_logits(plain, TOKENS)
    np.testing.assert_allclose(torch_logits(model, TOKENS), expected, rtol=0, atol=1e-3)
    assert error(model) < 1.3 * error(plain)


def test_what_no_pair_can_mend_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"_proj\.weight' reaches only .* too small for fp16 scales"):
        export_llm(scaled("gemma2", {"o_proj": (ALL, 1e-12)}), tmp_path, "w8a8", method="rtn")
    model = scaled("qwen2", {"k_proj": (ALL, 1e5), "q_proj": (ALL, 1e5)})
    with pytest.raises(InputError, match="--kv-cache fp32"):
        LLM(export_llm(model, tmp_path, "w8a8", method="rtn")).logits(TOKENS)
