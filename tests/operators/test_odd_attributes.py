"""Values that could pass for a missing attribute, or for a flag that is set."""

import numpy as np
import pytest
from nodes import ORT_VERSION, StockNode, assert_close, normal
from test_stock_layers import qmoe, qmoe_inputs

from catlass_ep import InputError, explain


def attention(rng, **attributes):
    return StockNode(
        "Attention", {name: normal(rng, 1, 2, 8, 8, dtype=np.float16) for name in "qkv"}, **attributes
    )


@pytest.mark.parametrize(
    ("scale", "reason"), [(0.0, "scale=0 is not supported"), (-1.0, "its scale is negative")]
)
def test_attention_leaves_a_scale_that_is_not_positive(rng, scale, reason):
    with pytest.raises(InputError, match=f"left to another provider: {reason}"):
        explain(attention(rng, scale=scale).model, {"strict": 1})


@pytest.mark.parametrize("value", [-1, 2])
def test_only_1_sets_a_flag(rng, value):
    case = attention(rng, is_causal=value)
    assert_close(case.run()[0], case.run_stock()[0], 4e-3)
    case = qmoe(qmoe_inputs(rng, (4,)), block_size=32, normalize_routing_weights=value)
    assert_close(case.run()[0], case.run_stock()[0], 1e-4)


@pytest.mark.skipif(ORT_VERSION < (1, 32), reason="older releases may lack the attribute")
def test_experts_of_0_bits_are_not_given_the_default(rng):
    case = qmoe(qmoe_inputs(rng, (4,)), block_size=32, fc1_expert_weight_bits=0)
    with pytest.raises(InputError, match="fc1_expert_weight_bits=0 is not supported"):
        explain(case.model, {"strict": 1})
