"""A layer with a recurrent state, added as docs/architecture.md says: the tanh of a running sum."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from models import answered, in_order_of_ending, mean_kl, tiny_llama, torch_logits

from catlass_ep import LLM, InputError, compare, create_session
from catlass_ep._engine.lookup import Lookup
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.runners import runner_for
from catlass_ep._model.folder import open_folder
from catlass_ep._model.graph_names import Q_LENS, STATES
from catlass_ep._tools.compare.batches import start_batch
from catlass_ep.export import export_llm
from catlass_ep.export._families.catalog import FAMILIES
from catlass_ep.export._families.llama import llama, with_layers
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._layers.decoder import MIXERS
from catlass_ep.export._layers.parts import Mixer

TOKENS = np.random.default_rng(0).integers(256, size=300).tolist()
DAMPING = 0.05


class RunningSum(Mixer):
    runs_paged = True

    def mix(self, x):
        stock, interface, name = self.parts.builder.stock, self.parts.interface, self.name
        added = self.parts.linear(f"{name}.q_proj", x, width := dims_of(x)[-1])
        past = interface.recurrent(self.index, "sum", width)
        sums, total = (self._ragged if Q_LENS in interface.placement else self._padded)(added, past)
        interface.present(self.index, "sum", stock("Add", f"{name}.next", past, total))
        return stock("Tanh", f"{name}.tanh", stock("Mul", f"{name}.damped", sums, DAMPING))

    def _padded(self, added, past):
        stock, name = self.parts.builder.stock, self.name
        mask = stock("Cast", f"{name}.mask", self.parts.interface.new_mask, dtype=ir.DataType.FLOAT, to=1)
        added = stock(
            "Mul",
            f"{name}.real",
            added,
            stock("Unsqueeze", f"{name}.column", mask, [2], dims=[*dims_of(mask), 1]),
        )
        before = stock("Unsqueeze", f"{name}.before", past, [1], dims=["batch_size", 1, dims_of(past)[1]])
        sums = stock("Add", f"{name}.sums", stock("CumSum", f"{name}.own", added, np.array(1)), before)
        return sums, stock("ReduceSum", f"{name}.total", added, [1], dims=dims_of(past), keepdims=0)

    def _ragged(self, added, past):
        def node(op, *inputs, dims=None, **rest):
            return self.parts.builder.stock(op, f"{self.name}.{next(numbers)}", *inputs, dims=dims, **rest)

        numbers, lengths, grid = (
            iter(range(99)),
            self.parts.interface.placement[Q_LENS],
            ["tokens", "batch_size"],
        )
        count = node("ReduceSum", lengths, dims=[], keepdims=0)
        every = node("Range", np.array(0), count, np.array(1), dims=["tokens"])
        column = node("Unsqueeze", every, [1], dims=["tokens", 1])
        starts, ends = (node("CumSum", lengths, np.array(0), exclusive=flag) for flag in (1, 0))
        below = [node("Less", column, edge, dims=grid, dtype=ir.DataType.BOOL) for edge in (starts, ends)]
        owns = node("Cast", node("Xor", *below), dtype=ir.DataType.FLOAT, to=1)
        owned = node("Transpose", owns, dims=grid[::-1])
        earlier = node("Trilu", node("MatMul", owns, owned, dims=["tokens", "tokens"]), upper=0)
        own, before = (
            node("MatMul", *pair, dims=dims_of(added)) for pair in [(earlier, added), (owns, past)]
        )
        return node("Add", own, before), node("MatMul", owned, added, dims=dims_of(past))

    def project(self, mixed, stream):
        return self.parts.add_to_stream(self.index, 0, f"{self.name}.o_proj", mixed, False, stream)


@pytest.fixture(scope="module")
def model():
    """Its last layer is a running sum, and its first has attention."""

    def family(fields):
        config = with_layers(llama(fields), lambda index: {"mixer": "sum"} if index else {})
        return replace(config, names=replace(config.names, ignored=r"layers\.1\.self_attn\.[kv]_proj"))

    model = tiny_llama()
    own = model.model.layers[1].self_attn
    own.forward = lambda hidden_states, **_: (
        own.o_proj(torch.tanh(own.q_proj(hidden_states).cumsum(1) * DAMPING)),
        None,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MIXERS, "sum", RunningSum)
        patch.setitem(FAMILIES, "llama", replace(FAMILIES["llama"], read=family))
        yield model


@pytest.fixture(scope="module", params=[False, True], ids=["contiguous", "paged"])
def folder(model, request, tmp_path_factory):
    return export_llm(model, tmp_path_factory.mktemp("sum"), "none", paged=request.param) / "model.onnx"


def greedy(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(torch_logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def test_prefill_decode_and_batches_match_torch(model, folder):
    llm, prompts = LLM(folder), [TOKENS[:n] for n in (1, 30, 7)]
    assert np.abs(llm.logits(TOKENS) - torch_logits(model, TOKENS)).max() < 1e-3
    requests = [llm._engine.request(prompt, SamplingParams(6, True)) for prompt in prompts]
    in_order_of_ending(llm._engine, requests)
    assert [request.tokens for request in requests] == [greedy(model, prompt, 6) for prompt in prompts]
    assert compare(folder, tokens=32).passed


def test_padding_leaves_the_state_alone(model, tmp_path):
    folder = open_folder(export_llm(model, tmp_path, "none"))
    logits = start_batch(runner_for(folder, create_session(folder.model)), 2, 9).append(
        [TOKENS[:9], TOKENS[:4]]
    )[1]
    assert np.abs(logits[1, 5:] - torch_logits(model, TOKENS[:4])).max() < 1e-3


def test_wrong_guesses_are_rolled_back(model, folder, monkeypatch):
    expected, guessed = greedy(model, TOKENS[:9], 16), []

    def guess(lookup, most):
        """The first is right, and the second wrong."""
        guessed.append(done := 15 - most)
        return [*expected[done : done + 1], 255 - expected[min(done + 1, 15)]][:most]

    monkeypatch.setattr(Lookup, "guess", guess)
    assert list(LLM(folder).stream(TOKENS[:9], 16, True, speculate=True)) == expected and len(guessed) > 3


def test_a_conversation_goes_back_to_the_end_of_its_last_prompt(model, folder):
    engine = LLM(folder)._engine
    reused = []
    first = greedy(model, TOKENS[:20], 5)
    changed = [*TOKENS[:20], *first[:2], 255 - first[2], 9]
    for prompt in (TOKENS[:20], changed, changed + greedy(model, changed, 5) + [3], TOKENS[:10]):
        request = answered(engine, prompt, SamplingParams(5, True))
        assert request.tokens == greedy(model, prompt, 5)
        reused.append(request.reused)
    assert reused == [0, 20, 28, 0]


@pytest.mark.parametrize("paged", [False, True])
def test_calibration_needs_no_derivative(model, paged, tmp_path, monkeypatch):
    monkeypatch.setattr(RunningSum, "runs_paged", paged)
    exports = [export_llm(model, tmp_path / method, method=method, paged=paged) for method in ("gptq", "rtn")]
    calibrated, rounded = (
        mean_kl(torch_logits(model, TOKENS[:256]), LLM(f).logits(TOKENS[:256])) for f in exports
    )
    assert calibrated < rounded
    if not paged:
        with pytest.raises(InputError, match="cannot run on pages"):
            export_llm(model, tmp_path / "paged", paged=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text.replace("recurrent", "ring"), "the kind of 'past_key_values.1.sum'"),
        (lambda text: text.replace("per_token", "recurrent"), "needs a batch axis and then fixed sizes"),
        (lambda text: "[1]", "must be a JSON list"),
    ],
)
def test_a_wrong_declaration_is_named(model, change, words, tmp_path):
    path = export_llm(model, tmp_path, "none") / "model.onnx"
    graph = onnx.load(path, load_external_data=False)
    (entry,) = [entry for entry in graph.metadata_props if entry.key == STATES]
    entry.value = change(entry.value)
    path.write_bytes(graph.SerializeToString())
    with pytest.raises(InputError, match=words):
        LLM(tmp_path).logits([1])
