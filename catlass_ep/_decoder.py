"""Runs a decoder's graph step by step, on a cache that it updates in place."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnxruntime as ort

from catlass_ep._arrays import Array
from catlass_ep._errors import InputError, plain_ort_errors
from catlass_ep._model_folder import ModelFolder
from catlass_ep._session import Options, create_session, quiet_session_options

Logits = npt.NDArray[np.float32]

# Tokens in one run of the graph, which bounds the memory for activations.
_CHUNK = 512
# Huge pages make attention faster, but the first token then touches the whole cache.
_HUGE_PAGE_CACHE_BYTES = 256 << 20
_LOGITS_START = "logits_start"
_FLOAT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def open_decoder_session(folder: ModelFolder, options: Options) -> ort.InferenceSession:
    sess_options = quiet_session_options()
    # The mask grows with every step, and onnxruntime would keep a memory pattern for each length.
    sess_options.enable_mem_pattern = False
    return create_session(folder.model, options, sess_options)


class Decoder:
    def __init__(self, folder: ModelFolder, session: ort.InferenceSession) -> None:
        self.folder = folder
        self.session = session
        self.input_types = {value.name: value.type for value in self.session.get_inputs()}
        self.selects_logits = any(
            v.name == _LOGITS_START for v in self.session.get_overridable_initializers()
        )
        outputs = {value.name: value for value in self.session.get_outputs()}
        self._check_names(set(outputs))
        self.cache_type = _FLOAT_TYPES[self.input_types[folder.cache_names[0][0]]]
        self.last_logits_only = outputs[folder.logits_name].shape[1:2] == [1]

    def step_feeds(self, tokens: Sequence[int], mask: Array, every_position: bool) -> dict[str, Array]:
        """All inputs but the cache. The mask covers the past and these tokens."""
        folder, end = self.folder, mask.shape[1]
        feeds = {folder.ids_name: np.array([tokens], np.int64), folder.mask_name: mask}
        if folder.positions_name in self.input_types:
            feeds[folder.positions_name] = np.arange(end - len(tokens), end, dtype=np.int64)[None]
        if self.selects_logits:
            feeds[_LOGITS_START] = np.array([0 if every_position else -1], np.int64)
        return feeds

    def _check_names(self, outputs: set[str]) -> None:
        folder = self.folder
        past, present = zip(*folder.cache_names, strict=True)
        needed = {folder.ids_name, folder.mask_name, *past}
        missing = (needed - set(self.input_types)) | ({folder.logits_name, *present} - outputs)
        if missing:
            raise InputError(
                f"genai_config.json names '{min(missing)}', but {folder.model} has no such input or output"
            )
        if extra := set(self.input_types) - needed - {folder.positions_name}:
            raise InputError(
                f"{folder.model} needs an input '{min(extra)}', which genai_config.json does not name"
            )
        for name in past:
            if self.input_types[name] not in _FLOAT_TYPES:
                raise InputError(
                    f"{folder.model}: '{name}' is a {self.input_types[name]}, but must be fp32 or fp16"
                )


class Context:
    """One sequence, with room for ``room`` tokens."""

    def __init__(self, decoder: Decoder, room: int) -> None:
        self._decoder = decoder
        self._length = 0
        self._mask = np.ones((1, room), np.int64)
        self._binding = decoder.session.io_binding()
        folder = decoder.folder
        shape = (len(folder.cache_names), 1, folder.kv_heads, room, folder.head_size)
        self._cache = _untouched(shape, decoder.cache_type)
        for (past, present), array in zip(folder.cache_names, self._cache, strict=True):
            value = ort.OrtValue.ortvalue_from_numpy(array)
            self._binding.bind_ortvalue_input(past, value)
            self._binding.bind_ortvalue_output(present, value)

    def clear(self) -> None:
        self._length = 0

    def last_logits(self, tokens: Sequence[int]) -> Logits:
        """Appends the tokens, and returns the logits that follow the last."""
        for first in range(0, len(tokens), _CHUNK):
            logits = self._step(tokens[first : first + _CHUNK], every_position=False)
        last: Logits = logits[-1]
        return last

    def all_logits(self, tokens: Sequence[int]) -> Logits:
        decoder = self._decoder
        chunk = 1 if decoder.last_logits_only and not decoder.selects_logits else _CHUNK
        logits = np.empty((len(tokens), decoder.folder.vocabulary), np.float32)
        for first in range(0, len(tokens), chunk):
            logits[first : first + chunk] = self._step(tokens[first : first + chunk], every_position=True)
        return logits

    def _step(self, tokens: Sequence[int], every_position: bool) -> Logits:
        decoder, folder, binding = self._decoder, self._decoder.folder, self._binding
        end = self._length + len(tokens)
        feeds = decoder.step_feeds(tokens, self._mask[:, :end], every_position)
        with plain_ort_errors(str(folder.model)):
            for name, array in feeds.items():
                binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
            binding.bind_output(folder.logits_name)
            decoder.session.run_with_iobinding(binding)
        self._length = end
        # Outputs come in the order of their first binding, so the logits follow the cache.
        logits = binding.get_outputs_as_ortvaluevector()[len(self._cache)].numpy()
        if logits.shape[-1] != folder.vocabulary:
            raise InputError(
                f"{folder.model} gives {logits.shape[-1]} logits, but its vocab_size is {folder.vocabulary}"
            )
        return np.array(logits[0], np.float32)


def _untouched(shape: tuple[int, ...], dtype: Any) -> npt.NDArray[Any]:
    """Zeros that take memory only as they are written, unless they are few enough for huge pages."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if size <= _HUGE_PAGE_CACHE_BYTES:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
