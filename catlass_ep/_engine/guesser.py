"""A model's guesser, which csrc/guessing/ runs."""

from collections.abc import Mapping

from catlass_ep import _native
from catlass_ep._base.arrays import Array
from catlass_ep._engine.runners import Runner
from catlass_ep._model.folder import GUESSER_FILE
from catlass_ep._model.graph_names import HIDDEN_STATES
from catlass_ep._model.guesser_file import read_guesser, unusable
from catlass_ep._provider.options import Options

_HEAD_TENSOR = "head.tokens"
# One sequence's tokens, indexed for copying. A guesser brings it up to date with each guess.
History = _native.History


class Guesser(_native.Guesser):
    """With no tensors, it only copies."""

    def __init__(self, tensors: Mapping[str, Array], model: Runner, options: Options) -> None:
        self.has_head = _HEAD_TENSOR in tensors
        hidden_size = model.output_widths.get(HIDDEN_STATES, 0)
        kernel_options = {key: str(options[key]) for key in ("threads", "isa") if key in options}
        super().__init__(dict(tensors), model.folder.vocabulary, hidden_size, kernel_options)


def open_guesser(model: Runner, options: Options) -> Guesser | None:
    """The guesser in the model's folder, if there is one that this graph can feed."""
    path = model.folder.path / GUESSER_FILE
    if not model.is_ours or not path.is_file():
        return None
    tensors = read_guesser(path, model.folder.vocabulary)
    if _HEAD_TENSOR in tensors and HIDDEN_STATES not in model.output_widths:
        return None
    try:
        return Guesser(tensors, model, options)
    except ValueError as error:
        raise unusable(path, error) from None
