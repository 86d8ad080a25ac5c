"""Each quant and each type of cache, on a dense model and on one with experts."""

import numpy as np
import onnx
import pytest
from families import tiny_model
from models import mean_kl, step, torch_logits
from nodes import normal, stock_session
from numpy.testing import assert_allclose

from catlass_ep import LLM, explain
from catlass_ep.custom_ops._attention.kv_cache import read, stored
from catlass_ep.custom_ops._formats.floats import Fp8, Mxfp4, Mxfp8
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.export import export_llm
from catlass_ep.export._quantize.schemes import round_to_nearest, scheme_of

TOKENS = np.random.default_rng(0).integers(0, 256, 100).tolist()


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
@pytest.mark.parametrize(
    ("quant", "bits"), [("w4a16", 4), ("w8a16", 8), ("fp8", 8), ("mxfp8", 8), ("mxfp4", 4)]
)
def test_weights_are_narrow_and_activations_are_not(tmp_path, family, quant, bits):
    model = tiny_model(family)
    folder = export_llm(
        model, tmp_path, quant, kv_cache="fp32", method="rtn", verify_options={"enable_pass_verify": True}
    )
    tensors = onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
    assert {tensor.dims[2] for tensor in tensors if tensor.name.endswith("_proj.weight")} == {4 * bits}
    assert {node.compute for node in explain(folder) if node.name.endswith(("_proj", "lm_head"))} == {"fp32"}
    found = LLM(folder).logits(TOKENS)
    assert_allclose(found, step(stock_session(folder / "model.onnx"), [TOKENS])[0][0], rtol=0, atol=1e-3)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not name.endswith("gate.weight"):
            is_tied = "embed" in name and model.config.tie_word_embeddings
            matrix = parameter.detach().numpy().reshape(-1, parameter.shape[-1])
            rounded = round_to_nearest(name, matrix, Integers(8) if is_tied else scheme_of(quant).grid)
            matrix[...] = rounded.decode(matrix.shape[1], 32)
    assert_allclose(found, torch_logits(model, TOKENS), rtol=0, atol=1e-3)


@pytest.mark.parametrize(("grid", "error"), [(Mxfp4(), 0.12), (Mxfp8(), 0.028), (Fp8(), 0.028)])
def test_narrow_floats_follow_blocks_of_any_size(rng, grid, error):
    matrix = normal(rng, 60, 500) * np.exp2(rng.integers(-12, 12, (60, 1))).astype(np.float32)
    lost = round_to_nearest("w", matrix, grid).decode(500, 32) - matrix
    assert np.mean(np.linalg.norm(lost, axis=1) / np.linalg.norm(matrix, axis=1)) < error


def test_int8_cache_is_half_the_size_and_close(tiny_checkpoint, tmp_path):
    wide, narrow = (
        LLM(export_llm(tiny_checkpoint, tmp_path / kind, "none", kv_cache=kind)) for kind in ("fp16", "int8")
    )
    assert (wide._engine.runner.bytes_per_token, narrow._engine.runner.bytes_per_token) == (8 * 24, 8 * 13)
    assert 0 < mean_kl(wide.logits(TOKENS), narrow.logits(TOKENS)) < 2e-3


def test_int8_cache_rounds_within_half_a_step_and_keeps_a_nan(rng):
    x = normal(rng, 50, 80) * np.exp2(rng.integers(-10, 13, (50, 1))).astype(np.float32)
    assert (
        np.abs(read(stored(x, np.int8)) - x) <= np.abs(x).max(axis=1, keepdims=True) / 127 * 1.125 / 2
    ).all()
    x[0, 40], x[1, 3] = np.nan, 1e6
    assert np.isnan(read(stored(x, np.int8))).sum(axis=1)[:3].tolist() == [32, 32, 0]
