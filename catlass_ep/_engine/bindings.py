"""Two ways to run a graph on states that stay in place: through onnxruntime, and as a step plan."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array
from catlass_ep._provider import system
from catlass_ep._provider.session import step_plan

# A run of up to this many tokens ends soon enough that nobody needs to stop it.
QUICK_TOKENS = 32
_ONNX_TYPES = {np.dtype(np.float32): 1, np.dtype(np.int32): 6, np.dtype(np.int64): 7}
_ONNX_FLOAT = _ONNX_TYPES[np.dtype(np.float32)]

# An input of a step: an array, or a list of whole numbers or of rows of them.
Feed = Array | list[Any]


class Binding(ABC):
    """Runs a graph. A tensor that is bound stays bound from run to run."""

    @abstractmethod
    def bind_input(self, name: str, value: ort.OrtValue) -> None: ...

    @abstractmethod
    def bind_output(self, name: str, value: ort.OrtValue) -> None: ...

    @abstractmethod
    def run(self, feeds: Mapping[str, Array], tokens: int, options: ort.RunOptions | None) -> None:
        """Another thread may set ``options.terminate``, which a long run should heed."""

    @abstractmethod
    def output(self, name: str) -> Array:
        """An output of the last run that is not bound to a tensor."""


class SessionBinding(Binding):
    def __init__(self, session: ort.InferenceSession, outputs: Sequence[str]) -> None:
        self._session = session
        self._binding = session.io_binding()
        self._indices = {name: index for index, name in enumerate(outputs)}
        self._unbound = set(outputs)
        # Outputs come in the order of their first binding.
        for name in outputs:
            self._binding.bind_output(name)

    def bind_input(self, name: str, value: ort.OrtValue) -> None:
        self._binding.bind_ortvalue_input(name, value)

    def bind_output(self, name: str, value: ort.OrtValue) -> None:
        self._unbound.discard(name)
        self._binding.bind_ortvalue_output(name, value)

    def run(self, feeds: Mapping[str, Array], tokens: int, options: ort.RunOptions | None) -> None:
        for name, array in feeds.items():
            self.bind_input(name, ort.OrtValue.ortvalue_from_numpy(array))
        for name in self._unbound:
            self._binding.bind_output(name)
        self._session.run_with_iobinding(self._binding, options)

    def output(self, name: str) -> Array:
        return np.asarray(self._binding.get_outputs_as_ortvaluevector()[self._indices[name]].numpy())


class _SharedOutput:
    """Room for the most rows that a plan gives. Only the rows in use take memory."""

    def __init__(self, width: int) -> None:
        memory = system.Mapping(4 * QUICK_TOKENS * width, system.PageSize.HUGE)
        rows = np.ndarray((QUICK_TOKENS, width), np.float32, memoryview(memory))
        self.width = width
        self.address: int = rows.ctypes.data
        self.first_rows: list[Array] = [rows[:count] for count in range(QUICK_TOKENS + 1)]


class PlanBinding(Binding):
    """Calls the session's kernels one after another in native code.

    A run leaves the CPU's caches cold, which makes every call of NumPy slow. So feeds may be lists, and each
    output that is not bound goes to an array that all runs share.
    """

    def __init__(
        self,
        session: ort.InferenceSession,
        feed_types: Mapping[str, np.dtype[Any]],
        bound_inputs: Sequence[str],
        output_widths: Mapping[str, int],
        bound_outputs: Sequence[str],
    ) -> None:
        inputs = [*feed_types, *bound_inputs]
        outputs = [*output_widths, *bound_outputs]
        self._session = session  # the session owns the constants, so it must outlive the plan
        self._plan = step_plan(session, inputs, outputs)
        self._inputs = {name: index for index, name in enumerate(inputs)}
        self._outputs = {name: index for index, name in enumerate(outputs)}
        self._values: dict[str, ort.OrtValue] = {}
        self._feed_names = list(feed_types)
        self._feed_types = [_ONNX_TYPES[dtype] for dtype in feed_types.values()]
        self._shared_outputs = {name: _SharedOutput(width) for name, width in output_widths.items()}
        self._output_rows = -1

    def _bind(self, is_output: bool, name: str, value: ort.OrtValue) -> None:
        self._values[name] = value
        index = (self._outputs if is_output else self._inputs)[name]
        self._plan.bind(is_output, index, value.element_type(), value.shape(), value.data_ptr())

    def bind_input(self, name: str, value: ort.OrtValue) -> None:
        self._bind(False, name, value)

    def bind_output(self, name: str, value: ort.OrtValue) -> None:
        self._bind(True, name, value)

    def expect_rows(self, count: int) -> None:
        """Says how many rows the next run's outputs have."""
        if count != self._output_rows:
            self._output_rows = count
            for index, output in enumerate(self._shared_outputs.values()):
                self._plan.bind(True, index, _ONNX_FLOAT, [count, output.width], output.address)

    def run(self, feeds: Mapping[str, Feed], tokens: int, options: ort.RunOptions | None) -> None:
        try:
            self._plan.run([feeds[name] for name in self._feed_names], self._feed_types)
        except ValueError as error:
            # onnxruntime reports a failed node as a RuntimeError, and callers expect the same.
            raise RuntimeError(str(error)) from None

    def output(self, name: str) -> Array:
        """The next run overwrites it."""
        return self._shared_outputs[name].first_rows[self._output_rows]

    def counts(self) -> dict[str, int]:
        """Totals over all runs so far: runs, barriers, nanoseconds, and nanoseconds in parallel."""
        return dict(json.loads(self._plan.counts()))
