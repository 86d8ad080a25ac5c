"""A runner knows one convention for a decoder's inputs and outputs, and hides it from the engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array, dtype_of
from catlass_ep._base.errors import InputError
from catlass_ep._model import graph_names as names
from catlass_ep._model.folder import ModelFolder, is_our_export
from catlass_ep._model.states import DeclaredState, declared_states
from catlass_ep._provider.options import Options
from catlass_ep._provider.session import create_session, quiet_session_options

# The most tokens in one run of the graph. This bounds the memory for activations.
CHUNK = 512
# A page holds as many tokens as the attention kernels take at a time, so each block is one stream of memory.
PAGE_TOKENS = 128
_MOST_STATE_ELEMENTS = 1 << 30
_CACHE_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int8)": np.int8}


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

    def __init__(self, folder: ModelFolder, session: ort.InferenceSession, placement: Sequence[str]) -> None:
        """``placement`` names the inputs that tell the graph where the tokens belong."""
        self.folder, self.session = folder, session
        self._inputs = {value.name: value for value in session.get_inputs()}
        self._accepted = {*self._inputs, *(value.name for value in session.get_overridable_initializers())}
        outputs = {value.name: value for value in session.get_outputs()}
        self.states = declared_states(folder, session)
        self._slotted = [state.past for state in self.states if state.kind == names.PER_TOKEN]
        self._check_names(placement, set(outputs))
        self.cache_type = np.dtype(
            _CACHE_TYPES[self._inputs[self._slotted[0]].type] if self._slotted else np.float32
        )
        gives_one = outputs[folder.logits_name].shape[1:2] == [1]
        self.gives_every_position = names.LOGITS_START in self._accepted or not gives_one
        self.bytes_for_token = sum(map(math.prod, self.cache_shapes(1, 1))) * self.cache_type.itemsize
        self._long_after = _long_after(folder, session)

    @abstractmethod
    def cache_shapes(self, pages: int, tokens: int) -> list[tuple[int, ...]]:
        """The shape of each per-token state. A contiguous cache counts as one page for each sequence."""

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

    def _only_accepted(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        return {name: array for name, array in feeds.items() if name in self._accepted}

    def _declared_shapes(self) -> list[list[int | str]]:
        return [self._inputs[past].shape for past in self._slotted]

    def _check_names(self, placement: Sequence[str], outputs: set[str]) -> None:
        folder = self.folder
        past, present = ([state[side] for state in self.states] for side in (1, 2))
        needed = {folder.ids_name, *placement, *past}
        if missing := (needed - set(self._inputs)) | ({folder.logits_name, *present} - outputs):
            raise InputError(
                f"genai_config.json names '{min(missing)}', but {folder.model} has no such input or output"
            )
        if extra := set(self._inputs) - needed - {folder.positions_name}:
            raise InputError(
                f"{folder.model} needs an input '{min(extra)}', which genai_config.json does not name"
            )
        for value in (self._inputs[name] for name in self._slotted):
            if value.type not in _CACHE_TYPES:
                raise InputError(
                    f"{folder.model}: '{value.name}' is a {value.type}, but must be fp32, fp16 or int8"
                )
            sizes = value.shape if self.is_paged else value.shape[3:] if "int8" in value.type else []
            if not all(isinstance(size, int) or size in (names.PAGES, names.PAGE_SIZE) for size in sizes):
                raise InputError(
                    f"{folder.model}: '{value.name}' has shape {value.shape}, which leaves its size open"
                )


class ContiguousRunner(Runner):
    """Our default export and onnxruntime-genai's: a mask, and one stretch of cache. It runs one sequence."""

    is_paged = False

    def __init__(self, folder: ModelFolder, session: ort.InferenceSession) -> None:
        super().__init__(folder, session, [folder.mask_name])

    def cache_shapes(self, pages: int, tokens: int) -> list[tuple[int, ...]]:
        # A row of an int8 cache also holds its scales.
        return [
            (
                pages,
                self.folder.kv_heads,
                tokens,
                int(shape[-1]) if self.cache_type == np.int8 else self.folder.head_size,
            )
            for shape in self._declared_shapes()
        ]

    def feeds(self, spans: Sequence[Span]) -> dict[str, Array]:
        ((tokens, end, _, wanted, planned),) = spans
        # genai's graph chooses its rotary table by the mask's width, and counts only the ones as tokens.
        is_widened = self.is_long(planned) and names.PLANNED_LENGTHS not in self._accepted
        mask = np.ones((1, planned if is_widened else end), np.int64)
        mask[:, end:] = 0
        return self._only_accepted(
            {
                self.folder.ids_name: np.array([tokens], np.int64),
                self.folder.mask_name: mask,
                self.folder.positions_name: np.arange(end - len(tokens), end, dtype=np.int64)[None],
                names.LOGITS_START: np.array([-max(wanted, 1)], np.int64),
                names.PLANNED_LENGTHS: np.array([planned], np.int64),
            }
        )


class PagedRunner(Runner):
    """Our export with --paged: several sequences end to end, and a table of each one's pages."""

    is_paged = True

    def __init__(self, folder: ModelFolder, session: ort.InferenceSession) -> None:
        super().__init__(folder, session, [names.BLOCK_TABLE, names.Q_LENS, names.KV_LENS, names.LOGITS_ROWS])

    def cache_shapes(self, pages: int, tokens: int) -> list[tuple[int, ...]]:
        sizes: dict[int | str, int] = {names.PAGES: pages, names.PAGE_SIZE: tokens}
        return [tuple(int(sizes.get(size, size)) for size in shape) for shape in self._declared_shapes()]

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


def open_runner(folder: ModelFolder, options: Options) -> Runner:
    sess_options = quiet_session_options()
    # The mask grows with every step, and onnxruntime would keep a memory pattern for each length.
    sess_options.enable_mem_pattern = False
    # Our threads are faster, unless the CPU provider has much to do: its own must then sleep between nodes.
    pool = "own" if is_our_export(folder.model) and "cpu_ep" not in options.values() else "onnxruntime"
    return runner_for(folder, create_session(folder.model, {"pool": pool, **options}, sess_options))


def _long_after(folder: ModelFolder, session: ort.InferenceSession) -> float:
    """The length past which a model with the rotary scaling ``longrope`` takes other frequencies."""
    if is_our_export(folder.model):
        stored = session.get_modelmeta().custom_metadata_map.get(names.LONG_AFTER, "")
        return int(stored) if stored.isdecimal() else math.inf
    # Imported here, since it loads onnx.
    from catlass_ep._model.genai_graph import rotary_switch

    return rotary_switch(folder.model) or math.inf
