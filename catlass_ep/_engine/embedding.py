"""The separate embedding graph of genai's multimodal folders, which turns token ids into embeddings."""

from pathlib import Path

import numpy as np
import onnxruntime as ort

from catlass_ep._base.arrays import Array, dtype_of, run_session
from catlass_ep._base.errors import plain_ort_errors
from catlass_ep._provider.session import quiet_session_options


class Embedding:
    def __init__(self, model: Path, ids_name: str) -> None:
        sess_options = quiet_session_options()
        # A second pool of threads would take the decoder's cores.
        sess_options.intra_op_num_threads = 1
        self._model = model
        self._ids_name = ids_name
        with plain_ort_errors(str(model)):
            self._session = ort.InferenceSession(model, sess_options, ["CPUExecutionProvider"])
        self.outputs = {value.name for value in self._session.get_outputs()}
        # The other inputs take the features of images and sounds, of which a text has none.
        self._empty = {
            value.name: np.zeros(
                [size if isinstance(size, int) else 0 for size in value.shape], dtype_of(value.type)
            )
            for value in self._session.get_inputs()
        }

    def __call__(self, ids: Array) -> dict[str, Array]:
        ids = ids.astype(self._empty.get(self._ids_name, ids).dtype)
        with plain_ort_errors(str(self._model)):
            return run_session(self._session, self._empty | {self._ids_name: ids})
