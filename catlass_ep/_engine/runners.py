"""A runner knows one convention for a decoder's inputs and outputs, and hides it from the engine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array, dtype_of
from catlass_ep._base.errors import InputError
from catlass_ep._engine.bindings import Binding, Feed
from catlass_ep._engine.embedding import Embedding
from catlass_ep._engine.step import ROOT, Span
from catlass_ep._model import graph_names as names
from catlass_ep._model.folder import ModelFolder, has_our_ops
from catlass_ep._model.states import DeclaredState, read_carried
from catlass_ep._provider.options import Options
from catlass_ep._provider.session import (
    configured_option,
    create_session,
    is_on_cpu,
    node_records,
    quiet_session_options,
    step_plan,
)

# The most tokens in one run of the graph. This bounds the memory for activations.
CHUNK = 512
# A page holds as many tokens as the attention kernels take at a time, so each block is one stream of memory.
PAGE_TOKENS = 128
_MAX_STATE_ELEMENTS = 1 << 30
_CACHE_TYPES = ("float32", "float16", "int8", "uint8")
_NO_PLACES = np.zeros((0, 2), np.int64)

# Makes a binding that keeps a pool of this many pages on a device, and runs the whole graph there.
DeviceBinder = Callable[[int], Binding]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Runner(ABC):
    is_paged: bool
    device_binder: DeviceBinder | None = None
    options: Options = MappingProxyType({})  # those of the session, if open_runner has made it
    takes_only_ids = False  # a device or a user's kernel runs attention, and need not know trees or positions

    def __init__(self, folder: ModelFolder, session: ort.InferenceSession) -> None:
        self.folder = folder
        self.session = session
        self._inputs = {value.name: value for value in session.get_inputs()}
        values = [*self._inputs.values(), *session.get_overridable_initializers()]
        self._types = {value.name: dtype_of(value.type) for value in values}
        self.input_shapes = {value.name: value.shape for value in values}
        self.states, self._long_after = read_carried(folder, session)
        outputs = {value.name: value for value in session.get_outputs()}
        self._check_names(set(outputs))
        per_token = [state for state in self.states if state.kind == names.PER_TOKEN]
        self.bytes_per_token = sum(
            math.prod(self.cache_shape(state, 1, 1)) * self.cache_type(state).itemsize for state in per_token
        )
        self.bytes_per_sequence = sum(
            4 * math.prod(size for size in self._inputs[state.past].shape if isinstance(size, int))
            for state in self.states
            if state not in per_token
        )
        self.saves_guesses = names.GUESS_COUNTS in self._types
        # Otherwise a wrong guess sends recurrent states back to a snapshot, and tokens are computed again.
        self.guesses_cheaply = self.saves_guesses or not self.bytes_per_sequence
        self.is_ours = has_our_ops(folder.model)
        self.has_run = False
        # The width of each output that a step can give.
        self.output_widths = {names.LOGITS: folder.vocabulary}
        if self.is_paged:
            self.output_widths |= {n: outputs[n].shape[-1] for n in names.STEP_OUTPUTS[1:] if n in outputs}
        gives_last_position_only = outputs[folder.logits_name].shape[1:2] == [1]
        self.gives_every_position = names.LOGITS_START in self._types or not gives_last_position_only
        # In optimum's merged graphs, the branch that reads the cache was traced for a single new token.
        self.extends_by_one = names.CACHE_BRANCH in self._types
        self.can_check_guesses = self.gives_every_position and not self.extends_by_one
        self._suits_plans = not why_no_plan(session)

    @property
    def may_plan(self) -> bool:
        """Whether a step plan may run the graph. The first run is onnxruntime's, which checks the types."""
        return self._suits_plans and self.has_run

    def takes(self, name: str) -> bool:
        """Whether steps may use this optional input."""
        return self.is_paged and name in self._types and not self.takes_only_ids

    @abstractmethod
    def _known_inputs(self) -> tuple[list[str], list[str]]:
        """The inputs that the graph must have, and those that it may have, besides its states."""

    @abstractmethod
    def _cache_dims(self, state: DeclaredState, pages: int, tokens: int) -> Sequence[int | str]: ...

    def cache_shape(self, state: DeclaredState, pages: int, tokens: int) -> tuple[int, ...]:
        """The shape of a per-token state. A contiguous cache counts as one page for each sequence."""
        value = self._inputs[state.past]
        sizes = self._cache_dims(state, pages, tokens)
        if not all(isinstance(size, int) for size in sizes) or len(sizes) != 4:
            raise InputError(
                f"{self.folder.model}: '{value.name}' has shape {value.shape}, which leaves its size open"
            )
        return tuple(map(int, sizes))

    def cache_type(self, state: DeclaredState) -> np.dtype[Any]:
        dtype = self._types[state.past]
        if dtype is None or dtype.name not in _CACHE_TYPES:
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
        if not all(isinstance(size, int) for size in shape) or math.prod(shape) > _MAX_STATE_ELEMENTS:
            raise InputError(
                f"{self.folder.model}: '{value.name}' has shape {value.shape}, but needs a batch axis and "
                f"then fixed sizes, of at most {_MAX_STATE_ELEMENTS:,} elements"
            )
        return np.zeros(shape, dtype_of(value.type))

    def has_long_rope(self, length: int) -> bool:
        """Whether ``longrope`` uses its long frequencies. When this changes, the cache is out of date."""
        return length > self._long_after

    def chunk(self, cached: int, max_tokens: int) -> int:
        """How many tokens one step may add to ``cached`` tokens."""
        if self.extends_by_one:
            return 1 if cached else self.folder.context
        return max_tokens

    def _only_accepted(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        types = self._types
        return {name: array.astype(types[name], copy=False) for name, array in feeds.items() if name in types}

    def _check_names(self, outputs: set[str]) -> None:
        folder = self.folder
        needed, optional = self._known_inputs()
        past = {state.past for state in self.states}
        present = {state.present for state in self.states}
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
    """Our model.onnx and third-party graphs: a mask, and a contiguous cache. A step has one sequence."""

    is_paged = False

    def __init__(self, folder: ModelFolder, session: ort.InferenceSession) -> None:
        takes_ids = {value.name for value in session.get_inputs()}.isdisjoint(["inputs_embeds"])
        self._embedding = (
            None if takes_ids or not folder.embedding else Embedding(folder.embedding, folder.ids_name)
        )
        super().__init__(folder, session)
        # A model that also sees images has a position for each of three axes. In a text they are the same.
        positions = self._inputs.get(folder.positions_name)
        self._position_axes = (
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
        if self._embedding:
            return [], [*optional, *self._embedding.outputs]
        return [folder.ids_name], optional

    def _cache_dims(self, state: DeclaredState, pages: int, tokens: int) -> Sequence[int | str]:
        declared = self._inputs[state.past].shape
        if len(declared) != 4:
            return declared  # type: ignore[no-any-return]
        # uint8 holds two codes in a byte.
        codes_in_element = 2 if self.cache_type(state) == np.uint8 else 1
        heads = declared[1] if isinstance(declared[1], int) else self.folder.kv_heads
        size = declared[3] if isinstance(declared[3], int) else self.folder.head_size // codes_in_element
        return [pages, heads, tokens, size]

    def feeds(self, spans: Sequence[Span]) -> dict[str, Array]:
        (span,) = spans
        # genai's graph chooses its rotary table by the mask's width, and counts only the ones as tokens.
        is_widened = self.has_long_rope(span.final_length) and names.PLANNED_LENGTHS not in self._types
        mask = np.ones((1, span.final_length if is_widened else span.end), np.int64)
        mask[:, span.end :] = 0
        ids = np.array([span.tokens], np.int64)
        positions = np.array([span.depths()], np.int64)
        return self.padded_feeds(ids, mask, positions, max(span.output_rows, 1), span.final_length)

    def padded_feeds(
        self, ids: Array, mask: Array, positions: Array, output_rows: int, final_length: int
    ) -> dict[str, Array]:
        """The inputs of a padded batch, whose last ``output_rows`` positions get logits."""
        folder = self.folder
        feeds = {
            folder.ids_name: ids,
            folder.mask_name: mask,
            folder.positions_name: np.tile(positions, (*self._position_axes, 1, 1)),
            names.LOGITS_START: np.array([-output_rows]),
            names.LOGITS_TO_KEEP: np.array(output_rows),
            names.PLANNED_LENGTHS: np.array([final_length]),
            names.CACHE_BRANCH: np.array([mask.shape[1] > ids.shape[1]]),
        }
        return self._only_accepted(feeds | self._embedding(ids) if self._embedding else feeds)


class PagedRunner(Runner):
    """Our paged graph: several sequences end to end, and a table of each one's pages."""

    is_paged = True

    @cached_property
    def feed_types(self) -> dict[str, np.dtype[Any]]:
        """The type of each of ``listed_feeds`` that the graph takes."""
        any_step = self.listed_feeds([Span([0], 1, [0], 0, 1)])
        return {name: np.dtype(self._types[name]) for name in any_step if name in self._types}

    @cached_property
    def _no_embeddings(self) -> tuple[Array, Array]:
        width = self.output_widths.get(names.TOKEN_EMBEDDINGS, 1)
        return np.zeros((0, 1), np.int64), np.zeros((0, width), np.float32)

    def _known_inputs(self) -> tuple[list[str], list[str]]:
        placement = [names.BLOCK_TABLE, names.Q_LENS, names.KV_LENS, names.LOGITS_ROWS]
        return [self.folder.ids_name, *placement], [names.POSITIONS, names.GIVEN_EMBEDDINGS]

    def _cache_dims(self, state: DeclaredState, pages: int, tokens: int) -> Sequence[int | str]:
        sizes: dict[int | str, int] = {names.PAGES: pages, names.PAGE_SIZE: tokens}
        return [sizes.get(size, size) for size in self._inputs[state.past].shape]

    def feeds(self, spans: Sequence[Span]) -> dict[str, Array]:
        listed = self.listed_feeds(spans)
        return {name: np.asarray(listed[name], dtype) for name, dtype in self.feed_types.items()}

    def listed_feeds(self, spans: Collection[Span]) -> dict[str, Feed]:
        """Every input that a paged graph may have, but the cache. Those that no span needs are empty."""
        # A graph with learned positions needs them. Rotary ones follow from the lengths and the parents.
        has_positions = names.POSITIONS in self._inputs
        has_tree = False
        most_pages = 0
        for span in spans:
            has_positions |= bool(span.positions)
            has_tree |= bool(span.parents)
            most_pages = max(most_pages, len(span.pages))
        ids: list[int] = []
        positions: list[int] = []
        parents: list[int] = []
        output_rows: list[int] = []
        table = []
        new_lengths = []
        lengths = []
        final_lengths = []
        embeddings: dict[int, Array] = {}
        ahead: dict[int, int] = {}
        places: dict[int, tuple[int, int]] = {}
        for span in spans:
            if span.embeddings:
                embeddings |= {len(ids) + index: row for index, row in span.embeddings.items()}
                ahead |= {len(ids) + index: count for index, count in span.ahead.items()}
                places |= {len(ids) + index: place for index, place in span.places.items()}
            ids += span.tokens
            if has_positions:
                positions += span.positions or span.depths()
            if has_tree:
                parents += span.parents or range(ROOT, len(span.tokens) - 1)
            output_rows += range(len(ids) - span.output_rows, len(ids))
            table.append([*span.pages, *[0] * (most_pages - len(span.pages))])
            new_lengths.append(len(span.tokens))
            lengths.append(span.end)
            final_lengths.append(span.final_length)
        embedding_rows, given_embeddings = self._no_embeddings
        if embeddings:
            embedding_rows = np.array([[row] for row in embeddings], np.int64)
            given_embeddings = np.array(list(embeddings.values()), np.float32)
        return {
            self.folder.ids_name: ids,
            names.POSITIONS: positions,
            names.PARENTS: parents,
            names.LOGITS_ROWS: output_rows,
            names.BLOCK_TABLE: table,
            names.Q_LENS: new_lengths,
            names.KV_LENS: lengths,
            names.PLANNED_LENGTHS: final_lengths,
            names.EMBEDDING_ROWS: embedding_rows,
            names.GIVEN_EMBEDDINGS: given_embeddings,
            names.AHEAD: [ahead.get(index, 0) for index in range(len(ids))] if ahead else [],
            names.PLACES: [[*places.get(index, (0, 0))] for index in range(len(ids))]
            if places
            else _NO_PLACES,
        }


def has_pages(session: ort.InferenceSession) -> bool:
    return any(value.name == names.BLOCK_TABLE for value in session.get_inputs())


def why_no_plan(session: ort.InferenceSession) -> str:
    """Why decode steps cannot run as a step plan, or an empty string if they can."""
    options = session.get_session_options()
    outputs = session.get_outputs()
    if not has_pages(session):
        return f"a plan needs a paged graph, but this one has no input {names.BLOCK_TABLE}"
    if not is_on_cpu(session):
        return "a plan needs backend=cpu"
    if configured_option(options, "pool") != "own":
        return "a plan needs pool=own, which is the default only for our exports, and without cpu_ep rules"
    if outputs[0].type != "tensor(float)":
        return f"'{outputs[0].name}' is a {outputs[0].type}, but must be fp32"
    if len(outputs[0].shape) > 2:
        return f"'{outputs[0].name}' has shape {outputs[0].shape}, but must be [rows, vocabulary]"
    inputs = [*session.get_inputs(), *session.get_overridable_initializers()]
    try:
        step_plan(session, [value.name for value in inputs], [value.name for value in outputs])
    except ValueError as reason:
        return str(reason)
    return ""


def with_default_pool(model: Path, options: Options) -> Options:
    # Our thread pool is faster, unless the CPU provider runs many nodes: two pools would then compete.
    pool = "own" if has_our_ops(model) and "cpu_ep" not in options.values() else "onnxruntime"
    return {"pool": pool, **options}


def runner_for(folder: ModelFolder, session: ort.InferenceSession) -> Runner:
    return PagedRunner(folder, session) if has_pages(session) else ContiguousRunner(folder, session)


def open_runner(
    folder: ModelFolder, options: Options, sess_options: ort.SessionOptions | None = None
) -> Runner:
    sess_options = sess_options or quiet_session_options()
    # The mask grows with every step, and onnxruntime would keep a memory pattern for each length.
    sess_options.enable_mem_pattern = False
    options = with_default_pool(folder.model, options)
    runner = runner_for(folder, create_session(folder.model, options, sess_options))
    runner.options = options
    computes = {node.compute for node in node_records(runner.session) if "Attention" in node.op_type}
    runner.takes_only_ids = not computes.isdisjoint(["user", "fp16", "bf16"])
    return runner
