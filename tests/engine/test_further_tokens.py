"""A checkpoint's own layer for further tokens. transformers drops it, so the tests build it from parts."""

import copy
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from families import randomized, tiny_config, tiny_model
from guessing import check_every_guess
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from catlass_ep import LLM
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.proposers import model_proposer
from catlass_ep._engine.proposers.further_tokens import FurtherTokens
from catlass_ep._engine.proposers.guesser_proposer import GuesserProposer
from catlass_ep._engine.proposers.pass_costs import PickRecord
from catlass_ep._engine.runners import open_runner
from catlass_ep._engine.step import ROOT, Span
from catlass_ep._model.folder import open_folder
from catlass_ep.export import export_llm

TOKENS = [(7 * index) % 250 for index in range(24)]
QWEN_NAMES = ("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
DEEPSEEK_NAMES = tuple(
    f"model.layers.3{end}" for end in ("", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm")
)


class Reference:
    """The model, and the layer as a decoder of one layer that takes its embeddings from the projection."""

    def __init__(self, family, folder, **changes):
        is_qwen = "qwen" in family
        self.model = tiny_model(family, **changes)
        one_layer = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
        config = tiny_config(family, num_hidden_layers=1, **one_layer)
        self.layer = randomized(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
        self.norms = [copy.deepcopy(self.layer.model.norm) for _ in range(2)]
        for norm in self.norms:
            norm.weight.data += 0.3 * torch.randn(config.hidden_size)
        self.projection = 0.1 * torch.randn(config.hidden_size, 2 * config.hidden_size)
        self.checkpoint = folder / "checkpoint"
        self.model.save_pretrained(self.checkpoint)
        self.layer.save_pretrained(folder / "layer")
        layer, *others = QWEN_NAMES if is_qwen else DEEPSEEK_NAMES
        weights = [*(norm.weight for norm in self.norms), self.projection, self.layer.model.norm.weight]
        self.tensors = {
            f"{name}.weight": weight.detach() for name, weight in zip(others, weights, strict=True)
        }
        for name, tensor in load_file(folder / "layer" / "model.safetensors").items():
            if ".layers.0." in name:
                self.tensors[layer + name.partition(".layers.0")[2]] = tensor
        self.save()

    def save(self):
        file = self.checkpoint / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        save_file(tensors | self.tensors, file, {"format": "pt"})
        config = self.checkpoint / "config.json"
        if "eh_proj" in "".join(self.tensors):
            config.write_text(json.dumps(json.loads(config.read_text()) | {"num_nextn_predict_layers": 1}))

    @torch.no_grad()
    def logits(self, tokens, first, guesses=()):
        """After each token from the index ``first`` on, and then after each of a chain of guesses."""
        hidden = self.model.model(torch.tensor([tokens[:-1]])).last_hidden_state[0, first - 1 :]
        ids = tokens[first:]
        for guess in [*guesses, None]:
            embedded = self.model.model.embed_tokens(torch.tensor(ids))
            both = torch.cat([self.norms[0](embedded), self.norms[1](hidden)], -1)
            own = self.layer.model(inputs_embeds=(both @ self.projection.T)[None]).last_hidden_state[0]
            hidden = torch.cat([hidden, own[-1:]])
            ids = [*ids, guess]
        return self.model.lm_head(own).numpy()


def layer_logits(folder):
    hidden = LLM(folder)._engine.forward(TOKENS[:-1], output="hidden_states")
    runner = open_runner(replace(open_folder(folder), model=folder / "further_tokens.onnx"), {})
    manager = CacheManager(runner, 1)
    count = len(hidden)
    cache = manager.allocate(count, count)
    span = Span(TOKENS[1:], count, cache.pages, count, count, embeddings=dict(enumerate(hidden)))
    return manager.run({cache: span})["logits"].copy()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "deepseek_v3"])
def test_the_layer_guesses_as_in_torch_and_changes_no_token(family, tmp_path, monkeypatch):
    reference = Reference(family, tmp_path)
    folder = export_llm(reference.checkpoint, tmp_path / "out", "none")
    assert_allclose(layer_logits(folder), reference.logits(TOKENS, 1), atol=1e-3)

    passes = []
    run = FurtherTokens._run

    def recorded(proposer, sequence, tree, rows):
        def path(node):
            return [] if node == ROOT else [*path(tree.parents[node]), tree.tokens[node]]

        logits = run(proposer, sequence, tree, rows)
        for node, row in list(zip(rows.nodes, logits, strict=True))[:2]:
            passes.append((list(sequence.tokens), path(node), row.copy()))
        return logits

    llm = LLM(folder)
    expected = list(llm.stream(TOKENS, 10, True, speculate=False))
    check_every_guess(monkeypatch)
    monkeypatch.setattr(FurtherTokens, "_run", recorded)
    # A random layer is unsure and wrong, and would get no deep passes.
    monkeypatch.setattr(PickRecord, "check", lambda *_: None)
    monkeypatch.setattr(model_proposer, "_SHARPENING", 0.2)

    # Right guesses make steps that pick several tokens, each of which the layer must get.
    def one_right_guess(proposer, sequence, tree, budget):
        tree.add(expected[len(sequence.tokens) - len(TOKENS)], ROOT, 0.5)

    monkeypatch.setattr(GuesserProposer, "propose", one_right_guess)
    assert list(llm.stream(TOKENS, 10, True)) == expected
    assert max(len(guesses) for _, guesses, _ in passes) > 1 and len(passes[-1][0]) > len(TOKENS) + 4
    for tokens, guesses, logits in passes:
        assert_allclose(logits, reference.logits(tokens, len(TOKENS), guesses)[-1], atol=1e-3)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_calibrated_export_shares_its_tables_with_the_layer(is_tied, tmp_path):
    reference = Reference("qwen3_5", tmp_path, tie_word_embeddings=is_tied)
    # Calibration moves the factors of such channels into the output layer.
    reference.model.model.norm.weight.data[::4] = 7
    reference.tensors["model.norm.weight"] = reference.model.model.norm.weight.detach()
    reference.save()
    folder = export_llm(reference.checkpoint, tmp_path / "out", "w8a16")
    expected = reference.logits(TOKENS, 1)
    # Without those factors, the error is 0.76.
    assert np.linalg.norm(layer_logits(folder) - expected) < 0.2 * np.linalg.norm(expected)

    def tables(graph):
        stored = onnx.load(graph, load_external_data=False).graph.initializer
        return {t.name: str(t.external_data) for t in stored if t.dims[:1] == [258] and t.external_data}

    assert tables(folder / "further_tokens.onnx") == tables(open_folder(folder).model) != {}


def test_a_broken_layer_is_left_out_with_a_note_and_so_is_an_earlier_exports(tmp_path, capfd):
    reference = Reference("qwen3_5", tmp_path)
    folder = export_llm(reference.checkpoint, tmp_path / "out", method="rtn")
    assert (folder / "further_tokens.onnx").is_file()
    reference.tensors["mtp.norm.weight"] = torch.zeros(3)
    reference.save()
    export_llm(reference.checkpoint, folder, method="rtn")
    assert "left out, which changes no answer" in capfd.readouterr().err
    assert not (folder / "further_tokens.onnx").exists()
