"""Runs an export's passes and, if asked, checks the graph against golden data after each."""

import json
import math
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from catlass_ep._base.arrays import as_array, save_arrays
from catlass_ep._base.errors import InputError
from catlass_ep._base.files import write_text
from catlass_ep._base.progress import note
from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._quantize.passes import adopt_rounded_weights
from catlass_ep.export._verify.interpret import interpret
from catlass_ep.export._verify.options import options_with, take_goldens

_ORIGINAL = "original"


class PassVerificationError(Exception):
    """``pass_name`` is the first pass after which the graph is wrong, or ``original``."""

    def __init__(self, pass_name: str, message: str) -> None:
        super().__init__(message)
        self.pass_name = pass_name


@dataclass
class Pass(ir.passes.InPlacePass):
    name: str
    change: Callable[[ir.Model], object]
    # For a pass that rounds weights: how far it may move a matrix beyond one step, as a share of its norm.
    weight_slack: float | None = None

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.change(model)
        return ir.passes.PassResult(model, modified=True)


# Changes nothing, but the graph is then run by this provider's kernels.
_CHOOSE_KERNELS = Pass("choose_kernels", lambda model: None)


def mismatch(found: Array, expected: Array, rtol: float, atol: float) -> str | None:
    """A few elements may exceed the tolerance, but none by 128 times."""
    if found.shape != expected.shape:
        return f"has shape {list(found.shape)}, but the golden has {list(expected.shape)}"
    y = found.astype(np.float64)
    e = expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        distance = np.where((y == e) | (np.isnan(y) & np.isnan(e)), 0, np.abs(y - e))
    distance = np.where(np.isnan(distance), np.inf, distance)
    tolerance = atol + rtol * np.nan_to_num((np.abs(y) + np.abs(e)) / 2, posinf=0)
    counted = np.count_nonzero((y != 0) | (e != 0))
    allowed = math.floor(counted * min(rtol, atol)) or min(16, math.isqrt(counted) // 2)
    over = np.count_nonzero(distance > tolerance)
    if over <= allowed and (distance <= 128 * tolerance).all():
        return None
    worst = np.unravel_index(np.argmax(distance - tolerance), y.shape)
    place = [int(index) for index in worst]
    return f"is off in {over} of {y.size} elements; at {place} it is {y[worst]:.6g}, not {e[worst]:.6g}"


class Verifier:
    def __init__(self, options: Mapping[str, Any] | None) -> None:
        """Refuses wrong options before any work is done."""
        self._options = options_with(options)
        self.enabled = self._options.enable_pass_verify
        self._goldens = take_goldens() if self.enabled else None
        self._folder: Path | None = None
        self._report: list[dict[str, str | None]] = []
        if self.enabled and self._options.pass_verify_save_tensor:
            chosen = self._options.pass_verify_save_tensor_dir
            self._folder = Path(
                chosen or tempfile.mkdtemp(prefix=time.strftime("verify_%Y%m%d_%H%M%S_"), dir=".")
            )
            self._folder.mkdir(parents=True, exist_ok=True)

    def run(
        self,
        model: ir.Model,
        passes: Sequence[Pass],
        feeds: dict[str, Array],
        scratch: Path,
        source_outputs: Sequence[Array] | None = None,
    ) -> None:
        """Without goldens, the graph is held to ``source_outputs``, or else to its own first results."""
        if not self.enabled:
            for step in passes:
                step(model)
            return
        self._feeds = feeds
        self._scratch = scratch
        # A user's goldens have the outputs' types, so results are rounded to those types to be compared.
        self._rounds = self._goldens is not None
        self._expected = self._given_goldens(model) if self._rounds else source_outputs
        self._check(_ORIGINAL, model, [])
        selected = self._options.selected_passes()
        unchecked: list[str] = []
        for step in [*passes, _CHOOSE_KERNELS]:
            before = None if step.weight_slack is None else model.clone()
            step(model)
            if before and step.weight_slack is not None and selected:
                # From here on, the truth is the float graph with the rounded weights.
                problem = adopt_rounded_weights(before.graph, model.graph, step.weight_slack)
                if problem and step.name in selected:
                    self._conclude(step.name, problem, unchecked)
                self._expected = list(interpret(before, feeds, scratch, False, False).values())
                self._rounds = False
            if step.name in selected:
                self._check(step.name, model, unchecked, our_kernels=step is _CHOOSE_KERNELS)
            unchecked = [] if step.name in selected else [*unchecked, step.name]
        note(f"Verified: {', '.join(str(entry['pass']) for entry in self._report)}")

    def check_logits(self, name: str, model: ir.Model, feeds: dict[str, Array]) -> None:
        """After ``run``, holds a finished decoder to the golden logits, on this provider's kernels."""
        if not self.enabled or _CHOOSE_KERNELS.name not in self._options.selected_passes():
            return
        assert self._expected is not None
        golden = self._expected[0]
        if golden is not None:
            # A padded graph has a batch axis, in its tokens and in its logits.
            golden = golden.reshape(*feeds["input_ids"].shape, -1)
        self._feeds = feeds
        self._expected = [golden, *[None] * (len(model.graph.outputs) - 1)]
        self._check(name, model, [], our_kernels=True)
        note(f"Verified: {name}")

    def _given_goldens(self, model: ir.Model) -> list[Array | None]:
        assert self._goldens is not None
        inputs = len(self._feeds)
        outputs = len(model.graph.outputs)
        if len(self._goldens) != inputs + outputs:
            raise InputError(
                f"goldens has {len(self._goldens)} entries, but the graph has {inputs} inputs and {outputs} "
                "outputs; give one for each, and None for those to skip"
            )
        goldens = [None if golden is None else as_array(golden) for golden in self._goldens]
        for (name, feed), golden in zip(self._feeds.items(), goldens, strict=False):
            if golden is not None and (
                problem := mismatch(feed, golden, *self._options.pass_verify_error_tol)
            ):
                raise InputError(f"the goldens are for other inputs: '{name}' {problem}")
        return goldens[inputs:]

    def _check(self, name: str, model: ir.Model, unchecked: list[str], our_kernels: bool = False) -> None:
        outputs = model.graph.outputs
        try:
            tensors = interpret(model, self._feeds, self._scratch, our_kernels, self._folder is not None)
        except ValueError as error:
            return self._conclude(name, f"the graph does not run: {error}", unchecked)
        if self._folder:
            save_arrays(self._folder / f"{len(self._report):02}_{name}.npz", self._feeds | tensors)
        results = list(tensors.values())[: len(outputs)]
        expected = self._expected or [None] * len(results)
        if len(expected) != len(results):
            return self._conclude(name, f"it has {len(results)} outputs, not {len(expected)}", unchecked)
        for output, result, golden in zip(outputs, results, expected, strict=True):
            found = result.astype(output.dtype.numpy()) if self._rounds and output.dtype else result
            if golden is not None and (
                problem := mismatch(found, golden, *self._options.pass_verify_error_tol)
            ):
                return self._conclude(name, f"output '{output.name}' {problem}", unchecked)
        self._expected = self._expected or results
        self._conclude(name, None, unchecked)

    def _conclude(self, name: str, problem: str | None, unchecked: list[str]) -> None:
        self._report.append({"pass": name, "problem": problem})
        if self._folder:
            write_text(self._folder / "report.json", json.dumps(self._report, indent=2) + "\n")
        if problem:
            when = "before any pass" if name == _ORIGINAL else f"after the pass '{name}'"
            also = f" (not checked before it: {', '.join(unchecked)})" if unchecked else ""
            saved = f"; the tensors are in {self._folder}" if self._folder else ""
            raise PassVerificationError(name, f"the graph is wrong {when}{also}: {problem}{saved}")
