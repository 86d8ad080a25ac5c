"""Runs a model's vision graph, which turns an image into the embeddings of its tokens."""

import os
import threading
from collections import OrderedDict
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime as ort
from pydantic import Json

from catlass_ep._base.arrays import Array
from catlass_ep._base.data_hash import check_data_hash, file_hash
from catlass_ep._base.errors import InputError, plain_ort_errors
from catlass_ep._base.validation import checked
from catlass_ep._engine.runners import Runner
from catlass_ep._model.folder import VISION_GRAPH
from catlass_ep._model.graph_names import IMAGE_SETTINGS, PATCHES, PLACES
from catlass_ep._model.images.settings import ImageSettings
from catlass_ep._provider.options import Options
from catlass_ep._provider.session import open_session, quiet_session_options

if TYPE_CHECKING:
    from catlass_ep._model.images.pictures import Picture

_KEPT_BYTES = 256 << 20
# onnxruntime keeps the memory of a run for the next. After a larger image, that would be gigabytes.
_USUAL_PIXELS = 1 << 21


class Vision:
    """It runs on its callers' threads, beside the engine's steps, and takes one image at a time."""

    def __init__(self, runner: Runner, settings: ImageSettings) -> None:
        self.settings = settings
        self.graph = runner.folder.path / VISION_GRAPH
        self.session: ort.InferenceSession | None = None  # until the first image
        self._options: Options = runner.options
        # By process, since a forked child may inherit a lock that is held.
        self._locks: dict[int, threading.Lock] = {}
        # By owner and digest. The least recently used comes first.
        self._kept: OrderedDict[tuple[str | None, str], Array] = OrderedDict()

    def embeddings(self, picture: "Picture", owner: str | None, options: ort.RunOptions) -> Array:
        """[tokens, hidden]. Only one owner's requests share the result, or time would tell who sent what."""
        key = (owner, picture.digest)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            rows = self._kept.pop(key) if key in self._kept else self._computed(picture, options)
            if owner is not None:
                self._kept[key] = rows
            while len(self._kept) > 1 and sum(kept.nbytes for kept in self._kept.values()) > _KEPT_BYTES:
                self._kept.popitem(last=False)
            return rows

    def _computed(self, picture: "Picture", options: ort.RunOptions) -> Array:
        self.session = self.session or self._open()
        pixels = self.settings.pixels
        rows = []
        for view in pixels.views(picture.decoded()):
            if view.width * view.height > _USUAL_PIXELS:
                options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
            feeds = dict(zip((PATCHES, PLACES), pixels.patches_of(view), strict=True))
            with plain_ort_errors(f"{self.graph}, for {picture.name}"):
                rows.append(self.session.run(None, feeds, options)[0])
        return np.concatenate(rows)

    def _open(self) -> ort.InferenceSession:
        if not self.graph.is_file() or file_hash(self.graph) != self.settings.graph_hash:
            raise InputError(
                f"{self.graph} is missing, or is not the one that was exported with the open model; "
                "open the model again, or export it again"
            )
        sess_options = quiet_session_options()
        # Images differ in size, and onnxruntime would keep a memory pattern for each.
        sess_options.enable_mem_pattern = False
        # The rules were checked for both graphs as the decoder opened.
        session = open_session(self.graph, self._options, sess_options)
        check_data_hash(self.graph, session.get_modelmeta().custom_metadata_map)
        return session


def vision_of(runner: Runner) -> Vision | None:
    """None for a model that cannot see."""
    text = runner.session.get_modelmeta().custom_metadata_map.get(IMAGE_SETTINGS)
    if text is None:
        return None
    return Vision(runner, checked(Json[ImageSettings], text, IMAGE_SETTINGS, str(runner.folder.model)))
