"""What goes into a step, which is one run of the graph, and what comes out of it."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import onnxruntime as ort

from catlass_ep._base.arrays import Array
from catlass_ep._engine.lora import Lora

# In a tree, the parent of a token that follows the tokens before the tree.
ROOT = -1

# A step's results by name (see STEP_OUTPUTS). Each has a row for every token whose outputs were asked for.
StepOutputs = Mapping[str, Array]


class Span(NamedTuple):
    """The tokens that one step adds to one sequence."""

    tokens: Sequence[int]
    end: int  # the sequence's length with these tokens
    pages: Sequence[int]  # where a paged cache holds the sequence
    output_rows: int  # this many of the last tokens get outputs
    final_length: int  # the length that a prefill in chunks will reach
    parents: Sequence[int] | None = None  # for a tree: the index of each token's parent in the span, or ROOT
    positions: Sequence[int] | None = None  # by default, a token's position is its depth in the sequence
    embeddings: Mapping[int, Array] = MappingProxyType({})  # replace the table's, by index in the span
    guesses: int = 0  # this many of the last tokens may be dropped after the step; only they can branch
    adapter: Lora | None = None
    # For the tokens of images, by index in the span: how many later tokens each sees, and its row and column.
    ahead: Mapping[int, int] = MappingProxyType({})
    places: Mapping[int, tuple[int, int]] = MappingProxyType({})

    def depths(self) -> Sequence[int]:
        """For each token, the number of tokens that come before it in its sequence or branch."""
        start = self.end - len(self.tokens)
        if self.parents is None:
            return range(start, self.end)
        depths: list[int] = []
        for parent in self.parents:
            depths.append(start if parent == ROOT else depths[parent] + 1)
        return depths


class PromptImage(NamedTuple):
    """An image whose embeddings are computed only if a step needs them."""

    indices: Sequence[int]  # of its tokens in the prompt
    digest: str
    embeddings: Callable[[str | None, ort.RunOptions], Array]  # takes the request's owner

    @property
    def end(self) -> int:
        return self.indices[-1] + 1


class PromptInputs(NamedTuple):
    """What a prompt brings besides token ids, as an image does."""

    embeddings: Mapping[int, Array] = MappingProxyType({})  # float32 [hidden], by index in the prompt
    positions: Sequence[int] = ()  # one for each token; the answer goes on from the highest
    images: Sequence[PromptImage] = ()
    # As in Span, by index in the prompt.
    ahead: Mapping[int, int] = MappingProxyType({})
    places: Mapping[int, tuple[int, int]] = MappingProxyType({})
