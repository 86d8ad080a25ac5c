"""The calibrated quantizer, on small models. benchmarks/quality.py measures it on real ones."""

import subprocess
import sys
import weakref
from itertools import pairwise
from pydoc_data.topics import topics

import numpy as np
import onnx
import pytest
import torch
from families import FAMILIES, tiny_model
from models import assert_refused, mean_kl, tiny_llama, torch_logits
from nodes import assert_close, normal
from numpy.testing import assert_array_equal

from catlass_ep import LLM, InputError, _native, explain
from catlass_ep.custom_ops._formats.floats import Fp8, Mxfp4, Mxfp8
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.custom_ops._formats.rotated import Rotated, rotate
from catlass_ep.export import _calibration, export_llm
from catlass_ep.export._checkpoint.opening import open_checkpoint
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._graph.builder import GraphBuilder
from catlass_ep.export._layers.decoder import DecoderBuilder
from catlass_ep.export._output.store import ModelStore
from catlass_ep.export._quantize.calibrated import cores, quantizer
from catlass_ep.export._quantize.calibrated.feedback import ErrorFeedback
from catlass_ep.export._quantize.calibrated.gptq import round_matrix
from catlass_ep.export._quantize.calibrated.moments import Moments
from catlass_ep.export._quantize.calibrated.stages import embed, split_stages
from catlass_ep.export._quantize.schemes import round_to_nearest

TOKENS = np.random.default_rng(5).integers(256, size=200).tolist()
GRIDS = [
    Integers(4),
    Integers(8),
    Integers(8, True),
    Mxfp4(),
    Mxfp8(),
    Fp8(),
    *map(Rotated, (2, 3, 4, 5, 6, 8)),
]
VARIANTS = [
    {},
    {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_new"},
]


def with_outliers(model):
    """Real models have a few channels that are far larger than the rest."""
    with torch.no_grad():
        for layer in model.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            for norm, readers in [
                (layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]),
                (layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]),
            ]:
                norm.weight[[3, 40]] *= 60
                for reader in readers:
                    reader.weight[:, [3, 40]] /= 60
    return model


def divergence(model, folder):
    return mean_kl(torch_logits(model, TOKENS), LLM(folder).logits(TOKENS))


def bits_of_matrices(folder):
    """Rotated codes take 8 * bits + 1 bytes for each 64, and the others 4 * bits for each 32."""
    tensors = onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
    sizes = {tensor.name: tensor.dims[2] for tensor in tensors if len(tensor.dims) == 3}
    return {name: size // (8 if size % 2 else 4) for name, size in sizes.items()}


def size_of(folder):
    return (folder / "model.onnx.data").stat().st_size


@pytest.mark.parametrize("variant", [*VARIANTS, {"hidden_act": "relu"}, *FAMILIES], ids=str)
def test_values_and_gradients_equal_torchs(variant, rng, tmp_path):
    model = tiny_model(variant) if isinstance(variant, str) else tiny_llama(**variant)
    ids = rng.integers(256, size=(2, 25))
    checkpoint = open_checkpoint(model)
    config, _ = checkpoint.decoder()
    with ModelStore(tmp_path / "unused") as store:
        builder = GraphBuilder(store, "fp32")
        graph = DecoderBuilder(builder, Tensors(checkpoint, config, None), config, "fp32").build().graph
    tables, stages = split_stages(graph, ids.shape[1])
    assert len(stages) == 2 * model.config.num_hidden_layers + 1
    (values,) = embed(tables, ids)
    tape = []
    for stage in stages:
        tape += [node.run(values) for node in stage.load()]
        x = values[stage.nodes[-1].outputs[0]]
        values = stage.keep_live(values)
    embedding, embedded = model.get_input_embeddings(), []
    embedding.register_forward_hook(lambda module, ids, rows: embedded.append(rows))
    logits = model(torch.tensor(ids)).logits
    gradients = {graph.outputs[0]: normal(rng, *x.shape)}
    (expected,) = torch.autograd.grad(logits, embedded, torch.from_numpy(gradients[graph.outputs[0]]))
    for backpropagate in reversed(tape):
        backpropagate(gradients)
    gradient = gradients[next(iter(tables))]
    assert x.dtype == gradient.dtype == np.float32
    assert_close(x, logits.detach().numpy(), 1e-5)
    assert_close(gradient, (expected * getattr(embedding, "embed_scale", 1)).numpy(), 1e-4)


def test_feedback_factors_the_rotated_moments(rng):
    x = normal(rng, 500, 320) * np.geomspace(0.1, 100, 320, dtype=np.float32)
    # Whole numbers with 127 in each column, so that the moments lose nothing in 8 bits.
    codes = np.rint(127 * rotate(x) / np.abs(rotate(x)).max(axis=0))
    x = rotate(codes * np.abs(rotate(x)).max(axis=0) / 127)
    moments = Moments("w", np.split(x, 2), [np.ones(250, np.float32)] * 2)
    feedback = ErrorFeedback(moments, Rotated(4))
    damped = x.T.astype(np.float64) @ x + np.diag(moments.damping())
    expected = rotate(rotate(damped).T)[np.ix_(feedback.order, feedback.order)]
    np.fill_diagonal(expected, expected.diagonal() * (1 + 2e-4))
    found = (np.tril(feedback.shares) * feedback.costs) @ np.tril(feedback.shares).T
    assert_close(found / found.trace(), expected / expected.trace(), 1e-5)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_the_native_loop_is_gptq_with_the_best_scale(rng, grid):
    levels = np.unique(grid.levels()[np.isfinite(grid.levels())])
    original = normal(rng, 32, 45) * levels[-1] / 2
    updated = original + normal(rng, 32, 45) / 8
    scales = np.array([[0.5], [1], [-2]], np.float32).repeat(45, axis=1)
    shares, costs = normal(rng, 32, 32) / 16, rng.random(32, np.float32)
    trials = np.zeros((3, 32, 45), np.float32)
    losses = np.zeros((3, 45))
    for found, loss, scale in zip(trials, losses, scales, strict=True):
        for column in reversed(range(32)):
            done = slice(column + 1, 32)
            target = updated[column] + shares[done, column] @ (original[done] - found[done] * scale)
            found[column] = grid.snap(target / scale)
            loss += costs[column] * (target - found[column] * scale) ** 2
    chosen, chosen_scales, errors = _native.round_block(levels, original, updated, scales, shares, costs)
    assert_array_equal(chosen_scales, scales[losses.argmin(axis=0), 0])
    assert_array_equal(chosen, np.choose(losses.argmin(axis=0), trials))
    assert_array_equal(errors, original - chosen * chosen_scales)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_feedback_lowers_the_error_of_products_in_the_same_layout(rng, grid):
    x = normal(rng, 4000, 20) @ normal(rng, 20, 100) + normal(rng, 4000, 100) / 2
    matrix = normal(rng, 50, 100)
    matrix[7] = 0
    plain = round_to_nearest("w", matrix, grid)
    better = round_matrix("w", matrix, ErrorFeedback(Moments("w", [x[:2000]]), grid), grid, 16)
    for found, expected in [(better.values, plain.values), (better.scales, plain.scales)]:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    plain_error, error = (np.square(x[2000:] @ (w.decode(100, 32) - matrix).T).sum() for w in (plain, better))
    assert error < 0.5 * plain_error and not better.decode(100, 32)[7].any()


@pytest.mark.parametrize(
    ("quant", "method", "changes"),
    [
        *(
            (quant, method, VARIANTS[method == "gptq"])
            for quant in ("rotated", "w4a8")
            for method in ("quick", "gptq")
        ),
        ("rotated", "quick", VARIANTS[1]),
        ("w8a8", "quick", VARIANTS[0]),
        ("w8a8-token", "quick", VARIANTS[1]),
    ],
    ids=str,
)
def test_it_beats_rounding_to_nearest(tmp_path, quant, method, changes):
    model = with_outliers(tiny_llama(**changes))
    calibrated, plain = (export_llm(model, tmp_path / m, quant, method=m) for m in (method, "rtn"))
    assert divergence(model, calibrated) < 0.4 * divergence(model, plain)
    computes = {node.compute for node in explain(calibrated) if node.name.endswith("_proj")}
    assert computes == {{"rotated": "int8_rotated", "w8a8-token": "int8_token"}.get(quant, "int8")}


def test_the_size_counts_what_smoothing_adds(tmp_path):
    model = tiny_llama(hidden_size=288, num_hidden_layers=1)
    too_small = size_of(export_llm(model, tmp_path, size=100)) - 1
    assert size_of(export_llm(model, tmp_path, size=too_small / 1e6)) <= too_small


@pytest.mark.parametrize(("quant", "sizes"), [("rotated", (0.04, 0.06, 0.08)), ("w4a8", (0.08, 0.1))])
def test_size_is_filled_but_not_passed(tmp_path, quant, sizes):
    model = tiny_llama()
    folders = [export_llm(model, tmp_path / str(size), quant, size=size) for size in (*sizes, 1)]
    for size, folder in zip(sizes, folders, strict=False):
        assert size * 1e6 - 4096 < size_of(folder) <= size * 1e6
    assert set(bits_of_matrices(folders[-1]).values()) == {8}
    divergences = [divergence(model, folder) for folder in folders]
    assert all(better < 0.8 * worse for worse, better in pairwise(divergences))


@pytest.mark.parametrize(("quant", "growth"), [("rotated", 1.1), ("w4a8", 1.021)])
def test_the_default_size_is_about_that_of_rounding_to_nearest(tmp_path, quant, growth):
    default, plain = (
        size_of(export_llm(tiny_llama(), tmp_path / m, quant, method=m)) for m in ("quick", "rtn")
    )
    assert 0.9 * plain < default <= growth * plain


@pytest.mark.parametrize(
    ("quant", "size", "quiet"), [("rotated", None, 0), ("rotated", None, 1), ("w4a8", 0.1, 1)]
)
def test_bits_go_where_they_matter(tmp_path, quant, size, quiet):
    model = tiny_llama()
    with torch.no_grad():
        model.model.layers[quiet].mlp.down_proj.weight *= 0.01
        model.model.layers[quiet].self_attn.o_proj.weight *= 0.01
    bits = bits_of_matrices(export_llm(model, tmp_path, quant, size=size))
    few, many = (
        [b for name, b in bits.items() if f"layers.{layer}." in name] for layer in (quiet, 1 - quiet)
    )
    assert len(many) == 7 and min(many) >= max(few) and sum(many) >= sum(few) + 12


def test_calibration_text_is_used_however_it_was_saved(tiny_checkpoint, tiny_export, tmp_path):
    text, results = topics["execmodel"][:6000], []
    for index, content in enumerate([text.encode(), text.replace("\n", "\r\n").encode("utf-16")]):
        (tmp_path / "text").write_bytes(content)
        folder = export_llm(tiny_checkpoint, tmp_path / str(index), calibration=tmp_path / "text")
        results.append((folder / "model.onnx.data").read_bytes())
    assert results[0] == results[1] != (tiny_export / "model.onnx.data").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--size", "0.01"], ["size is 0.01 MB", "at least"]),
        (["--size", "nan"], ["size is nan"]),
        (["--size", "1", "--method", "rtn"], ["method quick or gptq"]),
        (["--calibration", "missing.txt"], ["cannot read missing.txt"]),
        (["--calibration", "short.txt"], ["short.txt has 5 tokens", "at least"]),
        (["--calibration", "short.txt", "--quant", "none"], ["calibration text serves only"]),
    ],
)
def test_bad_arguments(cli, tiny_checkpoint, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("hello")
    assert_refused(cli("export", tiny_checkpoint, "out", *arguments), *words)
    assert not (tmp_path / "out").exists()


def test_the_text_has_other_languages_and_the_guessers_answers(tiny_checkpoint, tmp_path, monkeypatch):
    seen, calibrate = {}, quantizer.CalibratedQuantizer.calibrate

    def recording(self, graph, tokens, *arguments):
        seen["tokens"] = tokens
        calibrate(self, graph, tokens, *arguments)

    monkeypatch.setattr(quantizer.CalibratedQuantizer, "calibrate", recording)
    monkeypatch.setattr("catlass_ep.export._guesser.learning.wants_guesser", lambda _: True)
    monkeypatch.setattr(
        "catlass_ep.export._llm.add_guesser", lambda _, answers, __: seen.update(answers=answers)
    )
    tokenizer = LLM(export_llm(tiny_checkpoint, tmp_path))._engine.tokenizer
    assert any(tokenizer.decode(row.tolist()).startswith("上周末") for row in seen["tokens"])
    assert str(seen["answers"][0].tokens[:20])[1:-1] in str(seen["tokens"].tolist())


def test_the_copy_is_freed_before_quantizing(tiny_checkpoint, tmp_path, monkeypatch):
    copies, alive = [], []
    open_runner, calibrate = _calibration.open_runner, quantizer.CalibratedQuantizer.calibrate

    def opening(*arguments):
        runner = open_runner(*arguments)
        copies.append(weakref.ref(runner.session))
        return runner

    def checking(*arguments):
        alive.extend(copy() is not None for copy in copies)
        calibrate(*arguments)

    monkeypatch.setattr(_calibration, "open_runner", opening)
    monkeypatch.setattr("catlass_ep.export._guesser.learning.wants_guesser", lambda _: True)
    monkeypatch.setattr(quantizer.CalibratedQuantizer, "calibrate", checking)
    export_llm(tiny_checkpoint, tmp_path)
    assert alive == [False]


def test_the_number_of_cores_changes_no_bit(tiny_checkpoint, tiny_export, tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "default_threads", lambda: 5)
    found = export_llm(tiny_checkpoint, tmp_path)
    assert (found / "model.onnx.data").read_bytes() == (tiny_export / "model.onnx.data").read_bytes()


def test_a_nan_weight_is_named(tmp_path):
    model = tiny_llama()
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = np.nan
    with pytest.raises(InputError, match=r"layers.1.mlp.up_proj.weight' holds nan"):
        export_llm(model, tmp_path)


def test_it_needs_no_torch(tiny_checkpoint, tmp_path):
    program = "import sys; sys.modules['torch'] = None;"
    program += "import catlass_ep.export as e; e.export_llm(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", program, tiny_checkpoint, tmp_path], check=True)
    assert LLM(tmp_path).generate("a", 3)


def test_a_start_token_outside_the_vocabulary_and_an_fp32_cache(tmp_path):
    model = tiny_llama(bos_token_id=9999)
    assert divergence(model, export_llm(model, tmp_path, "w8a8", kv_cache="fp32")) < 0.01
