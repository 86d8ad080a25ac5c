"""``compare``."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnxruntime as ort

from catlass_ep._arrays import run_session
from catlass_ep._compare import predictions
from catlass_ep._compare.pieces import FlatModel
from catlass_ep._compare.results import Comparison
from catlass_ep._compare.sides import Side, sleepy_session_options
from catlass_ep._compare.source import Source, by_layer
from catlass_ep._compare.walk import Walk
from catlass_ep._decoder import Decoder
from catlass_ep._errors import InputError, check_count, plain_ort_errors
from catlass_ep._feeds import Feeds, checked_feeds, generate_feeds, load_feeds
from catlass_ep._model_folder import ModelFolder
from catlass_ep._session import Options, checked_options, create_session, label_of, model_source, node_records
from catlass_ep._workload import decoder_folder, model_file

_TEXT_TOKENS, _SAMPLED_TOKENS = 2048, 256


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
    on text that it writes itself. ``source``, the torch model or its folder or hub id, adds the quantization
    error.
    """
    folder = None
    if isinstance(model, str | os.PathLike):
        folder, model = decoder_folder(Path(model)), model_file(Path(model))
    if feeds is not None and sizes:
        raise InputError("sizes serve generated inputs, and cannot go with given ones")
    if folder is None or feeds is not None or sizes:
        folder = None
        _refuse_text_arguments(text=text, tokens=tokens, source=source)
    with tempfile.TemporaryDirectory(prefix="catlass-compare-") as scratch:
        job = _Job(model, checked_options(options), checked_options(against), Path(scratch))
        return job.on_text(folder, text, tokens, source) if folder else job.on_feeds(feeds, sizes or {})


def _refuse_text_arguments(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(
                f"{name} needs a decoder's folder with its genai_config.json, and no other inputs"
            )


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

    def _open_whole(self, side: Side) -> ort.InferenceSession:
        return create_session(self._model, side.options, sleepy_session_options())

    def on_feeds(self, given: Any, sizes: Mapping[str, int]) -> Comparison:
        is_file = isinstance(given, str | os.PathLike)
        if not (given is None or is_file or isinstance(given, Mapping)):
            raise InputError(f"feeds is a {type(given).__name__}; give arrays by name, or an .npz file")
        inputs = "generated inputs" if given is None else os.fspath(given) if is_file else "the given inputs"
        session = self._open_whole(self._ours)
        feeds = generate_feeds(session, sizes) if given is None else load_feeds(given) if is_file else given
        feeds = checked_feeds(session, feeds, inputs)
        with plain_ort_errors(f"{self._label}, on {inputs}"):
            run_session(session, feeds)
        self._records = node_records(session)
        del session
        return self._compare_nodes([feeds], inputs, None)

    def on_text(self, folder: ModelFolder, text: Any, tokens: int | None, source: Any) -> Comparison:
        limit = None if tokens is None else check_count("tokens", tokens, 2)
        if text is None:
            windows, inputs = (
                predictions.sampled_windows(folder, limit or _SAMPLED_TOKENS),
                "the model's own text",
            )
        else:
            windows = predictions.text_windows(folder, text, limit or _TEXT_TOKENS)
            inputs = "the given text" if isinstance(text, str) else os.fspath(text)
        original = None if source is None else Source(source, folder.vocabulary)
        decoder = Decoder(folder, self._open_whole(self._ours))
        with plain_ort_errors(self._label):
            cases = predictions.node_cases(decoder, windows[0])
        self._records = node_records(decoder.session)
        del decoder
        result = self._compare_nodes(cases, inputs, folder.logits_name)

        other = self._open_whole(self._other) if self._other.options else self._other.open(self._flat.proto)
        sides = [predictions.predictor(Decoder(folder, s)) for s in (self._open_whole(self._ours), other)]
        if original is None:
            return replace(result, kernel_error=predictions.measure(sides, [(0, 1)], windows)[0])
        kernels, quantization, both = predictions.measure(
            [*sides, original.logits], [(0, 1), (1, 2), (0, 2)], windows
        )
        del sides, other
        effects = original.matrix_effects(self._flat, windows)
        return replace(
            result,
            kernel_error=kernels,
            quantization_error=quantization,
            total_error=both,
            quantization_effects=by_layer(effects),
            matrix_effects=effects,
        )

    def _compare_nodes(self, cases: list[Feeds], inputs: str, logits_name: str | None) -> Comparison:
        self._flat = FlatModel(self._model, self._scratch)
        walk = Walk(self._flat, self._ours, self._other, logits_name)
        if any(record.runs for record in self._records):
            walk.run(self._flat.cut(self._records, set(cases[0])), cases)
        return Comparison(
            model=self._label,
            against=self._other.title,
            inputs=inputs,
            node_count=len(self._flat.proto.graph.node),
            nodes=walk.nodes,
            output_errors=walk.output_errors,
            kernel_effects=walk.effects,
        )
