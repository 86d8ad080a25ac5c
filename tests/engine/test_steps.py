"""A step that carries more than token ids: trees, embeddings, positions and further outputs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from families import tiny_model
from guessing import check_every_guess
from models import answered
from numpy.testing import assert_allclose, assert_array_equal

from catlass_ep import LLM, InputError, register_kernel
from catlass_ep._engine import scheduler
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.guess_tree import GuessTree
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.proposers.proposer import Proposer
from catlass_ep._engine.step import ROOT, PromptInputs, Span
from catlass_ep._provider.session import node_records
from catlass_ep.custom_ops import paged_attention
from catlass_ep.export import export_llm

TOKENS = [(7 * index) % 250 for index in range(140)]
PLAIN = SamplingParams(12, True, speculate=False)
PARENTS = [ROOT, 0, 0, 1, 2, 0, 4, 3, 6, 4]


def engine_for(family, folder, quant="rotated", **options):
    return LLM(export_llm(tiny_model(family), folder, quant, method="rtn", **options))._engine


def path_to(node):
    return [] if node == ROOT else [*path_to(PARENTS[node]), node]


@pytest.mark.parametrize(
    ("family", "kv_cache"),
    [("qwen2", "fp16"), ("qwen2", "int8"), ("gemma3", "fp16"), ("gemma3", "int8")]
    + [(family, "fp16") for family in ("gemma4", "gpt_oss", "gpt2", "qwen3_5", "lfm2", "granite4")],
)
def test_a_node_of_a_tree_gets_the_bits_of_a_plain_sequence(family, kv_cache, tmp_path):
    engine = engine_for(family, tmp_path, kv_cache=kv_cache)
    manager = CacheManager(engine.runner, 2)
    assert manager.can_branch
    guesses = list(range(30, 40))
    # In the second case the tree, and the branch that is kept, cross the end of a page.
    for start in (5, 125)[: 1 + (engine.folder.context > 140)]:
        prompt, end = TOKENS[:start], start + len(guesses)
        cache = manager.allocate(end, end)
        manager.run({cache: Span(prompt, start, cache.pages, 1, start)})
        tree = Span(guesses, end, cache.pages, len(guesses), end, PARENTS, guesses=len(guesses))
        logits = manager.run({cache: tree})["logits"].copy()
        for node, found in enumerate(logits):
            assert_array_equal(found, engine.forward(prompt + [guesses[n] for n in path_to(node)])[-1])
        manager.keep_branch(cache, start, [start + node for node in path_to(8)])
        kept = [*prompt, *(guesses[node] for node in path_to(8)), 99]
        manager.grow(cache, len(kept))
        after = manager.run({cache: Span([99], len(kept), cache.pages, 1, len(kept))})["logits"]
        assert_array_equal(after[0], engine.forward(kept)[-1])
        manager.free(cache)


def test_layers_that_share_a_cache_run_only_for_the_tokens_that_get_logits(tmp_path):
    engine = engine_for("gemma4", tmp_path)

    def last_layers_work():
        records = node_records(engine.session)
        shared = next(record for record in records if record.op_type == "SharedAttention")
        layer = shared.name.removesuffix("self_attn")
        return np.array([r.operations for r in records if r.name.startswith(layer) and r.operations])

    every = engine.forward(TOKENS)
    for_all = last_layers_work()
    assert_array_equal(engine.forward(TOKENS, len(TOKENS) - 2), every[-2:])
    assert len(for_all) > 3 and (last_layers_work() - for_all < for_all / 10).all()


class Oracle(Proposer):
    """Knows the answer, and hides each of its next three tokens behind a wrong sibling."""

    outputs = ("hidden_states",)

    def __init__(self, texts):
        self.texts, self.seen = texts, []

    def propose(self, sequence, tree, budget):
        self.seen.append((list(sequence.tokens), sequence.picked_from["hidden_states"][-1]))
        parent = ROOT
        for token in self.texts[sequence.index][len(sequence.tokens) :][:3]:
            tree.add((token + 1) % 250, parent, 0.3)
            parent = tree.add(token, parent, 0.6)


@pytest.mark.parametrize(
    ("family", "branches"),
    [
        ("gemma3", True),
        ("gpt2", True),
        ("lfm2", True),
        ("qwen3_5", True),
        ("granite4", True),
        ("deepseek_v2", False),
    ],
)
def test_a_proposer_of_trees_leaves_the_tokens_as_they_are(family, branches, tmp_path, monkeypatch, steps):
    engine = engine_for(family, tmp_path)
    prompts = [TOKENS[:3], TOKENS[9:29]]
    sampling = {"temperature": 0.8, "seed": 1}
    plain = [answered(engine, p, SamplingParams(41, True, speculate=False, **sampling)) for p in prompts]
    oracle = Oracle([request.prompt + request.tokens for request in plain])
    check_every_guess(monkeypatch)
    monkeypatch.setattr(scheduler, "proposers_for", lambda *_: [oracle])
    engine = LLM(tmp_path)._engine
    requests = [engine.request(prompt, SamplingParams(41, True, **sampling)) for prompt in prompts]
    steps.clear()
    list(engine.follow(requests))
    assert [request.tokens for request in requests] == [request.tokens for request in plain]
    assert len(steps) <= 14 and any(span.parents for spans in steps for span in spans) == branches
    for tokens, hidden in oracle.seen[:6]:
        assert_array_equal(hidden, engine.forward(tokens[:-1], output="hidden_states")[-1])


def test_a_users_attention_kernel_gets_no_trees(tiny_export):
    register_kernel("PagedAttention", "mine", paged_attention)
    for kernel, can_branch in [("mine", False), ("flash", True)]:
        runner = LLM(tiny_export, {"kernel.op.PagedAttention": kernel})._engine.runner
        assert CacheManager(runner, 1).can_branch == can_branch


def test_equal_guesses_share_a_node_and_a_chain_is_the_likeliest_branch():
    tree = GuessTree()
    lone, first = tree.add(5, ROOT, 0.5), tree.add(6, ROOT, 0.2)
    assert tree.add(6, ROOT, 0.4) == first != lone
    tree.add(7, first, 0.3)
    assert (tree.parents, tree.is_chain) == ([ROOT, ROOT, first], False)
    assert tree.chances() == pytest.approx([0.5, 0.4, 0.12])
    chain = tree.subtree(tree.best_branch(tree.chances()))
    assert (chain.tokens, chain.is_chain) == ([6, 7], True)


@pytest.mark.parametrize("family", ["qwen2", "gemma4", "gpt2", "qwen3_5", "deepseek_v2"])
def test_a_prompts_own_embeddings_give_the_bits_of_its_ids(family, tmp_path):
    engine = engine_for(family, tmp_path)
    tokens = TOKENS[:50]
    embeddings = dict(enumerate(engine.forward(tokens, output="token_embeddings")))
    # Gemma 4 also looks each id up for every layer.
    placeholders = tokens if family == "gemma4" else [0] * len(tokens)
    for as_decode_steps in (False, True):
        found = engine.forward(placeholders, 0, as_decode_steps, inputs=PromptInputs(embeddings))
        assert_array_equal(found, engine.forward(tokens))
    other = engine.forward(tokens, inputs=PromptInputs({20: embeddings[21]}))
    assert_array_equal(other[:20], found[:20])
    assert not np.array_equal(other[20], found[20])


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "deepseek_v2"])
def test_positions_and_hidden_states_are_those_of_transformers(family, tmp_path):
    model = tiny_model(family)
    engine = LLM(export_llm(model, tmp_path, "none"))._engine
    inputs = PromptInputs(positions=[0, 1, 2, 2, 2, 9, 7])
    request = answered(engine, TOKENS[:7], SamplingParams(4, True), inputs=inputs)
    tokens, positions = request.prompt + request.tokens, [*inputs.positions, 10, 11, 12, 13]
    with torch.no_grad():
        expected = model(
            torch.tensor([tokens]),
            position_ids=torch.tensor([positions]),
            attention_mask=torch.ones(1, len(tokens)),
            output_hidden_states=True,
        )
    assert request.tokens == expected.logits[0, 6:-1].argmax(-1).tolist()
    whole = PromptInputs(positions=positions)
    assert_allclose(engine.forward(tokens, inputs=whole), expected.logits[0], rtol=0, atol=1e-3)
    hidden = engine.forward(tokens, output="hidden_states", inputs=whole)
    assert_allclose(hidden, expected.hidden_states[-1][0], rtol=0, atol=1e-3)


def test_equal_ids_with_other_embeddings_or_positions_share_no_cache(tiny_export):
    engine = LLM(tiny_export)._engine
    image, other_image = engine.forward([1, 2], output="token_embeddings")
    shifted = [index + (index > 130) for index in range(140)]
    cases = [
        (PromptInputs({3: image}), 0),
        (PromptInputs({3: image.copy()}), 139),
        (PromptInputs({3: other_image}), 0),
        (PromptInputs({3: image, 135: image}), 128),
        (PromptInputs(), 0),
        (PromptInputs(positions=list(range(140))), 139),
        (PromptInputs(positions=shifted), 128),
    ]
    for inputs, reused in cases:
        request = answered(engine, TOKENS, PLAIN, inputs=inputs)
        assert request.reused == reused
        assert request.tokens == answered(engine, TOKENS, PLAIN, inputs=inputs, owner=None).tokens
    # The next turn gives the answer the positions that it had.
    inputs = PromptInputs(positions=[*shifted, *range(141, 154)])
    assert answered(engine, [*TOKENS, *request.tokens, 1], PLAIN, inputs=inputs).reused == 151


def test_inputs_that_a_graph_cannot_take_are_refused(tiny_export):
    engine = LLM(tiny_export)._engine
    (row,) = engine.forward([1], output="token_embeddings")
    for inputs, message in [
        (PromptInputs({2: row}), "an embedding for token 2, but only 2 tokens"),
        (PromptInputs({1: row[1:]}), "the embedding of token 1 has shape"),
        (PromptInputs(positions=[0]), "needs 2 positions"),
        (PromptInputs(positions=[0, -1]), "each from 0 to"),
    ]:
        with pytest.raises(InputError, match=message):
            engine.request([1, 2], PLAIN, inputs=inputs)
    released = LLM(Path(__file__).parents[1] / "fixtures" / "export_v3_paged")._engine
    with pytest.raises(InputError, match="takes no embeddings; that needs a new export"):
        released.forward([1], inputs=PromptInputs({0: row}))
    with pytest.raises(InputError, match="has no output 'hidden_states'"):
        released.forward([1], output="hidden_states")
