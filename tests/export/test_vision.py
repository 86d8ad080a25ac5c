"""Each family that sees images, against transformers' model and processor."""

import functools
import shutil

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from models import edit_json
from numpy.testing import assert_allclose
from seeing_models import SEEING, asking, noise, our_prompt

import catlass_ep
from catlass_ep import LLM, InputError
from catlass_ep._engine.engine import run_to_end
from catlass_ep._engine.params import SamplingParams
from catlass_ep.export import export_llm

ONE = asking(noise(61, 37), "What is this?")
SEVERAL = [
    *asking("Compare ", noise(23, 95, 1), noise(9, 9, 2), "\nwith"),
    {"role": "assistant", "content": "Yes"},
    *asking(noise(130, 51, 3), "and this"),
]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp("seeing")
        seeing = SEEING[family]()
        return seeing, LLM(export_llm(seeing.save(folder / "source"), folder / "out", "none"))

    return make


def source_of(llm):
    return llm._engine.folder.path.with_name("source")


def our_logits(llm, messages):
    ids, inputs = our_prompt(llm, messages)
    return llm._engine.forward(ids, inputs=inputs)


@pytest.mark.parametrize("messages", [ONE, SEVERAL], ids=["one", "several"])
@pytest.mark.parametrize("family", SEEING)
def test_the_logits_are_those_of_transformers(made, family, messages):
    seeing, llm = made(family)
    assert_allclose(our_logits(llm, messages), seeing.logits(messages), rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", SEEING)
def test_decoding_in_a_batch_beside_plain_text(made, family, monkeypatch):
    """The chunks are so small that they would cut every image."""
    monkeypatch.setattr("catlass_ep._engine.scheduler.CHUNK", 24)
    seeing, llm = made(family)
    conversations = [asking("Only words, " * 3), asking(noise(40, 70, 4), "Hi"), SEVERAL[::-1]]
    # transformers would take a placeholder in the answer for a part of an image.
    bans = {llm._engine.vision.settings.placeholder_id: -100}
    params = SamplingParams(12, ignore_eos=True, logprobs=0, logit_bias=bans)
    prompts = [our_prompt(llm, messages) for messages in conversations]
    requests = [llm._engine.request(ids, params, inputs=inputs, owner=None) for ids, inputs in prompts]
    run_to_end(llm._engine.follow(requests))
    for messages, request in zip(conversations, requests, strict=True):
        logits = seeing.logits(messages, request.tokens[:-1])[-12:].astype(np.float64)
        expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        found = [entry.logprob for entry in request.logprobs]
        assert_allclose(found, expected[np.arange(12), request.tokens], rtol=0, atol=1e-3)


def processors_patches(family, inputs, patch):
    """For each view, the patches in reading order, as [rows, columns, y, x, colour]."""
    pixels = inputs["pixel_values"].numpy()
    if family.startswith("qwen"):
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        frames = pixels.reshape(rows // 2, columns // 2, 2, 2, 3, 2, patch, patch)[:, :, :, :, :, 0]
        return [frames.transpose(0, 2, 1, 3, 5, 6, 4).reshape(rows, columns, patch, patch, 3)]
    if family.startswith("gemma4"):
        columns, rows = inputs["image_position_ids"][0].numpy().max(axis=0) + 1
        return [pixels[0, : rows * columns].reshape(rows, columns, patch, patch, 3)]
    rows, columns = (side // patch for side in pixels.shape[-2:])
    covered = pixels[..., : rows * patch, : columns * patch]
    return list(covered.reshape(-1, 3, rows, patch, columns, patch).transpose(0, 2, 4, 3, 5, 1))


@pytest.mark.parametrize("family", SEEING)
@given(width=st.integers(4, 180), height=st.integers(4, 180))
@example(width=400, height=9)
@example(width=9, height=400)
@example(width=48, height=48)
def test_tokens_and_pixels_are_the_processors(made, family, width, height):
    seeing, llm = made(family)
    image = noise(width, height)
    messages = asking(image, "Hi")
    expected = seeing.inputs(messages)
    settings = llm._engine.vision.settings
    ids = expected["input_ids"][0].numpy()
    assert (
        our_prompt(llm, messages)[0]
        == np.where(ids == settings.placeholder_id, settings.stand_in_id, ids).tolist()
    )
    views = processors_patches(family, expected, settings.pixels.patch)
    for view, theirs in zip(settings.pixels.views(image), views, strict=True):
        patches, places = settings.pixels.patches_of(view)
        assert patches.size == theirs.size
        assert_allclose(
            patches, theirs[places[..., 0], places[..., 1]].reshape(patches.shape), rtol=0, atol=2e-6
        )


@pytest.mark.parametrize("family", SEEING)
@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (1, 3000)])
def test_an_image_of_any_shape_gets_an_answer(made, family, size):
    _, llm = made(family)
    assert llm.chat(asking(noise(*size), "Hi"), max_new_tokens=1, ignore_eos=True).completion_tokens == 1


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_5", "gemma3", "gemma4 small", "ministral3"])
def test_a_quantized_tower_runs_on_our_kernels(made, family, tmp_path, cli):
    _, exact = made(family)
    folder = export_llm(source_of(exact), tmp_path, method="rtn")
    expected, found = (
        our_prompt(llm, ONE)[1].images[0].embeddings(None, None) for llm in (exact, LLM(folder))
    )
    assert 0 < np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    nodes = catlass_ep.explain(folder / "vision.onnx")
    linears = [node for node in nodes if node.op_type == "QuantLinear" and ".1." in node.name]
    assert len(linears) >= 4 and {node.compute for node in linears} == {"int8_rotated"}
    assert {node.compute for node in nodes if node.op_type == "EncoderAttention"} == {"int8_attention"}
    assert {node.name for node in nodes} < {node.name for node in catlass_ep.explain(folder)}
    result = catlass_ep.compare(folder, tokens=40)
    assert result.passed and result.vision.passed and result.vision.inputs == "a generated image"
    assert {node.name for node in linears} <= {node.name for node in result.vision.nodes}


def test_kernel_rules_reach_either_graph(made):
    _, llm = made("smolvlm")
    folder = llm._engine.folder.path
    rules = {"kernel.op.EncoderAttention": "reference", "kernel.op.PagedAttention": "flash"}
    ruled = LLM(folder, rules)
    assert_allclose(our_logits(ruled, ONE), our_logits(llm, ONE), rtol=0, atol=1e-3)
    for nodes in (
        catlass_ep._tools.explain.Explanation(ruled._engine.vision.session),
        catlass_ep.explain(folder, rules),
    ):
        assert {node.kernel for node in nodes if node.op_type == "EncoderAttention"} == {"reference"}
    assert catlass_ep.compare(folder, options=rules, tokens=20).passed
    with pytest.raises(InputError, match=r"kernel\.node\.nowhere matches no node"):
        LLM(folder, {"kernel.node.nowhere": "reference"})


def test_a_model_in_memory_sees_too(made, tmp_path):
    seeing, llm = made("gemma3")
    loaded = type(seeing.model).from_pretrained(source_of(llm))
    assert_allclose(
        our_logits(LLM(export_llm(loaded, tmp_path, "none")), ONE), our_logits(llm, ONE), atol=1e-5
    )


def test_text_only_leaves_the_vision_part_out(made, tmp_path, cli):
    _, llm = made("qwen3_5")
    folder = shutil.copytree(llm._engine.folder.path, tmp_path / "out")
    assert cli("export", source_of(llm), folder, "--quant=none", "--text-only")[0] == 0
    assert not list(folder.glob("vision*"))
    blind = LLM(folder)
    assert np.array_equal(blind.logits([1, 2, 3]), llm.logits([1, 2, 3]))
    with pytest.raises(InputError, match="cannot see"):
        blind.chat(ONE)


def test_a_users_file_is_not_replaced(made, tmp_path):
    (tmp_path / "vision.onnx").write_text("mine")
    with pytest.raises(InputError, match=r"vision\.onnx, which no export wrote"):
        export_llm(source_of(made("gemma3")[1]), tmp_path, "none")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"do_pan_and_scan": True}, "do_pan_and_scan"),
        ({"do_resize": False}, "do_resize"),
        (None, "preprocessor_config"),
    ],
)
def test_settings_that_are_not_implemented_leave_a_model_that_says_so(made, tmp_path, capsys, change, reason):
    source = shutil.copytree(source_of(made("gemma3")[1]), tmp_path / "source")
    path = source / "processor_config.json"
    edit_json(path, lambda content: content["image_processor"].update(change)) if change else path.unlink()
    folder = export_llm(source, tmp_path / "out", "none")
    note = capsys.readouterr().err
    assert "The vision part is left out" in note and reason in note and not list(folder.glob("vision*"))
    with pytest.raises(InputError, match="cannot see"):
        LLM(folder).chat(ONE)


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "ministral3"])
def test_an_adapter_of_the_tower_is_merged_and_never_dropped(made, family, tmp_path):
    import peft
    import torch

    seeing, llm = made(family)
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(
        type(seeing.model).from_pretrained(source_of(llm), attn_implementation="eager"), settings
    )
    adapted.save_pretrained(tmp_path / "adapter")
    merged = LLM(export_llm(tmp_path / "adapter", tmp_path / "out", "none"))
    assert_allclose(our_logits(merged, ONE), seeing._replace(model=adapted).logits(ONE), rtol=0, atol=1e-3)
    assert llm.chat(asking("Hi"), adapter=tmp_path / "adapter", max_new_tokens=1).completion_tokens == 1
    with pytest.raises(InputError, match="also changes the model's vision part"):
        llm.chat(ONE, adapter=tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "published"),
    [
        ("qwen3_5", {"rope_parameters": None, "model_type": "qwen3_5", "deepstack_visual_indexes": []}),
        ("ministral3", {"rope_parameters": {"rope_theta": 1e4, "rope_type": "default"}}),
        ("ministral3", {"rope_parameters": None, "rope_theta": 1e4}),
        ("gemma4 small", {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}}),
    ],
)
def test_configs_that_earlier_versions_of_transformers_wrote(made, family, published, tmp_path):
    _, llm = made(family)
    source = shutil.copytree(source_of(llm), tmp_path / "source")
    edit_json(source / "config.json", lambda config: config["vision_config"].update(published))
    assert np.array_equal(
        our_logits(LLM(export_llm(source, tmp_path / "out", "none")), ONE), our_logits(llm, ONE)
    )


def test_giving_memory_back_after_a_large_image_changes_nothing(made, monkeypatch):
    monkeypatch.setattr("catlass_ep._engine.vision._USUAL_PIXELS", 100)
    _, llm = made("smolvlm")
    assert np.array_equal(our_logits(LLM(llm._engine.folder.path), SEVERAL), our_logits(llm, SEVERAL))
