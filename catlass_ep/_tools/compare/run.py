"""``compare``."""

import os
from collections import Counter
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
from catlass_ep._model.folder import ModelFolder
from catlass_ep._provider.options import Options, checked_options
from catlass_ep._provider.records import NodeRecord
from catlass_ep._provider.session import label_of, node_records
from catlass_ep._tools.compare import predictions, texts
from catlass_ep._tools.compare.cases import Case, cached_step, decoder_cases, further_cases
from catlass_ep._tools.compare.comparison import Comparison
from catlass_ep._tools.compare.distance import is_finite
from catlass_ep._tools.compare.flat_model import FlatModel
from catlass_ep._tools.compare.outputs import Outputs
from catlass_ep._tools.compare.pieces import Cutter, Piece
from catlass_ep._tools.compare.results import UNBOUNDED, UnjudgedNode, spell_error
from catlass_ep._tools.compare.runner import Values
from catlass_ep._tools.compare.sides import Side, basic_session_options, sleepy_session_options
from catlass_ep._tools.compare.source import Source, by_layer
from catlass_ep._tools.compare.walk import Walk
from catlass_ep._tools.decoders import find_model
from catlass_ep._tools.feeds import checked_feeds, generate_feeds, load_feeds
from catlass_ep._tools.subgraphs import DistinctModel
from catlass_ep._tools.vision_graphs import VisionGraph, vision_graph_of

_TEXT_TOKENS = 2048
# A whole run and one node by node round differently here and there, so their KL divergences differ a little.
_KL_SLACK = 0.05
_KL_FACTOR = 3
# Likewise for the relative errors of any other model's outputs.
_ERROR_SLACK = 0.01
_ERROR_FACTOR = 3
_WHOLE_MODEL_CAUSES = "a kernel may depend on its earlier runs, or on shared memory"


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
    error. So does the option ``weights``, which needs no source. A vision graph is compared too.
    """
    folder = None
    if isinstance(model, str | os.PathLike):
        model, folder = find_model(Path(model), has_own_inputs=feeds is not None or bool(sizes))
    if feeds is not None and sizes:
        raise InputError("sizes serve generated inputs, and cannot go with given ones")
    if folder is None or feeds is not None or sizes:
        folder = None
        for name, value in {"text": text, "tokens": tokens, "source": source}.items():
            if value is not None:
                raise InputError(f"{name} needs a decoder's folder, and no other inputs")
    both_options = checked_options(options), checked_options(against)
    with scratch_folder() as scratch:
        job = _Job(DistinctModel(model), label_of(model), *both_options, scratch)
        result = job.on_text(folder, text, tokens, source) if folder else job.on_feeds(feeds, sizes or {})
        del job  # its sessions map the files
    vision = vision_graph_of(folder.model) if folder else None
    return replace(result, vision=_compare_vision(vision, *both_options)) if vision else result


def _compare_vision(vision: VisionGraph, options: dict[str, str], against: dict[str, str]) -> Comparison:
    with scratch_folder() as scratch:
        # The rules were checked for both graphs as the decoder opened.
        job = _Job(
            DistinctModel(vision.path, checks_rules=False), str(vision.path), options, against, scratch
        )
        result = job.on_feeds(vision.generated_feeds(), {})
        del job
    return replace(result, inputs="a generated image")


class _Job:
    def __init__(
        self,
        model: DistinctModel,
        label: str,
        options: dict[str, str],
        against: dict[str, str],
        scratch: Path,
    ) -> None:
        self._model = model
        self._label = label
        self._scratch = scratch
        self._ours = Side("this provider", options, scratch)
        self._other = Side("the CPU provider", None, scratch)
        self._other_records: list[NodeRecord] = []
        if against:
            self._other = Side(" ".join(map("=".join, against.items())), options | against, scratch)
            if self._other.options == options:
                raise InputError(f"against is {self._other.title}, which the options say already")
            self._other_records = node_records(self._open_whole(self._other))
        self._problems: list[str] = []

    def _open_whole(self, side: Side) -> ort.InferenceSession:
        return self._model.open(side.options, sleepy_session_options)

    def on_feeds(self, given: Any, sizes: Mapping[str, int]) -> Comparison:
        is_file = isinstance(given, str | os.PathLike)
        if not (given is None or is_file or isinstance(given, Mapping)):
            raise InputError(f"feeds is a {type(given).__name__}; give arrays by name, or an .npz file")
        inputs = "generated inputs" if given is None else os.fspath(given) if is_file else "the given inputs"
        session = self._open_whole(self._ours)
        feeds = generate_feeds(session, sizes) if given is None else load_feeds(given) if is_file else given
        first = Case(inputs, checked_feeds(session, feeds, inputs))
        further = further_cases(session, first.feeds) if given is None and not sizes else []
        cases = []
        for case in [first, *further]:
            if (outputs := self._try_whole(session, case, is_required=case is first)) is None:
                continue
            cases.append(case)
            step = cached_step(case, outputs)
            if step and self._try_whole(session, step, is_required=False) is not None:
                cases.append(step)
        records = node_records(session)
        del session
        whole = self._model.open(self._ours.options, basic_session_options)
        outputs_found = Outputs(
            self._flat.output_names, None, [self._run_whole(whole, case) for case in cases]
        )
        del whole
        result = self._walk(records, cases, outputs_found, inputs)
        for name, error in outputs_found.whole_errors.items():
            if error > _ERROR_SLACK + _ERROR_FACTOR * outputs_found.errors[name]:
                self._problems.append(
                    f"the whole model's output '{name}' is off by {spell_error(error)} from what its "
                    f"nodes give one by one; {_WHOLE_MODEL_CAUSES}"
                )
        return self._with_problem(result)

    def _try_whole(self, session: ort.InferenceSession, case: Case, is_required: bool) -> Values | None:
        """None if neither side can run the case: a graph may call a size dynamic, yet need a certain one."""
        try:
            return self._run_whole(session, case)
        except InputError:
            if is_required or self._other_runs(case):
                raise
            return None

    def _run_whole(self, session: ort.InferenceSession, case: Case, only: str | None = None) -> Values:
        with plain_ort_errors(f"{self._label}, on {case.title}"):
            outputs = run_session(session, case.feeds)
        self._problems += [
            f"on {case.title}, the output '{name}' holds a NaN or an infinity"
            for name, value in outputs.items()
            if only in (None, name) and not is_finite(value)
        ]
        return outputs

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
            self._model.open(None, sleepy_session_options) if self._ours.options else ours,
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
        records = node_records(ours)
        del sides, ours, plain
        outputs = Outputs(self._flat.output_names, folder.logits_name)
        result = self._walk(records, cases, outputs, inputs)
        if max(error.kl for error in errors) >= UNBOUNDED:
            self._problems.append(f"on {inputs}, a side's logits hold a NaN or an infinity")
        elif (kl := by_window[worst] / len(windows[worst])) > _KL_SLACK + _KL_FACTOR * outputs.divergence:
            self._problems.append(
                f"the whole model's predictions are off by a KL divergence of {kl:.2g}, but node by node "
                f"only by {outputs.divergence:.2g}; {_WHOLE_MODEL_CAUSES}"
            )
        result = replace(self._with_problem(result), kernel_error=errors[0])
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

    def _walk(
        self, records: list[NodeRecord], cases: list[Case], outputs: Outputs, inputs: str
    ) -> Comparison:
        cutter = Cutter(self._flat, records)
        graph = cutter.cut(cases[0].feeds)
        pieces = graph.our_pieces()
        walk = Walk(self._flat, self._ours, self._other, outputs)
        if pieces:
            walk.run(graph, cases)
        self._problems += [f"the output '{name}' holds a NaN or an infinity" for name in outputs.not_finite]
        self._check_rules(self._ours, records, walk)
        self._check_rules(self._other, self._other_records, walk)
        unreached = [
            (piece, walk.obstacles.get(piece, "no input reaches it"))
            for piece in pieces
            if piece not in walk.judged
        ]
        # Only a side that keeps the stored weights shows what rounding them has cost.
        has_float_side = not any(record.is_rounded for record in self._other_records)
        rounded = Counter(record.weights for record in records if record.is_rounded and has_float_side)
        return Comparison(
            model=self._label,
            against=self._other.title,
            inputs=inputs,
            node_count=len(records),
            nodes=[walk.judged[piece] for piece in pieces if piece in walk.judged],
            output_errors=outputs.errors,
            kernel_effects=outputs.effects,
            unjudged=[_unjudged(piece, reason) for piece, reason in unreached + cutter.left_out],
            shape_differences=outputs.shape_differences,
            rounded_nodes=dict(rounded),
            weights_errors=outputs.overall_errors if rounded else {},
        )

    def _check_rules(self, side: Side, records: list[NodeRecord], walk: Walk) -> None:
        """Whoever asks for a kernel wants that kernel judged."""
        rules = {record.rule: record.asked for record in records if record.asked not in ("", "cpu_ep")}
        self._problems += [
            f"the option {key}={kernel} asks for a kernel that ran on no node that was judged"
            for key, kernel in rules.items()
            if (side.title, key) not in walk.judged_rules
        ]

    def _with_problem(self, result: Comparison) -> Comparison:
        return replace(result, problem=next(iter(self._problems), ""))


def _unjudged(piece: Piece, reason: str) -> UnjudgedNode:
    assert piece.record is not None
    return UnjudgedNode(
        piece.name, piece.record.op_type, piece.record.kernel, piece.place, piece.node_count, reason
    )
