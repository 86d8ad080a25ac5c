from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from models import tiny_llama
from nodes import assert_close, quiet_options, stock_session
from torch import nn
from torch.nn import functional

import catlass_ep
from catlass_ep._session import node_records
from catlass_ep.export import export


class Block(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.masked = masked
        self.norm, self.dropout = nn.RMSNorm(48), nn.Dropout(0.5)
        self.q, self.kv, self.out = nn.Linear(48, 64), nn.Linear(48, 64, bias=False), nn.Linear(64, 48)
        self.gate, self.up = nn.Linear(48, 70), nn.Linear(48, 70)
        self.pooled = nn.Linear(70, 5)
        nn.init.normal_(self.norm.weight, 1, 0.2)

    def forward(self, x):
        h = self.dropout(self.norm(x))
        q = self.q(h).unflatten(-1, (4, 16)).transpose(1, 2)
        k, v = self.kv(h).unflatten(-1, (4, 16)).transpose(1, 2).chunk(2, dim=1)
        mask = (x[:, None, None, :, 0] > -1) if self.masked else None
        attended = functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=not self.masked, enable_gqa=True
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return self.pooled((functional.silu(self.gate(x)) * self.up(x)).mean(1))


def run(path, *inputs, **options):
    session = catlass_ep.create_session(path, options, quiet_options())
    feeds = {value.name: tensor.numpy() for value, tensor in zip(session.get_inputs(), inputs, strict=True)}
    result = session.run(None, feeds)[0]
    return result, Counter(record.op_type for record in node_records(session) if record.runs), feeds


@pytest.mark.parametrize(
    ("quant", "masked", "tolerance"),
    [("none", False, 1e-5), ("none", True, 1e-5), ("w8a8", False, 3e-3), ("w4a8", True, 3e-2)],
)
def test_block_is_mapped_and_matches_torch(tmp_path, quant, masked, tolerance):
    torch.manual_seed(0)
    block, x = Block(masked), torch.randn(3, 11, 48)
    dynamic = {"x": {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens")}}
    path = export(block, (torch.randn(2, 7, 48),), tmp_path / "block.onnx", quant, dynamic)
    assert block.training and sorted(p.name for p in tmp_path.iterdir()) == ["block.onnx", "block.onnx.data"]
    onnx.checker.check_model(path)
    found, ran, feeds = run(path, x)
    assert (
        ran.items()
        >= {"QuantLinear": 6, "RmsNorm": 1, "DotProductAttention": 1, "GatedActivation": 1}.items()
    )
    assert_close(found, block.eval()(x).detach().numpy(), tolerance)
    assert_close(run(path, x, compute="fp32")[0], stock_session(path).run(None, feeds)[0], 1e-5)


def test_shared_half_precision_weight_is_stored_once(tmp_path):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 64).half(), torch.randn(2, 3, 64).half()
    module = nn.Sequential(layer, nn.Tanh(), layer)
    found, ran, _ = run(export(module, x, tmp_path / "m.onnx", "w8a8"), x)
    assert ran["QuantLinear"] == 2 and found.dtype == np.float16
    assert (tmp_path / "m.onnx.data").stat().st_size == 64 * 64
    assert_close(found, module(x).detach().numpy(), 1e-2)


def test_transformers_model_goes_through_torch_export(tmp_path):
    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny_llama()

        def forward(self, ids):
            return self.model(ids, use_cache=False).logits

    module, ids = Logits(), torch.arange(24).reshape(2, 12)
    found, ran, _ = run(export(module, (ids,), tmp_path / "m.onnx", "none"), ids)
    assert (ran["QuantLinear"], ran["DotProductAttention"], ran["RmsNorm"]) == (15, 2, 5)
    assert_close(found, module(ids).detach().numpy(), 1e-4)


def test_bad_arguments(tmp_path):
    with pytest.raises(catlass_ep.InputError, match="quant is 'w3'; choose from w4a8"):
        export(nn.Linear(2, 2), torch.ones(2), tmp_path / "m.onnx", "w3")
    with pytest.raises(catlass_ep.InputError, match=r"must be a torch.nn.Module"):
        export(len, (), tmp_path / "m.onnx")
