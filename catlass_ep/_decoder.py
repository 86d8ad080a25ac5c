"""A decoder's session, and the cache that it updates in place."""

import contextlib
import itertools
import math
import mmap
from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import onnxruntime as ort

from catlass_ep import _graph_names as names
from catlass_ep._arrays import Array
from catlass_ep._errors import InputError, plain_ort_errors
from catlass_ep._interruptible import run_interruptibly
from catlass_ep._model_folder import ModelFolder, is_our_export
from catlass_ep._session import Options, create_session, quiet_session_options

Logits = npt.NDArray[np.float32]

# Tokens in one run of the graph, which bounds the memory for activations.
CHUNK = 512
# A run of so few tokens ends soon enough for Ctrl-C to wait for it.
_QUICK_TOKENS = 32
# Huge pages make attention faster, but the first token then touches the whole cache.
_HUGE_PAGE_CACHE_BYTES = 256 << 20
# Linux's MAP_NORESERVE, which Python names only from 3.13 on. Most of a long context is never touched.
_NO_RESERVE = 0x4000
_CACHE_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(int8)": np.int8}


def open_decoder_session(folder: ModelFolder, options: Options) -> ort.InferenceSession:
    sess_options = quiet_session_options()
    # The mask grows with every step, and onnxruntime would keep a memory pattern for each length.
    sess_options.enable_mem_pattern = False
    # Our threads are faster, unless the CPU provider has much to do: its own must then sleep between nodes.
    pool = "own" if is_our_export(folder.model) and "cpu_ep" not in options.values() else "onnxruntime"
    return create_session(folder.model, {"pool": pool, **options}, sess_options)


def _long_after(folder: ModelFolder, session: ort.InferenceSession) -> int | None:
    """The length past which a model with the rotary scaling ``longrope`` takes other frequencies."""
    if is_our_export(folder.model):
        stored = session.get_modelmeta().custom_metadata_map.get(names.LONG_AFTER, "")
        return int(stored) if stored.isdecimal() else None
    # Imported here, since it loads onnx.
    from catlass_ep._genai_graph import rotary_switch

    return rotary_switch(folder.model)


class Decoder:
    def __init__(self, folder: ModelFolder, session: ort.InferenceSession) -> None:
        self.folder = folder
        self.session = session
        self._inputs = {value.name: value for value in session.get_inputs()}
        self._accepted = {*self._inputs, *(value.name for value in session.get_overridable_initializers())}
        self.is_paged = names.BLOCK_TABLE in self._inputs
        outputs = {value.name: value for value in session.get_outputs()}
        self._check_names(set(outputs))
        self.cache_type = np.dtype(_CACHE_TYPES[self._inputs[folder.cache_names[0][0]].type])
        self.gives_every_position = names.LOGITS_START in self._accepted or outputs[folder.logits_name].shape[
            1:2
        ] != [1]
        self.bytes_for_token = sum(map(math.prod, self.cache_shapes(1, 1))) * self.cache_type.itemsize
        self.long_after = _long_after(folder, session)

    def is_long(self, length: int) -> bool:
        """When this changes, every position takes other rotary frequencies, so the cache is out of date."""
        return self.long_after is not None and length > self.long_after

    def cache_shapes(self, pages: int, tokens: int) -> list[tuple[int, ...]]:
        """A contiguous cache is like one page for each sequence."""
        declared = [self._inputs[past].shape for past, _ in self.folder.cache_names]
        if self.is_paged:
            return [
                tuple({names.PAGES: pages, names.PAGE_SIZE: tokens}.get(size, size) for size in shape)
                for shape in declared
            ]
        last = declared[0][-1] if self.cache_type == np.int8 else self.folder.head_size
        return [(pages, self.folder.kv_heads, tokens, last)] * len(declared)

    def accepts(self, name: str) -> bool:
        return name in self._accepted

    def only_accepted(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        return {name: array for name, array in feeds.items() if name in self._accepted}

    def _check_names(self, outputs: set[str]) -> None:
        folder = self.folder
        past, present = zip(*folder.cache_names, strict=True)
        placement = [names.BLOCK_TABLE, names.Q_LENS, names.KV_LENS, names.LOGITS_ROWS]
        needed = {folder.ids_name, *(placement if self.is_paged else [folder.mask_name]), *past}
        missing = (needed - set(self._inputs)) | ({folder.logits_name, *present} - outputs)
        if missing:
            raise InputError(
                f"genai_config.json names '{min(missing)}', but {folder.model} has no such input or output"
            )
        if extra := set(self._inputs) - needed - {folder.positions_name}:
            raise InputError(
                f"{folder.model} needs an input '{min(extra)}', which genai_config.json does not name"
            )
        for value in (self._inputs[name] for name in past):
            if value.type not in _CACHE_TYPES:
                raise InputError(
                    f"{folder.model}: '{value.name}' is a {value.type}, but must be fp32, fp16 or int8"
                )
            sizes = value.shape if self.is_paged else value.shape[3:] if "int8" in value.type else []
            if not all(isinstance(size, int) or size in (names.PAGES, names.PAGE_SIZE) for size in sizes):
                raise InputError(
                    f"{folder.model}: '{value.name}' has shape {value.shape}, which leaves its size open"
                )


class BoundCache:
    """Memory that serves as each past input and its present output."""

    def __init__(self, decoder: Decoder, pages: int, tokens: int) -> None:
        self._decoder = decoder
        self._binding = decoder.session.io_binding()
        shapes = decoder.cache_shapes(pages, tokens)
        ends = list(itertools.accumulate(map(math.prod, shapes)))
        self._memory = _untouched(ends[-1] * decoder.cache_type.itemsize).view(decoder.cache_type)
        arrays = np.split(self._memory, ends[:-1])
        for (past, present), array, shape in zip(decoder.folder.cache_names, arrays, shapes, strict=True):
            value = ort.OrtValue.ortvalue_from_numpy(array.reshape(shape))
            self._binding.bind_ortvalue_input(past, value)
            self._binding.bind_ortvalue_output(present, value)

    def run(self, feeds: Mapping[str, Array]) -> Logits:
        """Returns [positions, vocabulary]."""
        binding, folder = self._binding, self._decoder.folder
        with plain_ort_errors(str(folder.model)):
            for name, array in feeds.items():
                binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
            binding.bind_output(folder.logits_name)
            if feeds[folder.ids_name].size > _QUICK_TOKENS:
                run_interruptibly(self._decoder.session, binding)
            else:
                self._decoder.session.run_with_iobinding(binding)
        # Outputs come in the order of their first binding, so the logits follow the cache.
        logits = binding.get_outputs_as_ortvaluevector()[len(folder.cache_names)].numpy()
        if logits.shape[-1] != folder.vocabulary:
            raise InputError(
                f"{folder.model} gives {logits.shape[-1]} logits, but its vocab_size is {folder.vocabulary}"
            )
        return np.array(logits.reshape(-1, folder.vocabulary), np.float32)


def _untouched(size: int) -> npt.NDArray[np.uint8]:
    """Zeros that take memory only as they are written, unless they are few enough for huge pages."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError):
        raise InputError(
            f"there is no room for a cache of {size / 1e9:.1f} GB; ask for fewer tokens"
        ) from None
    if size <= _HUGE_PAGE_CACHE_BYTES:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
