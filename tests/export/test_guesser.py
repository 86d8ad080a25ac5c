"""Learning a guesser, and its file."""

import json
import math
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from families import tiny_model
from guessing import check_every_guess
from models import assert_refused, edit_json, tiny_llama
from numpy.testing import assert_allclose

from catlass_ep import LLM, InputError
from catlass_ep._base.progress import Meter
from catlass_ep._engine.cache import CacheManager
from catlass_ep._engine.guesser import Guesser
from catlass_ep._model import guesser_file
from catlass_ep._model.guesser_file import read_guesser, write_guesser
from catlass_ep.export import export_llm, learn_guesser
from catlass_ep.export._guesser import fitting, learning
from catlass_ep.export._guesser.head import HeadShape, HeadTrainer
from catlass_ep.export._guesser.ngrams import ngram_tensors
from catlass_ep.export._guesser.output_layer import output_layer_of
from catlass_ep.export._guesser.transcript import Transcript
from catlass_ep.export._guesser.writing import Writer

FILE = "guesser.safetensors"
FIXTURES = Path(__file__).parents[1] / "fixtures"
# Places among a candidate's features.
HEAD_LOG_PROBABILITY, NGRAM_ROOTS, IS_AFTER_GUESS = 1, slice(2, 5), 11


@pytest.fixture
def runs(monkeypatch):
    """Counts the graph's runs. Every guess is checked, up to eight rows in a run."""
    check_every_guess(monkeypatch)
    monkeypatch.setattr("catlass_ep._engine.proposers.speculator._MAX_GUESSES", 7)
    counted, run = [], CacheManager.run
    monkeypatch.setattr(CacheManager, "run", lambda *arguments: counted.append(1) or run(*arguments))
    return counted


@pytest.fixture(scope="module")
def learnt(tiny_export, tmp_path_factory):
    folder = shutil.copytree(tiny_export, tmp_path_factory.mktemp("learnt") / "model")
    learning.add_guesser(folder, [], Meter())
    return folder


@pytest.fixture
def folder(learnt, tmp_path):
    return shutil.copytree(learnt, tmp_path / "model")


@pytest.fixture(scope="module")
def written(tiny_export):
    engine = LLM(tiny_export)._engine
    return engine.runner, Transcript(Writer(engine, 40, 0).write(12, lambda: True))


def test_a_real_model_gives_the_same_answers_in_far_fewer_steps(smollm, tmp_path, runs):
    plain = smollm("rotated")
    folder = shutil.copytree(plain, tmp_path / "model")
    learning.add_guesser(folder, [], Meter())
    assert (folder / FILE).stat().st_size <= 0.05 * (folder / "model.onnx.data").stat().st_size
    copying, guessing = LLM(plain), LLM(folder)
    questions = ["Why is the sea salty?", "Make up a tale about an owl.", "Sort a list of dates in Python."]
    schema = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
    for settings, least_gain in [
        ({"ignore_eos": True}, 1.2),
        ({"ignore_eos": True, "temperature": 0.7, "seed": 1}, 1.2),
        ({"repetition_penalty": 1.3, "frequency_penalty": 0.5, "top_p": 0.9, "seed": 2}, 1.05),
        ({"json_schema": schema}, 1.05),
    ]:
        steps = []
        expected = copying.generate(questions, 64, speculate=False, **settings)
        for llm in (copying, guessing):
            runs.clear()
            assert [llm.generate(question, 64, **settings) for question in questions] == expected
            steps.append(len(runs))
        assert steps[0] > least_gain * steps[1], settings


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "gemma2", "deepseek_v2", "gpt2"])
def test_other_families_learn_a_head_and_keep_their_answers(family, tmp_path, runs):
    folder = export_llm(tiny_model(family), tmp_path, "w4a8", method="rtn")
    learning.add_guesser(folder, [], Meter())
    assert "head.output" in safetensors.numpy.load_file(folder / FILE)
    llm = LLM(folder)
    for sampling in ({}, {"temperature": 0.7, "top_k": 3, "seed": 1}):
        expected = list(llm.stream([5, 6, 7], 50, True, speculate=False, **sampling))
        runs.clear()
        assert list(llm.stream([5, 6, 7], 50, True, **sampling)) == expected and len(runs) < 50


def test_the_native_head_computes_what_was_trained(written, isa):
    model, text = written
    tokens = text.commonest_tokens(200, model.folder.vocabulary)
    shape = HeadShape(32, 48, 64)
    trainer = HeadTrainer(text, tokens, output_layer_of(model).rows(tokens), shape)
    trainer.train(np.arange(20) / 20)
    tensors = fitting._stored_head(
        {**trainer.weights(), "tokens": tokens, "sizes": np.array(shape, np.int32)}
    )
    tensors |= ngram_tensors(text, model.folder.vocabulary, 0)
    answer = text.answers[0]
    guesser = Guesser(tensors, model, {"isa": isa})
    candidates, features = guesser.examples(answer.prompt, answer.tokens, answer.hidden_rows())

    places = np.arange(len(candidates))
    first = trainer._forward(trainer._inputs(trainer._whitened(places), places))[1]
    later = trainer._forward(trainer._inputs(np.roll(first, 1, 0) @ trainer._state_to_input, places))[1]
    states = np.where(features[:, :1, IS_AFTER_GUESS] > 0, later, first)
    logits = states @ trainer._parameters["output"].T + trainer._parameters["output_bias"]
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    rows, ranks = np.nonzero(np.isin(candidates, tokens))
    expected = expected[rows, np.searchsorted(tokens, candidates[rows, ranks])]
    found = 4 * features[rows, ranks, HEAD_LOG_PROBABILITY]
    # The stored head has 4 and 5 bits.
    assert len(found) > 200 and np.std(found - expected) < 0.25 * np.std(expected)


def test_the_native_ngrams_are_the_mean_probabilities_after_each_context(written):
    model, text = written
    seen = defaultdict(list)
    distributions = iter(zip(text.best_tokens.tolist(), text.probabilities(0.7).tolist(), strict=True))
    for answer in text.answers:
        for place in range(len(answer.tokens)):
            distribution = dict(zip(*next(distributions), strict=True))
            for length in (1, 2, 3):
                seen[tuple((answer.prompt + answer.tokens[:place])[-length:])].append(distribution)
    answer = text.answers[1]
    guesser = Guesser(ngram_tensors(text, model.folder.vocabulary, 1 << 20), model, {})
    candidates, features = guesser.examples(answer.prompt, answer.tokens, answer.hidden_rows())
    stored = np.argwhere(features[..., NGRAM_ROOTS] > 0)
    assert len(stored) > 6 * len(candidates)
    for place, rank, order in stored:
        context = seen[tuple((answer.prompt + answer.tokens[: place + 1])[-order - 1 :])]
        shares = [distribution.get(candidates[place, rank], 0) for distribution in context]
        mean = sum(share for share in shares if share >= 0.02) / len(shares)
        assert_allclose(features[place, rank, NGRAM_ROOTS][order], math.sqrt(mean), atol=1 / 255)


def test_ngrams_fit_their_bytes(written):
    model, text = written
    sizes = [
        sum(t.nbytes for t in ngram_tensors(text, model.folder.vocabulary, n).values()) for n in (3000, 1e6)
    ]
    assert 2900 < sizes[0] <= 3004 < sizes[1]


def test_only_a_calibrated_export_learns_and_always_the_same(tiny_checkpoint, tmp_path, monkeypatch):
    assert not (export_llm(tiny_checkpoint, tmp_path) / FILE).exists()
    monkeypatch.setattr(learning, "_SHARE_OF_WEIGHTS", 100)
    first = (export_llm(tiny_checkpoint, tmp_path) / FILE).read_bytes()
    assert (export_llm(tiny_checkpoint, tmp_path) / FILE).read_bytes() == first
    # The earlier model's guesser goes with it.
    assert not (export_llm(tiny_checkpoint, tmp_path, method="rtn") / FILE).exists()


@pytest.mark.parametrize("export", ["export_v2", "export_v3_paged"])
def test_the_command_gives_an_earlier_export_a_guesser_without_a_head(
    export, tmp_path, cli, runs, monkeypatch
):
    monkeypatch.setattr(
        learning, "_write_until", lambda engine, *_: Writer(engine, 100, 0).write(64, lambda: True)
    )
    folder = shutil.copytree(FIXTURES / export, tmp_path / "model")
    expected = list(LLM(folder).stream([1, 2], 30, True, speculate=False))
    status, out, err = cli("learn", folder, "--minutes", 0.001, "--json")
    report = json.loads(out)
    assert status == 0 and "A new one would get a better guesser" in err
    assert report["written"] and report["after"] > report["before"] and not report["has_head"]
    runs.clear()
    assert list(LLM(folder).stream([1, 2], 30, True)) == expected and len(runs) < 30


def test_learning_replaces_a_guesser_only_with_a_better_one(folder, monkeypatch):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    trials = iter([2.0, 1.9, 2.0, 2.1])
    monkeypatch.setattr(learning, "tokens_per_step", lambda *_: next(trials))
    learn_guesser(folder, 0.001)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    assert learn_guesser(folder, 0.03).has_head and (folder / FILE).read_bytes() != before[FILE]


def test_an_interrupt_leaves_the_folder_as_it_was(folder, monkeypatch):
    def interrupt(path, *_):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    trials = iter([1, 2])
    monkeypatch.setattr(learning, "tokens_per_step", lambda *_: next(trials))
    monkeypatch.setattr(learning, "write_guesser", interrupt)
    with pytest.raises(KeyboardInterrupt):
        learn_guesser(folder, 0.001)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_a_broken_chat_template_does_not_stop_learning(folder, capfd):
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(chat_template="{% if"))
    (folder / FILE).unlink()
    learning.add_guesser(folder, [], Meter())
    assert (folder / FILE).exists() and capfd.readouterr().err.count("learns from text without prompts") == 1


def test_a_model_that_ends_its_answers_at_once_is_refused(folder, cli):
    edit_json(folder / "genai_config.json", lambda config: config["model"].update(eos_token_id=[*range(258)]))
    assert_refused(cli("learn", folder), "gave only 0 answers of a few tokens to 32 requests")


def test_linked_weights_are_refused_before_any_text_is_written(folder, tmp_path, cli, monkeypatch):
    (tmp_path / "other name").hardlink_to(folder / "model.onnx.data")
    monkeypatch.delattr(learning, "_write_until")
    assert_refused(cli("learn", folder), "model.onnx.data", "put a copy in place of the link")


def test_a_model_that_reasons_writes_answers_both_with_and_without(folder):
    template = "{{ messages[0].content }}{{ '#no' if enable_thinking is false else '#yes' }}"
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(chat_template=template))
    engine = LLM(folder)._engine
    prompts = Writer(engine, 8, 0)._prompts(4)
    assert [engine.tokenizer.decode(prompt).rpartition("#")[2] for prompt in prompts] == ["yes", "no"] * 2


def test_bad_arguments_are_refused(tiny_export, tiny_checkpoint, cli):
    for minutes in ("0", "-1", "nan", "inf", "1441"):
        assert_refused(cli("learn", tiny_export, f"--minutes={minutes}"), "minutes is", "at most 1440")
    assert_refused(cli("learn", tiny_checkpoint), "export it first")
    assert_refused(cli("learn", tiny_export / "model.onnx"), "is no folder that catlass-ep has exported")
    assert_refused(cli("learn", tiny_export, "--threads", 0), "threads")


def test_a_spoiled_file_is_named_and_learning_replaces_it(folder, tmp_path, monkeypatch):
    path, good = folder / FILE, (folder / FILE).read_bytes()
    other = export_llm(tiny_llama(vocab_size=300), tmp_path / "other", method="rtn")
    shutil.copy(path, other)
    with pytest.raises(InputError, match="is for a model of 258 tokens, not 300"):
        LLM(other)
    with monkeypatch.context() as later:
        later.setattr(guesser_file, "_VERSION", 2)
        write_guesser(path, read_guesser(path, 258), 258)
    for content, reason in [
        (path.read_bytes(), "a later release"),
        (b"", ""),
        (good[:-9], ""),
        (safetensors.numpy.save({"x": np.zeros(1)}), "has no version"),
        (good[:-1] + bytes([good[-1] ^ 1]), "it is damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=f"{FILE} cannot be used: .*{reason}.*catlass-ep learn"):
            LLM(folder)
    learn_guesser(folder, 0.001)
    assert LLM(folder).generate("Hi", 4)


def test_any_tensors_are_refused_or_leave_the_answer_as_it_is(folder, rng, runs):
    good = read_guesser(folder / FILE, 258)
    expected = list(LLM(folder).stream([1, 2], 12, True, speculate=False))
    refused = 0
    for name, tensor in good.items():
        noise = rng.integers(256, size=tensor.nbytes, dtype=np.uint8).view(tensor.dtype).reshape(tensor.shape)
        for changed in ({}, {name: tensor[1:]}, {name: tensor.astype(np.float64)}, {name: noise}):
            write_guesser(folder / FILE, {n: t for n, t in good.items() if n != name} | changed, 258)
            try:
                llm = LLM(folder)
            except InputError as error:
                refused += FILE in str(error)
            else:
                assert list(llm.stream([1, 2], 12, True)) == expected
    assert refused > 2.8 * len(good)


def test_no_callers_text_changes_anothers_guesses_or_reaches_the_disk(folder, monkeypatch):
    check_every_guess(monkeypatch)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    rows, run = [], CacheManager.run

    def recorded(manager, spans, *rest):
        rows.extend((list(span.tokens), span.parents) for span in spans.values() if span.guesses)
        return run(manager, spans, *rest)

    def guesses_for(llm, prompt):
        rows.clear()
        list(llm.stream(prompt, 40, True))
        return list(rows)

    monkeypatch.setattr(CacheManager, "run", recorded)
    alone = guesses_for(LLM(folder), [9, 8, 7])
    llm = LLM(folder)
    guesses_for(llm, [9, 8, 7, 41, 42, 43] * 6)
    assert alone and guesses_for(llm, [9, 8, 7]) == alone
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
