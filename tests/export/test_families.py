"""Each family against transformers, and what its config may not hold."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import transformers
from families import FAMILIES, LONG_AFTER, RECENT, tiny_model, tiny_model_with_images, with_mxfp4_experts
from guessing import guess_with
from models import decoded_logits, edit_json, mean_kl, step, torch_logits
from nodes import quiet_options, stock_session
from numpy.testing import assert_allclose

import catlass_ep
from catlass_ep import LLM, InputError
from catlass_ep._engine.engine import Engine
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.runners import runner_for
from catlass_ep._engine.sampling import Sampler
from catlass_ep._model.folder import open_folder
from catlass_ep._provider.session import node_records
from catlass_ep.export import export_llm

TOKENS = np.random.default_rng(0).integers(0, 256, 150).tolist()
every_family = pytest.mark.parametrize("family", FAMILIES)


def ran(llm):
    return {record.op_type for record in node_records(llm._engine.session) if record.runs}


@every_family
@pytest.mark.parametrize("paged", [False, True])
def test_prefill_and_decode_match_transformers(family, paged, tmp_path, capfd):
    """From memory and from files, which name and stack experts differently."""
    model = tiny_model(family)
    if paged:
        model.save_pretrained(tmp_path / "checkpoint", max_shard_size="200KB")
    folder = export_llm(tmp_path / "checkpoint" if paged else model, tmp_path / "out", "none", paged=paged)
    assert "Not used" not in capfd.readouterr().err
    onnx.checker.check_model(folder / "model.onnx")
    llm, expected = LLM(folder / "model.onnx"), torch_logits(model, TOKENS)
    assert_allclose(llm.logits(TOKENS), expected, rtol=0, atol=1e-3)

    decoded, short = decoded_logits(llm, TOKENS, 5), torch_logits(model, TOKENS[:LONG_AFTER])
    assert_allclose(decoded, np.concatenate([short[4:], expected[LONG_AFTER:]]), rtol=0, atol=1e-3)
    attention = {"PagedAttention" if paged else "CachedAttention"}
    needed = {"LatentAppend", "Mla", "AttentionPost"} if "deepseek" in family else attention
    names = " ".join(model.state_dict())
    by_tensor = {"experts.": "ExpertLinear", "conv": "CausalConv", "A_log": "LinearAttention"}
    assert needed | {op for part, op in by_tensor.items() if part in names} <= ran(llm)

    without_plugin = Engine(runner_for(open_folder(folder), stock_session(folder / "model.onnx")))
    assert_allclose(without_plugin.forward(TOKENS), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "phi3 longrope", "mixtral", *RECENT])
def test_padding_changes_nothing(family, tmp_path):
    model = tiny_model(family)
    session = catlass_ep.create_session(
        export_llm(model, tmp_path, "none") / "model.onnx", None, quiet_options()
    )
    ids, mask = np.array([TOKENS[:60]] * 3), np.ones((3, 60))
    mask[1, :30] = mask[2, 25:] = 0
    for row, real, found in zip(ids, mask == 1, step(session, ids, mask)[0], strict=True):
        assert_allclose(found[real], torch_logits(model, row[real].tolist()), rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", RECENT)
def test_unequal_prompts_and_wrong_guesses_give_transformers_logits(family, tmp_path, monkeypatch):
    model, starts, seen, guessed = tiny_model(family), (1, 33, 60), {}, []
    engine = LLM(export_llm(model, tmp_path, "none"))._engine

    def pick(sampler, logits):
        """Each request goes on with TOKENS."""
        start, rows = seen[sampler]
        rows.append(logits.copy())
        return TOKENS[start + len(rows) - 1]

    def guess(known):
        """The first is right, and the second wrong."""
        guessed.append(done := len(known))
        return [TOKENS[done], 255 - TOKENS[done + 1], 0]

    monkeypatch.setattr(Sampler, "pick", pick)
    guess_with(monkeypatch, guess)
    requests = [engine.request(TOKENS[:n], SamplingParams(30, True, speculate=n != 33)) for n in starts]
    seen |= {request.sampler: (len(request.prompt), []) for request in requests}
    list(engine.follow(requests))
    expected = torch_logits(model, TOKENS[:90])
    for start, rows in seen.values():
        assert_allclose(rows, expected[start - 1 : start + 29], rtol=0, atol=1e-3)
    assert len(guessed) > 10


@pytest.mark.parametrize(
    "family", ["gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe", "ministral3"]
)
def test_the_text_part_of_a_model_with_images(family, tmp_path):
    model = tiny_model_with_images(family, pad_token_id=257)
    model.save_pretrained(tmp_path / "checkpoint")
    for source in (model, tmp_path / "checkpoint"):
        assert_allclose(
            LLM(export_llm(source, tmp_path / "out", "none")).logits(TOKENS),
            torch_logits(model, TOKENS),
            rtol=0,
            atol=1e-3,
        )


def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path):
    model = tiny_model("gpt_oss")
    model.save_pretrained(tmp_path)
    with_mxfp4_experts(model, tmp_path)
    llm = LLM(folder := export_llm(tmp_path, tmp_path / "out", "none"))
    assert_allclose(llm.logits(TOKENS), torch_logits(model, TOKENS), rtol=0, atol=1e-3)
    tensors = onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
    assert {own.data_type for own in tensors if ".experts." in own.name and "bias" not in own.name} == {2}
    result = catlass_ep.compare(export_llm(tmp_path, tmp_path / "out"), tokens=20)
    assert result.passed
    assert {node.compute for node in result.nodes if node.op_type == "ExpertLinear"} == {"int8_fp4"}
    with_floats = catlass_ep.explain(export_llm(tmp_path, tmp_path / "out", "mxfp4"))
    assert {node.compute for node in with_floats if node.op_type == "ExpertLinear"} == {"fp32"}


def test_an_unknown_family_is_named_with_the_recipe(tmp_path):
    transformers.MambaConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"model_type 'mamba'.*'A model family' of docs/architecture\.md"):
        export_llm(tmp_path, tmp_path / "out")
    assert "### A model family" in (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()


@pytest.mark.parametrize(
    ("family", "quant", "method"),
    [
        *((family, "rotated", "quick") for family in ("gemma3", "gpt2", "qwen3_moe", "deepseek_v3")),
        *((family, "rotated", "quick") for family in ("qwen3_5", "lfm2")),
        *(
            pytest.param(family, "rotated", "quick", marks=pytest.mark.slow)
            for family in RECENT
            if family not in ("qwen3_5", "lfm2")
        ),
        pytest.param("phi3 longrope", "rotated", "gptq", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "rotated", "gptq", marks=pytest.mark.slow),
        ("deepseek_v3", "w4a8", "gptq"),
    ],
)
def test_calibration_beats_rounding_to_nearest_and_verifies(family, quant, method, tmp_path):
    model, verify = tiny_model(family), {"enable_pass_verify": True}
    nearest = export_llm(model, tmp_path / "rtn", quant, method="rtn", verify_options=verify)
    size = (nearest / "model.onnx.data").stat().st_size / 1e6 + 1e-4 if quant == "rotated" else None
    llms = [
        LLM(export_llm(model, tmp_path / method, quant, method=method, size=size, verify_options=verify)),
        LLM(nearest),
    ]
    texts = [[1, *llms[1].stream([1], 39, True, temperature=1, seed=seed)] for seed in range(16)]
    calibrated, plain = (
        np.mean([mean_kl(torch_logits(model, text), llm.logits(text)) for text in texts]) for llm in llms
    )
    assert calibrated < 0.8 * plain


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"kv_cache": "int8"}),
        ("qwen3_moe", {"paged": True, "kv_cache": "int8"}),
        ("gpt2", {"quant": "mxfp4"}),
        ("phi3 longrope", {"paged": True}),
        ("deepseek_v2", {}),
        *((family, {"paged": index % 2 == 0}) for index, family in enumerate(RECENT)),
    ],
)
def test_compare_passes_and_explain_lists_our_kernels(family, settings, tmp_path):
    model = tiny_model(family)
    result = catlass_ep.compare(
        export_llm(model, tmp_path, method="rtn", **settings), tokens=70, source=model
    )
    assert result.passed and len(result.nodes) > 15
    assert sum(bool(node.kernel) for node in catlass_ep.explain(tmp_path)) >= len(result.nodes)


def test_tune_explain_and_rules_serve_experts_and_latent_attention(cli, tmp_path):
    folder, tuning = (
        export_llm(tiny_model("deepseek_v3"), tmp_path / "out", "w8a16", method="rtn"),
        tmp_path / "tuning.txt",
    )
    assert (
        cli("tune", folder, "--out", tuning, "--repeats", 1, "--prefill", 8)[0] == 0
        and "ExpertLinear" in tuning.read_text()
    )
    status, out, _ = cli("explain", folder, "--profile", "-o", f"tuning_file={tuning}")
    assert status == 0 and "experts.down_proj" in out
    rules = {
        f"kernel.op.{op}": "cpu_ep" for op in ("ExpertLinear", "RouteTokens", "LatentAppend", "HeadNorm")
    }
    assert mean_kl(LLM(folder).logits(TOKENS), LLM(folder, rules).logits(TOKENS)) < 1e-4


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention .* True.*only False"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation.*'gelu'"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("mistral", {"is_causal": False}, "is_causal"),
        ("mixtral", {"layer_types": ["full_attention"] * 3}, "layer_types"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2", {"layer_types": ["linear_attention"] * 3}, "layer type.*'linear_attention'"),
        (
            "phi3 longrope",
            {"rope_scaling": {"type": "su", "short_factor": [1.0], "long_factor": [1.0]}},
            "short_factor.*length 8",
        ),
        ("mixtral", {"num_experts_per_tok": 5}, "cannot choose 5 of its 4"),
        ("mixtral", {"num_local_experts": 3}, r"gate.weight' has shape \[4, 64\]"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v3", {"n_group": 3}, "from 2 of 3 equal groups"),
    ],
)
def test_a_field_that_is_not_implemented_is_refused(family, changes, message, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(changes))
    with pytest.raises(InputError, match=message):
        export_llm(tmp_path, tmp_path / "out", "none")


def test_a_field_that_means_nothing_is_noted(tmp_path, capfd):
    export_llm(tiny_model("qwen3", sliding_windw=8), tmp_path, "none")
    assert "sliding_windw" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("family", "key"),
    [("phi3 longrope", "partial_rotary_factor"), ("qwen3", "original_max_position_embeddings")],
)
def test_a_rotary_field_at_the_top_of_the_config_counts_as_used(family, key, tmp_path, capfd):
    (model := tiny_model(family)).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda c: c.update({key: c["rope_parameters"].pop(key)}))
    llm = LLM(export_llm(tmp_path, tmp_path / "out", "none"))
    assert "Not used" not in capfd.readouterr().err
    assert_allclose(llm.logits(TOKENS), torch_logits(model, TOKENS), rtol=0, atol=1e-3)


def test_deepseek_skips_its_extra_layer_and_refuses_an_int8_cache(tmp_path):
    model = tiny_model("deepseek_v3")
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(num_hidden_layers=2))
    del model.model.layers[2]
    assert_allclose(
        LLM(export_llm(tmp_path, tmp_path / "out", "none")).logits(TOKENS),
        torch_logits(model, TOKENS),
        rtol=0,
        atol=1e-3,
    )
    with pytest.raises(InputError, match="latent cache"):
        export_llm(tmp_path, tmp_path / "out", kv_cache="int8")
