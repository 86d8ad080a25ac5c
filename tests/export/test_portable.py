"""`export --portable`: a graph of stock ops, which needs no plugin."""

import shutil

import numpy as np
import onnx
import onnxruntime_genai as genai
import pytest
from families import FAMILIES, LONG_AFTER, tiny_model
from models import assert_refused, mean_kl, step, tiny_llama, torch_logits
from nodes import ORT_VERSION, stock_session
from numpy.testing import assert_allclose

from catlass_ep import LLM, InputError, compare, explain
from catlass_ep.export import export_llm

TOKENS = np.random.default_rng(0).integers(0, 256, 70).tolist()
REFUSED = {
    "deepseek_v2": "LatentAppend .* no stock op with a cache of that kind",
    "deepseek_v3": "LatentAppend .* no stock op with a cache of that kind",
    "gemma4 experts": "ExpertLinear .* experts whose gate goes through gelu",
}
ODD_SIZES = [("head_dim", 24), ("intermediate_size", 40), ("moe_intermediate_size", 40)]
# Between them, these have every kind of node that gets a form of its own.
QUICK = ("gemma4", "gpt_oss", "qwen3_5", "phi3 longrope", "gpt2")
EXPRESSED = [
    pytest.param(family, marks=[] if family in QUICK else pytest.mark.slow)
    for family in FAMILIES
    if family not in REFUSED and (ORT_VERSION >= (1, 32) or "gemma4" not in family)
]


def stock_shaped(family):
    """Some tiny models have odd sizes, which stock ops refuse and no published model has."""
    settings = FAMILIES[family][1]
    changes = {name: 32 for name, size in settings.items() if (name, size) in ODD_SIZES}
    if "qwen3_5" in family:
        changes["head_dim"] = 64
    if family == "phi3 longrope":
        factors = {"short_factor": np.linspace(1, 1.7, 8).tolist(), "long_factor": list(range(2, 10))}
        rope = settings["rope_parameters"] | factors | {"partial_rotary_factor": 0.5}
        changes = {"hidden_size": 128, "rope_parameters": rope}
    return tiny_model(family, **changes)


def stock_llama():
    return tiny_llama(hidden_size=96)


def in_steps(folder, tokens, first):
    """Plain onnxruntime's logits for a prompt, for three tokens at once, and then token by token."""
    session = stock_session(folder / "model.onnx")
    starts = [0, first, *range(first + 3, len(tokens))]
    rows, past = [], None
    for start, end in zip(starts, [*starts[1:], len(tokens)], strict=True):
        logits, past = step(session, [tokens[start:end]], np.ones((1, end)), past)
        rows.append(logits[0])
    return np.concatenate(rows)


def op_types(folder):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    assert not model.functions and {node.domain for node in model.graph.node} <= {"", "com.microsoft"}
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize("family", EXPRESSED)
def test_floats_match_transformers_in_plain_onnxruntime(family, tmp_path):
    model = stock_shaped(family)
    folder = export_llm(model, tmp_path, "none", portable=True)
    assert "GroupQueryAttention" in op_types(folder)
    assert_allclose(in_steps(folder, TOKENS, LONG_AFTER + 5), torch_logits(model, TOKENS), rtol=0, atol=1e-3)
    short = TOKENS[:30]
    assert_allclose(in_steps(folder, short, 1), torch_logits(model, short), rtol=0, atol=1e-3)
    assert_allclose(LLM(folder).logits(TOKENS), torch_logits(model, TOKENS), rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", EXPRESSED)
def test_quantized_weights_are_those_of_our_own_export(family, tmp_path):
    model = stock_shaped(family)
    settings = {"quant": "w4a16", "method": "rtn", "kv_cache": "fp32"}
    expected = LLM(export_llm(model, tmp_path / "ours", **settings)).logits(TOKENS)
    folder = export_llm(model, tmp_path / "portable", portable=True, **settings)
    assert {"MatMulNBits", "GatherBlockQuantized"} <= set(op_types(folder))
    assert_allclose(in_steps(folder, TOKENS, LONG_AFTER + 5), expected, rtol=0, atol=1e-3)


@pytest.mark.skipif(ORT_VERSION >= (1, 32), reason="this onnxruntime runs it")
def test_an_older_onnxruntime_refuses_shared_caches_and_does_not_crash(tmp_path):
    folder = export_llm(stock_shaped("gemma4"), tmp_path, "none", portable=True)
    with pytest.raises(InputError, match="GroupQueryAttention"):
        LLM(folder).logits(TOKENS)


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        *REFUSED.items(),
        ("mistral", "PagedAttention .* heads of a multiple of 16 elements, and not 24"),
        ("qwen3_5", "PagedAttention .* rotary embedding of a multiple of 16 elements, and not 8"),
        ("granitemoe", "ExpertLinear .* 40 is no multiple of 32"),
    ],
)
def test_other_families_are_refused_with_the_reason(family, reason, tmp_path):
    with pytest.raises(InputError, match=f"cannot be portable: for {reason}"):
        export_llm(tiny_model(family), tmp_path / "out", portable=True)
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    verified = {"enable_pass_verify": True}
    return export_llm(
        stock_llama(), tmp_path_factory.mktemp("portable"), portable=True, verify_options=verified
    )


def test_the_default_is_one_graph_of_fused_ops(portable):
    assert [path.name for path in portable.glob("*.onnx")] == ["model.onnx"]
    nodes = onnx.load(portable / "model.onnx", load_external_data=False).graph.node
    products = [node for node in nodes if node.op_type == "MatMulNBits"]
    assert all(onnx.helper.get_node_attr_value(node, "accuracy_level") == 4 for node in products)
    assert op_types(portable).count("SimplifiedLayerNormalization") == 1
    ours = {node.op_type for node in explain(portable) if node.kernel}
    assert {"MatMulNBits", "GroupQueryAttention", "GatherBlockQuantized"} <= ours
    assert mean_kl(in_steps(portable, TOKENS, 20), LLM(portable).logits(TOKENS)) < 1e-3


def test_compare_passes_it_and_learn_refuses_it(portable, tiny_checkpoint, tmp_path, cli):
    folder = shutil.copytree(portable, tmp_path / "out")
    shutil.copy(tiny_checkpoint / "tokenizer.json", folder)
    assert compare(folder, tokens=16).passed
    assert_refused(cli("learn", folder), "--portable")


def test_the_command_names_the_quant_that_it_wrote(tmp_path, cli):
    stock_llama().save_pretrained(tmp_path / "model")
    assert "(w4a8, " in cli("export", tmp_path / "model", tmp_path / "out", "--portable", "--method=rtn")[1]


def test_a_tied_table_is_stored_once(tmp_path):
    model = stock_llama()
    sizes = []
    for is_portable in (False, True):
        folder = export_llm(model, tmp_path / str(is_portable), "w4a8", method="rtn", portable=is_portable)
        sizes.append((folder / "model.onnx.data").stat().st_size)
    assert sizes[1] < 1.03 * sizes[0]


def test_plain_genai_runs_a_batch(tmp_path):
    folder = export_llm(stock_llama(), tmp_path, "none", portable=True)
    prompts = [TOKENS[:3], TOKENS[3:20]]
    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=17 + 6, batch_size=2)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(np.array([prompt + [257] * (17 - len(prompt)) for prompt in prompts]))
    while not generator.is_done():
        generator.generate_next_token()
    for row, prompt in enumerate(prompts):
        assert generator.get_sequence(row)[17:].tolist() == list(LLM(folder).stream(prompt, 6))


def test_a_cache_may_be_fp16(tmp_path):
    model = stock_shaped("gpt_oss")
    folder = export_llm(model, tmp_path, "none", portable=True, kv_cache="fp16")
    assert stock_session(folder / "model.onnx").get_inputs()[-1].type == "tensor(float16)"
    assert mean_kl(torch_logits(model, TOKENS), in_steps(folder, TOKENS, 20)) < 1e-3


def test_what_stock_attention_would_get_wrong_is_an_error(portable, tmp_path):
    mask = np.ones((2, 60))
    mask[1, :30] = 0
    with pytest.raises(Exception, match="padding must be on the right"):
        step(stock_session(portable / "model.onnx"), [TOKENS[:60]] * 2, mask)
    folder = export_llm(stock_shaped("phi3 longrope"), tmp_path, "none", portable=True)
    with pytest.raises(Exception, match="both short sequences and those past"):
        step(stock_session(folder / "model.onnx"), [TOKENS[:60]] * 2, mask[:, ::-1])


@pytest.mark.parametrize(
    ("flag", "words"),
    [("--paged", "no pages"), ("--kv-cache=int8", "no int8 cache"), ("--quant=fp8", "w4a8, w8a8")],
)
def test_options_that_need_our_ops_are_refused(flag, words, tiny_checkpoint, tmp_path, cli):
    assert_refused(cli("export", tiny_checkpoint, tmp_path, "--portable", flag), "portable", words)
