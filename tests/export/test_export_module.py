from collections import Counter

import numpy as np
import onnx
import pytest
import torch
import transformers
from models import tiny_llama
from nodes import assert_close, quiet_options, stock_session, tensor_of
from torch import nn
from torch.nn import functional

import catlass_ep
from catlass_ep._base.data_hash import DATA_HEADER
from catlass_ep._provider.session import node_records
from catlass_ep.export import export
from catlass_ep.export._modules.user_mappings import UserMappings
from catlass_ep.export._quantize.schemes import round_to_nearest, scheme_of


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
    [
        ("none", False, 1e-5),
        ("none", True, 1e-5),
        ("w8a8", False, 3e-3),
        ("w4a8", True, 3e-2),
        ("mxfp8", True, 1e-2),
    ],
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
    assert (tmp_path / "m.onnx.data").stat().st_size == len(DATA_HEADER) + 64 * 64
    np.testing.assert_allclose(found, module(x).detach().numpy(), rtol=0, atol=1e-2)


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


class OddNorm(nn.Module):
    """Written so that no pass knows it."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(64) + 0.5)

    def forward(self, x):
        return x * 8 / (x.norm(dim=-1, keepdim=True) ** 2 + 64e-6).sqrt() * self.gain


class OddLinear(nn.Linear):
    def forward(self, x):
        return (x[..., None, :] * self.weight).sum(-1) + self.bias


MAPPINGS = {
    OddNorm: lambda norm, x: catlass_ep.torch.rms_norm(x, norm.gain)[0],
    OddLinear: lambda layer, x: catlass_ep.torch.quant_linear(x, layer.weight, bias=layer.bias, k=64),
}


def test_a_users_classes_are_mapped_quantized_and_reported(tmp_path, capfd):
    torch.manual_seed(0)
    module, x, reports = nn.Sequential(OddNorm(), OddLinear(64, 64), nn.Tanh()), torch.randn(3, 64), []
    export(module, x, tmp_path / "plain.onnx")
    assert "Mapped to ai.catlass: nothing" in capfd.readouterr().err
    path = export(
        module,
        x,
        tmp_path / "m.onnx",
        "w8a8",
        mappings=MAPPINGS,
        report=reports.append,
        verify_options={"enable_pass_verify": True},
    )
    found, ran, _ = run(path, x)
    assert ran == {"RmsNorm": 1, "QuantLinear": 1}
    assert (tmp_path / "m.onnx.data").stat().st_size == len(DATA_HEADER) + 64 * 64
    assert_close(found, module(x).detach().numpy(), 2e-2)
    assert [(entry.module, entry.op) for entry in reports[0].mapped] == [
        ("0", "RmsNorm"),
        ("1", "QuantLinear"),
    ]
    assert [(entry.module, entry.op) for entry in reports[0].left] == [("2", "Tanh")]
    assert max(reports[0].mapping_errors.values()) < 1e-6 and "forward" not in vars(module[0])


@pytest.mark.parametrize(
    ("mappings", "message"),
    [
        ({OddNorm: lambda norm, x: x + 1}, "OddNorm '0' is off by"),
        ({OddNorm: lambda norm, x: MAPPINGS[OddNorm](norm, x) * 1.2}, "off by 20.0% on the example, so"),
        ({OddNorm: lambda norm, x: MAPPINGS[OddNorm](norm, x) * 1.02}, "off by 2.0%"),
        (
            {OddNorm: lambda norm, x: catlass_ep.torch.rms_norm(x, norm.gain)},
            r"shapes .*the module gives \[\[3, 64",
        ),
        ({OddLinear: len}, "names OddLinear, but the module holds none"),
        ({"OddNorm": len}, "needs a module class"),
    ],
)
def test_a_wrong_mapping_is_refused(tmp_path, mappings, message):
    module = nn.Sequential(OddNorm())
    with pytest.raises(catlass_ep.InputError, match=message):
        export(module, torch.randn(3, 64), tmp_path / "m.onnx", mappings=mappings)
    assert not list(tmp_path.iterdir()) and "forward" not in vars(module[0])


def in_scheme(quant):
    def mapping(layer, x):
        scheme = scheme_of(quant)
        tables = round_to_nearest("weight", layer.weight.detach().numpy(), scheme.grid).tables()
        return catlass_ep.torch.quant_linear(x, *map(tensor_of, tables), k=64, compute=scheme.compute)

    return mapping


def by_token(layer, x):
    codes, steps = catlass_ep.torch.dynamic_quant(x)
    weight, scales = catlass_ep.torch.dynamic_quant(layer.weight)
    modes = {"a_mode": "token", "b_mode": "channel", "out_dtype": torch.float32}
    return catlass_ep.torch.quant_matmul(codes, weight, steps[:, 0], scales[:, 0], trans_b=1, **modes)


@pytest.mark.parametrize("quant", ["w4a8", "w8a8", "w8a8-token", "mxfp4", "fp8", "rotated", "by token"])
def test_a_mapping_is_judged_apart_from_its_own_quantization(quant):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 256, bias=False), torch.randn(5, 64)
    if quant.startswith("w8"):
        # With an outlier, rounding the activations costs more than rounding the weights.
        x[:, 3] *= 30
        layer.weight.data[:, 3] = 0
    right = by_token if quant == "by token" else in_scheme(quant)

    def check(change):
        mappings = UserMappings(layer, {nn.Linear: lambda layer, x: change(right(layer, x))})
        with torch.no_grad():
            mappings.check((x,))
        return mappings.errors[""]

    assert check(lambda y: y) > 0.005
    for change in (lambda y: y * 1.2, lambda y: y * 0.8, lambda y: y + 0.2 * y.flip(-1)):
        with pytest.raises(catlass_ep.InputError, match="computes something else"):
            check(change)


@pytest.mark.parametrize(("quant", "tolerance"), [("none", 1e-5), ("w8a8", 1e-2)])
def test_bert_matches_torch_at_other_sizes(tmp_path, quant, tolerance):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    bert, reports = transformers.BertModel(transformers.BertConfig(vocab_size=100, **sizes)).eval(), []
    ids, mask = torch.randint(100, (3, 20)), torch.arange(20) < torch.tensor([[20], [7], [13]])
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("tokens", max=512)}
    example = (ids[:2, :9].clone(), mask[:2, :9].long())
    path = export(bert, example, tmp_path / "bert.onnx", quant, (axes, axes), report=reports.append)
    found, ran, _ = run(path, ids, mask.long())
    assert ran == {"QuantLinear": 13, "DotProductAttention": 2, "LayerNormalization": 5}
    assert_close(found, bert(ids, mask.long()).last_hidden_state.detach().numpy(), tolerance)
    assert "encoder.layer.1.attention.self.query" in {entry.module for entry in reports[0].mapped}


@pytest.mark.parametrize("mapped", [False, True])
def test_convolutional_net_matches_torch(tmp_path, mapped):
    def conv(layer, x):
        return catlass_ep.torch.conv(
            x, layer.weight, layer.bias, strides=layer.stride, pads=layer.padding * 2
        )

    torch.manual_seed(0)
    front = [
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 16, 3, 2),
    ]
    net, x, reports = (
        nn.Sequential(*front, nn.ReLU(), nn.Flatten(), nn.Linear(144, 10)),
        torch.randn(4, 3, 16, 16),
        [],
    )
    net(x)
    path = export(
        net,
        x,
        tmp_path / "net.onnx",
        "none",
        mappings={nn.Conv2d: conv} if mapped else None,
        report=reports.append,
    )
    found, ran, _ = run(path, x)
    assert (ran["QuantLinear"], ran["Conv"]) == (1, 2 * mapped)
    assert (" and 1 more: the CPU provider's" in str(reports[0])) != mapped
    assert_close(found, net.eval()(x).detach().numpy(), 1e-5)


def test_bad_arguments(tmp_path):
    with pytest.raises(catlass_ep.InputError, match="quant is 'w3'; choose from rotated, w4a8"):
        export(nn.Linear(2, 2), torch.ones(2), tmp_path / "m.onnx", "w3")
    with pytest.raises(catlass_ep.InputError, match=r"must be a torch.nn.Module"):
        export(len, (), tmp_path / "m.onnx")
