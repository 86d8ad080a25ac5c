"""A runner knows one convention for a decoder's inputs and outputs, and hides it from the engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array, dtype_of
from catlass_ep._base.errors import InputError
from catlass_ep._engine.bindings import Binding
from catlass_ep._engine.embedding import Embedding
from catlass_ep._model import graph_names as names
from catlass_ep._model.folder import ModelFolder, is_our_export
from catlass_ep._model.states import DeclaredState, read_carried
from catlass_ep._provider.options import Options
from catlass_ep._provider.session import create_session, quiet_session_options

# The most tokens in one run of the graph. This bounds the memory for activations.
CHUNK = 512
# A page holds as many tokens as the attention kernels take at a time, so each block is one stream of memory.
PAGE_TOKENS = 128
_MOST_STATE_ELEMENTS = 1 << 30
_CACHE_TYPES = ("float32", "float16", "int8", "uint8")

# Makes a binding that keeps a pool of so many pages on a device, and runs the whole graph there.
DeviceBinder = Callable[[int], Binding]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Span(NamedTuple):
    """The tokens that one run of the graph adds to one sequence."""

    tokens: Sequence[int]
    end: int  # the sequence's length with them
    pages: Sequence[int]  # where a paged cache holds the sequence
    wanted: int  # how many of the last tokens get logits
    planned: int  # the length that a prefill in chunks will reach


class Runner(ABC):
    is_paged: bool
    device_binder: DeviceBinder | None = None

    def __init__(self, folder: ModelFolder, session: ort.InferenceSession) -> None:
        self.folder, self.session = folder, session
        self._inputs = {value.name: value for value in session.get_inputs()}
        values = [*self._inputs.values(), *session.get_overridable_initializers()]
        self._types = {value.name: dtype_of(value.type) for value in values}
        self.states, self._long_after = read_carried(folder, session)
        outputs = {value.name: value for value in session.get_outputs()}
        self._check_names(set(outputs))
        slotted = [state for state in self.states if state.kind == names.PER_TOKEN]
        self.bytes_for_token = sum(
            math.prod(self.cache_shape(s, 1, 1)) * self.cache_type(s).itemsize for s in slotted
        )
        self.bytes_for_sequence = sum(
            4 * math.prod(size for size in self._inputs[state.past].shape if isinstance(size, int))
            for state in self.states
            if state not in slotted
        )
        gives_one = outputs[folder.logits_name].shape[1:2] == [1]
        self.gives_every_position = names.LOGITS_START in self._types or not gives_one
        # The branch of a merged graph that reads the cache was traced for a single new token.
        self.extends_by_one = names.CACHE_BRANCH in self._types
        self.is_ours, self.has_run = is_our_export(folder.model), False
        types = {self._types.get(name) for name in self._inputs.keys() - {s.past for s in self.states}}
        has_plain_types = outputs[folder.logits_name].type == "tensor(float)" and all(
            dtype in (np.int32, np.int64) for dtype in types
        )
        self._suits_plans = self.is_paged and has_plain_types

    @property
    def may_plan(self) -> bool:
        """Whether a step plan may run it. The first run is onnxruntime's, which checks the graph's types."""
        return self._suits_plans and self.has_run

    @property
    def can_check_guesses(self) -> bool:
        return self.gives_every_position and not self.extends_by_one

    @abstractmethod
    def _known_inputs(self) -> tuple[list[str], list[str]]:
        """Those that the graph must have, and those that it may have, besides its states."""

    @abstractmethod
    def _open_sizes(self, state: DeclaredState, pages: int, tokens: int) -> Sequence[int | str]: ...

    def cache_shape(self, state: DeclaredState, pages: int, tokens: int) -> tuple[int, ...]:
        """Of a state with slots. A contiguous cache counts as one page for each sequence."""
        value, sizes = self._inputs[state.past], self._open_sizes(state, pages, tokens)
        if not all(isinstance(size, int) for size in sizes) or len(sizes) != 4:
            raise InputError(
                f"{self.folder.model}: '{value.name}' has shape {value.shape}, which leaves its size open"
            )
        return tuple(map(int, sizes))

    def cache_type(self, state: DeclaredState) -> np.dtype[Any]:
        if (dtype := self._types[state.past]) is None or dtype.name not in _CACHE_TYPES:
            found = self._inputs[state.past].type
            raise InputError(
                f"{self.folder.model}: '{state.past}' is a {found}, but must be fp32, fp16 or int8"
            )
        return dtype

    @abstractmethod
    def feeds(self, spans: Sequence[Span]) -> dict[str, Array]:
        """All inputs but the cache."""

    def empty_state(self, state: DeclaredState, sequences: int) -> Array:
        """Zeros for a state of fixed size."""
        value = self._inputs[state.past]
        shape = [sequences, *value.shape[1:]]
        if not all(isinstance(size, int) for size in shape) or math.prod(shape) > _MOST_STATE_ELEMENTS:
            raise InputError(
                f"{self.folder.model}: '{value.name}' has shape {value.shape}, but needs a batch axis and "
                f"then fixed sizes, of at most {_MOST_STATE_ELEMENTS:,} elements"
            )
        return np.zeros(shape, dtype_of(value.type))

    def is_long(self, length: int) -> bool:
        """When this changes, every position takes other rotary frequencies, so the cache is out of date."""
        return length > self._long_after

    def chunk(self, cached: int, most: int) -> int:
        """How many tokens one run may add to so many, if there is room for ``most``."""
        return most if not self.extends_by_one else 1 if cached else self.folder.context

    def _only_accepted(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        types = self._types
        return {name: array.astype(types[name], copy=False) for name, array in feeds.items() if name in types}

    def _check_names(self, outputs: set[str]) -> None:
        folder, (needed, optional) = self.folder, self._known_inputs()
        past, present = {state.past for state in self.states}, {state.present for state in self.states}
        if missing := ({*needed, *past} - set(self._inputs)) | ({folder.logits_name, *present} - outputs):
            raise InputError(
                f"{folder.config_name} calls for '{min(missing)}', but {folder.model} "
                "has no such input or output"
            )
        if extra := set(self._inputs) - {*needed, *optional, *past}:
            raise InputError(
                f"{folder.model} needs an input '{min(extra)}', which {folder.config_name} does not name"
            )


class ContiguousRunner(Runner):
    """Our default export, and other tools' graphs: a mask, and one stretch of cache. It runs one sequence."""

    is_paged = False

    def __init__(self, folder: ModelFolder, session: ort.InferenceSession) -> None:
        takes_ids = {value.name for value in session.get_inputs()}.isdisjoint(["inputs_embeds"])
        self._embedding = (
            None if takes_ids or not folder.embedding else Embedding(folder.embedding, folder.ids_name)
        )
        super().__init__(folder, session)
        # A model that also sees images has a position for each of three axes. In a text they are the same.
        positions = self._inputs.get(folder.positions_name)
        self._axes = (
            [size if isinstance(size, int) else 3 for size in positions.shape[:-2]] if positions else []
        )

    def _known_inputs(self) -> tuple[list[str], list[str]]:
        folder = self.folder
        optional = [
            folder.ids_name,
            folder.mask_name,
            folder.positions_name,
            names.CACHE_BRANCH,
            names.LOGITS_TO_KEEP,
        ]
        return (
            ([], [*optional, *self._embedding.outputs]) if self._embedding else ([folder.ids_name], optional)
        )

    def _open_sizes(self, state: DeclaredState, pages: int, tokens: int) -> Sequence[int | str]:
        declared, folder = self._inputs[state.past].shape, self.folder
        if len(declared) != 4:
            return declared  # type: ignore[no-any-return]
        # uint8 holds two codes in a byte.
        usual = folder.kv_heads, folder.head_size // (1 + (self.cache_type(state) == np.uint8))
        heads, size = (
            own if isinstance(own, int) else other for own, other in zip(declared[1::2], usual, strict=True)
        )
        return [pages, heads, tokens, size]

    def feeds(self, spans: Sequence[Span]) -> dict[str, Array]:
        ((tokens, end, _, wanted, planned),) = spans
        # genai's graph chooses its rotary table by the mask's width, and counts only the ones as tokens.
        is_widened = self.is_long(planned) and names.PLANNED_LENGTHS not in self._types
        mask = np.ones((1, planned if is_widened else end), np.int64)
        mask[:, end:] = 0
        positions = np.arange(end - len(tokens), end, dtype=np.int64)[None]
        return self.padded_feeds(np.array([tokens], np.int64), mask, positions, max(wanted, 1), planned)

    def padded_feeds(
        self, ids: Array, mask: Array, positions: Array, wanted: int, planned: int
    ) -> dict[str, Array]:
        """For a batch, of which the last ``wanted`` positions get logits."""
        folder = self.folder
        feeds = {
            folder.ids_name: ids,
            folder.mask_name: mask,
            folder.positions_name: np.tile(positions, (*self._axes, 1, 1)) if self._axes else positions,
            names.LOGITS_START: np.array([-wanted]),
            names.LOGITS_TO_KEEP: np.array(wanted),
            names.PLANNED_LENGTHS: np.array([planned]),
            names.CACHE_BRANCH: np.array([mask.shape[1] > ids.shape[1]]),
        }
        return self._only_accepted(feeds | self._embedding(ids) if self._embedding else feeds)


class PagedRunner(Runner):
    """Our export with --paged: several sequences end to end, and a table of each one's pages."""

    is_paged = True

    def _known_inputs(self) -> tuple[list[str], list[str]]:
        placement = [names.BLOCK_TABLE, names.Q_LENS, names.KV_LENS, names.LOGITS_ROWS]
        return [self.folder.ids_name, *placement], [self.folder.positions_name]

    def _open_sizes(self, state: DeclaredState, pages: int, tokens: int) -> Sequence[int | str]:
        sizes: dict[int | str, int] = {names.PAGES: pages, names.PAGE_SIZE: tokens}
        return [sizes.get(size, size) for size in self._inputs[state.past].shape]

    def feeds(self, spans: Sequence[Span]) -> dict[str, Array]:
        table = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
        ids: list[int] = []
        rows: list[int] = []
        positions: list[int] = []
        for row, span in zip(table, spans, strict=True):
            row[: len(span.pages)] = span.pages
            ids += span.tokens
            rows += range(len(ids) - span.wanted, len(ids))
            positions += range(span.end - len(span.tokens), span.end)
        numbers = {
            self.folder.ids_name: ids,
            self.folder.positions_name: positions,
            names.Q_LENS: [len(span.tokens) for span in spans],
            names.KV_LENS: [span.end for span in spans],
            names.PLANNED_LENGTHS: [span.planned for span in spans],
            names.LOGITS_ROWS: rows,
        }
        arrays = {name: np.array(values, np.int64) for name, values in numbers.items()}
        return self._only_accepted({names.BLOCK_TABLE: table} | arrays)


def has_pages(session: ort.InferenceSession) -> bool:
    return any(value.name == names.BLOCK_TABLE for value in session.get_inputs())


def runner_for(folder: ModelFolder, session: ort.InferenceSession) -> Runner:
    return PagedRunner(folder, session) if has_pages(session) else ContiguousRunner(folder, session)


def open_runner(
    folder: ModelFolder, options: Options, sess_options: ort.SessionOptions | None = None
) -> Runner:
    sess_options = sess_options or quiet_session_options()
    # The mask grows with every step, and onnxruntime would keep a memory pattern for each length.
    sess_options.enable_mem_pattern = False
    # Our threads are faster, unless the CPU provider has much to do: its own must then sleep between nodes.
    pool = "own" if is_our_export(folder.model) and "cpu_ep" not in options.values() else "onnxruntime"
    return runner_for(folder, create_session(folder.model, {"pool": pool, **options}, sess_options))
