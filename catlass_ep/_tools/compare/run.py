"""``compare``."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnxruntime as ort

from catlass_ep._base.arrays import run_session
from catlass_ep._base.errors import InputError, check_count, plain_ort_errors
from catlass_ep._base.files import scratch_folder
from catlass_ep._engine.runners import runner_for
from catlass_ep._model.folder import ModelFolder, model_file
from catlass_ep._provider.options import Options, checked_options
from catlass_ep._provider.session import NodeRecord, create_session, label_of, model_source, node_records
from catlass_ep._tools.compare import predictions, texts
from catlass_ep._tools.compare.cases import Case, decoder_cases, further_cases
from catlass_ep._tools.compare.comparison import Comparison
from catlass_ep._tools.compare.distance import is_finite
from catlass_ep._tools.compare.pieces import FlatModel
from catlass_ep._tools.compare.results import UNBOUNDED
from catlass_ep._tools.compare.sides import Side, sleepy_session_options
from catlass_ep._tools.compare.source import Source, by_layer
from catlass_ep._tools.compare.walk import Walk
from catlass_ep._tools.decoders import find_model
from catlass_ep._tools.feeds import checked_feeds, generate_feeds, load_feeds

_TEXT_TOKENS = 2048
# A whole run and one node by node round differently here and there, so their KL divergences differ a little.
_KL_SLACK, _KL_FACTOR = 0.05, 3


def compare(
    model: Any,
    feeds: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    options: Options | None = None,
    *,
    against: Options | None = None,
    text: str | os.PathLike[str] | None = None,
    tokens: int | None = None,
    source: Any = None,
    sizes: Mapping[str, int] | None = None,
) -> Comparison:
    """Compares this provider with the CPU provider, node by node, and finds the first node at fault.

    ``model`` is what ``create_session`` takes, or a decoder's folder. ``feeds`` are arrays by name, or an
    .npz file. Without them, inputs are generated, with the dynamic ``sizes`` given. With ``against``, the
    other side is this provider again, with those options changed.

    A decoder without feeds is run on the first ``tokens`` of ``text`` (a string, or the Path of a file), or
    on a sample text. ``source``, the torch model or its folder or hub id, adds the quantization
    error.
    """
    folder = None
    if isinstance(model, str | os.PathLike):
        # Given inputs are those of model.onnx.
        path = model_file(Path(model)) if feeds is not None or sizes else Path(model)
        model, folder = find_model(path, checked_options(options) | checked_options(against))
    if feeds is not None and sizes:
        raise InputError("sizes serve generated inputs, and cannot go with given ones")
    if folder is None or feeds is not None or sizes:
        folder = None
        _refuse_text_arguments(text=text, tokens=tokens, source=source)
    with scratch_folder() as scratch:
        job = _Job(model, checked_options(options), checked_options(against), scratch)
        result = job.on_text(folder, text, tokens, source) if folder else job.on_feeds(feeds, sizes or {})
        del job  # its sessions map the files
        return result


def _refuse_text_arguments(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(f"{name} needs a decoder's folder, and no other inputs")


def _judged_records(session: ort.InferenceSession) -> list[NodeRecord]:
    """A GPU takes these only behind another of its nodes, so they cannot be judged alone."""
    return [
        record for record in node_records(session) if record.op_type not in ("Slice", "Gather", "GatherND")
    ]


class _Job:
    def __init__(self, model: Any, options: dict[str, str], against: dict[str, str], scratch: Path) -> None:
        self._model, self._label, self._scratch = model_source(model), label_of(model), scratch
        self._ours = Side("this provider", options, scratch)
        self._other = Side("the CPU provider", None, scratch)
        if against:
            self._other = Side(" ".join(map("=".join, against.items())), options | against, scratch)
            if self._other.options == options:
                raise InputError(f"against is {self._other.title}, which the options say already")
            self._open_whole(self._other)
        self._problems: list[str] = []

    def _open_whole(self, side: Side) -> ort.InferenceSession:
        return create_session(self._model, side.options, sleepy_session_options())

    def on_feeds(self, given: Any, sizes: Mapping[str, int]) -> Comparison:
        is_file = isinstance(given, str | os.PathLike)
        if not (given is None or is_file or isinstance(given, Mapping)):
            raise InputError(f"feeds is a {type(given).__name__}; give arrays by name, or an .npz file")
        inputs = "generated inputs" if given is None else os.fspath(given) if is_file else "the given inputs"
        session = self._open_whole(self._ours)
        feeds = generate_feeds(session, sizes) if given is None else load_feeds(given) if is_file else given
        cases = [Case(inputs, checked_feeds(session, feeds, inputs))]
        self._run_whole(session, cases[0])
        for case in further_cases(session, cases[0].feeds) if given is None and not sizes else []:
            try:
                self._run_whole(session, case)
                cases.append(case)
            except InputError:
                # A graph may call a size dynamic and yet need a certain one.
                if self._other_runs(case):
                    raise
        self._records = _judged_records(session)
        del session
        return self._result(self._walk(cases, None), inputs)

    def _run_whole(self, session: ort.InferenceSession, case: Case, only: str | None = None) -> None:
        with plain_ort_errors(f"{self._label}, on {case.title}"):
            outputs = run_session(session, case.feeds)
        self._problems += [
            f"on {case.title}, the output '{name}' holds a NaN or an infinity"
            for name, value in outputs.items()
            if only in (None, name) and not is_finite(value)
        ]

    def _other_runs(self, case: Case) -> bool:
        try:
            with plain_ort_errors(self._label):
                run_session(self._open_other(), case.feeds)
        except InputError:
            return False
        return True

    @cached_property
    def _flat(self) -> FlatModel:
        return FlatModel(self._model, self._scratch)

    def _open_other(self) -> ort.InferenceSession:
        return self._open_whole(self._other) if self._other.options else self._other.open(self._flat.proto)

    def on_text(self, folder: ModelFolder, text: Any, tokens: int | None, source: Any) -> Comparison:
        limit = None if tokens is None else check_count("tokens", tokens, 2)
        ours = self._open_whole(self._ours)
        # The text and the caches come from the default kernels, which the options under test cannot spoil.
        plain = runner_for(
            folder,
            create_session(self._model, None, sleepy_session_options()) if self._ours.options else ours,
        )
        if text is None:
            windows, inputs = texts.default_windows(plain, limit or texts.window_size(folder))
        else:
            windows = texts.text_windows(folder, text, limit or _TEXT_TOKENS)
            inputs = "the given text" if isinstance(text, str) else os.fspath(text)
        original = None if source is None else Source(source, folder.vocabulary)
        sides = [predictions.predictor(folder, session) for session in (ours, self._open_other())]
        sides += [original.logits] if original else []
        pairs = [(0, 1), (1, 2), (0, 2)] if original else [(0, 1)]
        errors, by_window = predictions.measure(sides, pairs, windows)

        # The nodes see the window in which the sides differ most, so that its fault gets a name.
        worst = by_window.index(max(by_window))
        cases = decoder_cases(plain, windows[worst])
        for case in cases:
            self._run_whole(ours, case, only=folder.logits_name)
        self._records = _judged_records(ours)
        del sides, ours, plain
        walk = self._walk(cases, folder.logits_name)
        if max(error.kl for error in errors) >= UNBOUNDED:
            self._problems.append(f"on {inputs}, a side's logits hold a NaN or an infinity")
        elif (kl := by_window[worst] / len(windows[worst])) > _KL_SLACK + _KL_FACTOR * walk.divergence:
            self._problems.append(
                f"the whole model's predictions are off by a KL divergence of {kl:.2g}, but node by node "
                f"only by {walk.divergence:.2g}; a kernel may depend on its earlier runs, or on shared memory"
            )
        result = replace(self._result(walk, inputs), kernel_error=errors[0])
        if original is None:
            return result
        effects = original.matrix_effects(self._flat, windows)
        return replace(
            result,
            quantization_error=errors[1],
            total_error=errors[2],
            quantization_effects=by_layer(effects),
            matrix_effects=effects,
        )

    def _walk(self, cases: list[Case], logits_name: str | None) -> Walk:
        walk = Walk(self._flat, self._ours, self._other, logits_name)
        if any(record.runs for record in self._records):
            walk.run(self._flat.cut(self._records, set(cases[0].feeds)), cases)
        self._problems += [f"the output '{name}' holds a NaN or an infinity" for name in walk.not_finite]
        return walk

    def _result(self, walk: Walk, inputs: str) -> Comparison:
        return Comparison(
            model=self._label,
            against=self._other.title,
            inputs=inputs,
            node_count=len(self._flat.proto.graph.node),
            nodes=walk.nodes,
            output_errors=walk.output_errors,
            kernel_effects=walk.effects,
            problem=next(iter(self._problems), ""),
        )
