"""torch_npu's calls on our kernels: eagerly, and exported."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from nodes import assert_close, quiet_options, run_ours, step_of

import catlass_ep
from ascend.calls import CALLS
from catlass_ep._base.arrays import as_array
from catlass_ep._provider.session import node_records
from catlass_ep.ascend._table import TABLE
from catlass_ep.export._modules.user_mappings import UserMappings

# The triangle of the sparse modes, and one more hidden key.
OTHER_MASK = torch.ones(2048, 2048, dtype=torch.bool).triu(1).index_fill(1, torch.tensor(1), True)


def assert_right(call, results):
    for found, wanted in zip(results, call.expected, strict=True):
        if wanted is None:
            continue
        found, wanted = as_array(found), wanted.numpy()
        if found.dtype == np.int8:
            assert found.shape == wanted.shape and np.abs(found - wanted).max() <= 1
            assert (found != wanted).mean() < 0.03
        elif found.dtype.kind in "iu" or found.itemsize == 1:
            np.testing.assert_array_equal(found.astype(np.float64), wanted, strict=True)
        else:
            assert_close(found, wanted, step_of(found.dtype))


def test_every_op_of_the_table_is_called():
    assert {call.op for call in CALLS.values()} == set(TABLE)


@pytest.mark.parametrize("title", CALLS)
def test_emulated_call_gives_the_documented_result(title):
    assert_right(CALLS[title], CALLS[title].run())


class AllCalls(torch.nn.Module):
    """Each call's first tensor is an input, and the others are constants."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        firsts = (torch.utils._pytree.tree_leaves(call.arguments) for call in calls)
        self.firsts = [next(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)) for leaves in firsts]

    def forward(self, *inputs):
        return [
            [
                y
                for y, wanted in zip(
                    call.run(lambda t, x=x, first=first: x if t is first else t), call.expected, strict=True
                )
                if wanted is not None
            ]
            for call, first, x in zip(self.calls, self.firsts, inputs, strict=True)
        ]


@pytest.mark.parametrize("word", ["matmul", "attention", ""])
@pytest.mark.slow
def test_exported_calls_run_on_our_kernels(word, tmp_path):
    others = [] if word else ["matmul", "attention"]
    calls = [call for call in CALLS.values() if word in call.op and not any(w in call.op for w in others)]
    module = AllCalls(calls)
    inputs = [first.clone() for first in module.firsts]
    path = catlass_ep.export.export(module, tuple(inputs), tmp_path / "calls.onnx")
    session = catlass_ep.create_session(path, None, quiet_options())
    feeds = {value.name: as_array(x) for value, x in zip(session.get_inputs(), inputs, strict=True)}
    results = iter(run_ours(session, feeds))
    for call in calls:
        assert_right(call, [None if wanted is None else next(results) for wanted in call.expected])
    ran = {record.op_type for record in node_records(session) if record.runs} - {"MatMul"}
    assert ran == {op for call in calls for op in TABLE[call.op].ours.split()}
    assert catlass_ep.compare(path, feeds).passed


@pytest.mark.parametrize(
    ("title", "change", "words"),
    [
        ("quant_matmul int32", {"group_sizes": [1, 1, 32]}, "group_sizes is not implemented"),
        ("quant_matmul int32", {"x2": torch.zeros(2, 64, 24, dtype=torch.int8)}, r"x2 .* \[2, 64, 24\]"),
        ("quant_matmul int32", {"x2": torch.zeros(32, 24, dtype=torch.int8)}, "npu_quant_matmul: .*32"),
        ("weight_quant_batchmatmul groups int8", {"antiquant_group_size": 48}, "antiquant_group_size .* 48"),
        ("grouped_matmul floats", {"act_type": 4}, "act_type .* as 4"),
        ("grouped_matmul floats", {"offset": [torch.ones(3, 64)]}, "argument offset is not"),
        ("fused_infer_attention_score band", {"softmax_lse_flag": True}, "softmax_lse_flag"),
        ("fused_infer_attention_score band", {"pse_shift": torch.ones(1)}, "pse_shift"),
        ("fused_infer_attention_score band", {"atten_mask": None}, "atten_mask .* as None"),
        ("fused_infer_attention_score band", {"sparse_mode": 9}, "sparse_mode .* as 9"),
        ("fused_infer_attention_score band", {"atten_mask": OTHER_MASK}, "atten_mask .* but a triangle"),
        ("fused_infer_attention_score top left", {"atten_mask": OTHER_MASK}, "but a triangle"),
        ("fused_infer_attention_score packed", {"atten_mask": OTHER_MASK}, "but a triangle"),
        ("fused_infer_attention_score latent", {"atten_mask": OTHER_MASK}, "but a triangle"),
        ("fused_infer_attention_score one query", {"atten_mask": OTHER_MASK}, "but a triangle"),
        ("fused_infer_attention_score whole mask", {"atten_mask": torch.ones(6, 32)}, "atten_mask .*float32"),
        ("fused_infer_attention_score band", {"actual_seq_lengths_kv": [33, 2]}, "lengths_kv .* 0 to 32"),
        ("incre_flash_attention paged", {"actual_seq_lengths": [33, 2]}, "lengths .* 0 to 32"),
        ("grouped_matmul split", {"group_list": [4, 0, 5], "group_list_type": 1}, "group_list_type .* as 1"),
        ("grouped_matmul pairs", {"group_list": [5, 10]}, "group_list .* other groups"),
        ("grouped_matmul int8", {"per_token_scale": [torch.ones(9)] * 2}, "per_token_scale .* 2 tensors"),
        ("grouped_matmul along k", {"group_list": [4, 4, 9], "split_item": 0}, "split_item .* along K"),
        ("quant_matmul int32", {"bias": torch.ones(24)}, "bias .*float32"),
        ("dynamic_quant groups", {"group_index": torch.tensor([2, 5]).int()}, "group_index"),
        ("dynamic_quant smooth", {"quant_mode": "pertensor"}, "quant_mode"),
        ("dynamic_mx_quant e2m1", {"axis": 0}, "axis .* as 0"),
    ],
)
def test_an_argument_that_we_lack_is_named(title, change, words):
    with pytest.raises(catlass_ep.InputError, match=words):
        replace(CALLS[title], arguments=CALLS[title].arguments | change).run()


def test_export_names_the_argument_too(tmp_path, torch_npu):
    class Quantizer(torch.nn.Module):
        def forward(self, x):
            return torch_npu.npu_dynamic_mx_quant(x, round_mode="floor")

    with pytest.raises(catlass_ep.InputError, match="npu_dynamic_mx_quant: the argument round_mode"):
        catlass_ep.export.export(Quantizer(), torch.ones(2, 64).half(), tmp_path / "model.onnx")
    assert not list(tmp_path.glob("*onnx*"))


def test_an_export_takes_no_other_mask_than_the_triangle(tmp_path, torch_npu):
    class Causal(torch.nn.Module):
        def forward(self, x, mask):
            settings = {"input_layout": "BNSD", "sparse_mode": 3}
            return torch_npu.npu_prompt_flash_attention(x, x, x, atten_mask=mask, **settings)

    x, triangle = torch.randn(1, 1, 4, 16).half(), torch.ones_like(OTHER_MASK).triu(1)
    with pytest.raises(catlass_ep.InputError, match=r"atten_mask .* but a triangle"):
        catlass_ep.export.export(Causal(), (x, OTHER_MASK), tmp_path / "model.onnx")
    path = catlass_ep.export.export(Causal(), (x, triangle), tmp_path / "model.onnx")
    session = catlass_ep.create_session(path, None, quiet_options())
    (y,) = session.run(None, {"x": x.numpy(), "mask": triangle.numpy()})
    np.testing.assert_array_equal(y, Causal()(x, triangle).numpy())
    with pytest.raises(Exception, match="atten_mask must be a triangle"):
        session.run(None, {"x": x.numpy(), "mask": OTHER_MASK.numpy()})


def test_a_mapping_that_quantizes_with_torch_npu_is_judged_apart_from_that(torch_npu):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 256, bias=False).half(), torch.randn(5, 64).half()
    scale = layer.weight.detach().abs().amax(1) / 7
    words = torch_npu.npu_convert_weight_to_int4pack(
        (layer.weight.detach().t() / scale).round().int().contiguous()
    )

    def check(factor):
        mappings = {
            torch.nn.Linear: lambda _, x: factor * torch_npu.npu_weight_quant_batchmatmul(x, words, scale)
        }
        with torch.no_grad():
            (user := UserMappings(layer, mappings)).check((x,))
        return user.errors[""]

    assert check(1) > 0.05
    with pytest.raises(catlass_ep.InputError, match="computes something else"):
        check(1.2)
