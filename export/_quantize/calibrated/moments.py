"""The second moments of a matrix's inputs. GPTQ calls them the Hessian."""

from collections.abc import Sequence

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep.export._quantize.calibrated.cores import in_parallel

# The three terms of ``Moments.damping``.
_ENTRY_DAMPING = 0.02
_MEDIAN_DAMPING = 0.3  # GPTQ uses the mean, but one massive channel would dominate that
_FEW_TOKENS_DAMPING = 0.5  # with few tokens per column, most correlations are chance


class Moments:
    """The sum of importance * outer(x, x) over the tokens x. It keeps the tokens, and never forms the sum.

    ``pieces`` are matrices whose rows are the tokens, and ``importance`` has a vector for each piece.
    """

    def __init__(self, name: str, pieces: Sequence[Array], importance: Sequence[Array] | None = None) -> None:
        self.pieces = pieces
        self.importance = _default_importance(pieces) if importance is None else importance
        self.tokens = sum(map(len, pieces))
        self.diagonal: Array = np.sum(in_parallel(self._diagonal_of, range(len(pieces))), axis=0)
        if not np.isfinite(self.diagonal).all():
            raise InputError(f"the inputs of '{name}' are not finite on the calibration text")

    def _diagonal_of(self, number: int) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.importance[number] @ np.square(self.pieces[number]))

    def weighted(self, number: int) -> Array:
        """A copy of a piece, in which every token has an importance of 1."""
        return np.asarray(self.pieces[number] * np.sqrt(self.importance[number])[:, None])

    def damping(self, factors: Array | float = 1.0) -> Array:
        """What to add to the diagonal, for inputs that are divided by the factors."""
        diagonal = self.diagonal / np.square(factors)
        median = np.median(diagonal) or diagonal.mean() or 1.0
        share = _ENTRY_DAMPING + _FEW_TOKENS_DAMPING * len(diagonal) / max(self.tokens, 1)
        return np.asarray(share * diagonal + _MEDIAN_DAMPING * median, np.float32)


def _default_importance(pieces: Sequence[Array]) -> list[Array]:
    """Tokens with large inputs count less. Otherwise each sequence's first would drown the rest."""
    squares = in_parallel(lambda x: np.vecdot(x, x), pieces)
    all_squares = np.concatenate(squares)
    median = (np.median(all_squares) if len(all_squares) else 0) or np.float32(1)
    return [np.sqrt(median / np.maximum(of_piece, median)) for of_piece in squares]
