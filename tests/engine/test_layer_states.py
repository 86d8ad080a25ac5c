"""Layers with a recurrent state, added as docs/architecture.md says: the tanh of a sum over tokens."""

from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from guessing import guess_with
from models import answered, in_order_of_ending, mean_kl, tiny_llama, torch_logits

from catlass_ep import LLM, InputError, compare, create_session
from catlass_ep._engine.params import SamplingParams
from catlass_ep._engine.runners import runner_for
from catlass_ep._model.folder import open_folder
from catlass_ep._model.graph_names import STATES
from catlass_ep._tools.compare.batches import Batch
from catlass_ep.custom_ops import causal_conv
from catlass_ep.export import export_llm
from catlass_ep.export._families.catalog import FAMILIES
from catlass_ep.export._families.llama import llama
from catlass_ep.export._graph.builder import dims_of
from catlass_ep.export._layers.decoder import MIXERS
from catlass_ep.export._layers.parts import Mixer

TOKENS = np.random.default_rng(0).integers(256, size=300).tolist()
DAMPING = 0.05
TAPS = 4


@dataclass(frozen=True)
class SumSettings:
    damping: float


class RunningSum(Mixer[SumSettings]):
    """Sums all tokens so far. Stock ops mix the tokens, so an export with it has only the paged graph."""

    def mix(self, x):
        stock = self.parts.builder.stock
        added = self.parts.linear(f"{self.name}.q_proj", x, self.parts.config.hidden)
        sums, state = self._sums(added)
        self.parts.interface.present(self.index, "sum", state)
        return stock(
            "Tanh", f"{self.name}.tanh", stock("Mul", f"{self.name}.damped", sums, self.settings.damping)
        )

    def _sums(self, added):
        """Each token's sum, and each sequence's new state."""

        def node(op, name, *inputs, **rest):
            return self.parts.builder.stock(op, f"{self.name}.{name}", *inputs, **rest)

        past = self.parts.interface.recurrent(self.index, "sum", self.parts.config.hidden)
        lengths = self.parts.interface.q_lens
        starts = node("CumSum", "starts", lengths, np.array(0), exclusive=1)
        ends = node("CumSum", "ends", lengths, np.array(0))
        count = node("ReduceSum", "count", lengths, dims=[], keepdims=0)
        rows = node("Range", "rows", np.array(0), count, np.array(1), dims=["tokens"])
        column = node("Unsqueeze", "column", rows, [1], dims=["tokens", 1])
        # members[token, sequence] is 1 where the token belongs to the sequence.
        flags = {"dims": ["tokens", "batch_size"], "dtype": ir.DataType.BOOL}
        after_start = node("GreaterOrEqual", "after_start", column, starts, **flags)
        inside = node("And", "inside", after_start, node("Less", "before_end", column, ends, **flags))
        members = node("Cast", "members", inside, dtype=ir.DataType.FLOAT, to=1)
        by_sequence = node("Transpose", "by_sequence", members, dims=["batch_size", "tokens"])
        together = node("MatMul", "together", members, by_sequence, dims=["tokens", "tokens"])
        earlier = node("Trilu", "earlier", together, upper=0)
        of_new = node("MatMul", "of_new", earlier, added, dims=dims_of(added))
        of_past = node("MatMul", "of_past", members, past, dims=dims_of(added))
        totals = node("MatMul", "totals", by_sequence, added, dims=dims_of(past))
        return node("Add", "sums", of_new, of_past), node("Add", "next", past, totals)

    def project(self, mixed, stream):
        return self.parts.add_to_stream(self.index, 0, f"{self.name}.o_proj", mixed, False, stream)


class MovingSum(RunningSum):
    """Sums the last few tokens. One of our ops mixes them, so an export also gets the padded graph."""

    def _sums(self, added):
        builder = self.parts.builder
        hidden = self.parts.config.hidden
        return builder.ours(
            causal_conv,
            f"{self.name}.sums",
            x=added,
            weight=builder.constant(f"{self.name}.ones", np.ones((TAPS, hidden), np.float32)),
            past=self.parts.interface.recurrent(self.index, "sum", TAPS - 1, hidden),
            q_lens=self.parts.interface.q_lens,
        )


@pytest.fixture(scope="module", params=[RunningSum, MovingSum])
def model(request):
    """Its last layer is the sum, and its first has attention."""

    def family(fields):
        config = llama(fields).with_mixer(SumSettings(damping=DAMPING), [1])
        return replace(config, names=replace(config.names, ignored=r"layers\.1\.self_attn\.[kv]_proj"))

    def forward(hidden_states, **_):
        sums = layer.q_proj(hidden_states).cumsum(1)
        if request.param is MovingSum:
            sums = sums - torch.nn.functional.pad(sums, (0, 0, TAPS, 0))[:, :-TAPS]
        return layer.o_proj(torch.tanh(sums * DAMPING)), None

    model = tiny_llama()
    layer = model.model.layers[1].self_attn
    layer.forward = forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MIXERS, SumSettings, request.param)
        patch.setitem(FAMILIES, "llama", replace(FAMILIES["llama"], read=family))
        yield model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    """The paged graph of RunningSum, and the padded one of MovingSum."""
    return export_llm(model, tmp_path_factory.mktemp("sum"), "none") / "model.onnx"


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


def test_a_padded_graph_is_derived_only_where_padding_leaves_the_state_alone(model, tmp_path, capfd):
    folder = open_folder(export_llm(model, tmp_path, "none") / "model.onnx")
    runner = runner_for(folder, create_session(folder.model))
    if MIXERS[SumSettings] is RunningSum:
        assert runner.is_paged and not list(tmp_path.glob("paged-*"))
        assert "Range 'model.layers.1.self_attn.rows' runs only in a paged graph" in capfd.readouterr().err
    else:
        _, logits = Batch(runner, 2, 9).append([TOKENS[:9], TOKENS[:4]])
        assert np.abs(logits[1, 5:] - torch_logits(model, TOKENS[:4])).max() < 1e-3


def test_wrong_guesses_are_rolled_back(model, folder, monkeypatch):
    expected, guessed = greedy(model, TOKENS[:9], 16), []

    def guess(known):
        """The first is right, and the second wrong."""
        guessed.append(done := len(known) - 9)
        return [*expected[done : done + 1], 255 - expected[min(done + 1, 15)]]

    guess_with(monkeypatch, guess)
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


def test_calibration_needs_no_derivative(model, tmp_path):
    exports = [export_llm(model, tmp_path / method, method=method) for method in ("gptq", "rtn")]
    calibrated, rounded = (
        mean_kl(torch_logits(model, TOKENS[:256]), LLM(f).logits(TOKENS[:256])) for f in exports
    )
    assert calibrated < rounded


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
