"""Factors the moments of a matrix's inputs, which tells how columns can make up for each other's errors."""

from functools import partial

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep.custom_ops import quant_matmul
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE, Format, pad_last
from catlass_ep.custom_ops._formats.rotated import HADAMARD, ROTATION, rotate
from catlass_ep.export._quantize.calibrated.cores import in_parallel, slices
from catlass_ep.export._quantize.calibrated.kernels import run_op
from catlass_ep.export._quantize.calibrated.moments import Moments

_STRIP = 128  # columns that are factored together
_WIDE_STRIP = 512  # columns whose moments are summed together
_ROWS_AT_ONCE = 512
# Each diagonal entry grows by this share, so that rounding in fp32 cannot make a pivot negative.
_SAFETY = 2e-4


class ErrorFeedback:
    """For inputs that are divided by ``factors``. Of ``fmt`` it only matters whether it is rotated.

    Columns are padded, perhaps rotated, and put in ``order``. The last is then rounded first.
    """

    def __init__(self, moments: Moments, fmt: Format, factors: Array | float = 1.0) -> None:
        self._is_rotated = fmt.is_rotated
        self._factors = factors
        group = ROTATION if fmt.is_rotated else BLOCK_SIZE
        damping = moments.damping(factors)
        damping = np.pad(damping, (0, -len(damping) % group), constant_values=damping.min())
        sizes = in_parallel(partial(self._sizes_of, moments), range(len(moments.pieces)))
        squares, largest = np.swapaxes(sizes, 0, 1)
        self.order = _activation_order(squares.sum(axis=0) + self._diagonal_after_rotation(damping))
        steps = largest.max(axis=0) / np.float32(127)
        hessian = _lower_moments(self._codes(moments, steps), steps[self.order])
        self._add_damping(hessian, damping.reshape(-1, group))
        _cholesky_in_place(hessian)
        pivots = hessian.diagonal().copy()
        in_parallel(partial(_divide_rows, hessian, pivots), slices(0, len(hessian), _ROWS_AT_ONCE))
        # shares[i, j], for i > j, is how much of column i's error column j takes over. The rest is not set.
        self.shares = hessian
        # What a unit error in each column still costs, after other columns have made up for it.
        self.costs = np.square(pivots / pivots.max())

    def arranged_weights(self, rows: Array) -> Array:
        """Smoothed, padded and perhaps rotated, but with the columns not yet in ``order``."""
        return self._arranged(rows * self._factors)

    def _arranged(self, matrix: Array) -> Array:
        return rotate(matrix) if self._is_rotated else pad_last(matrix, BLOCK_SIZE)

    def _inputs_of(self, moments: Moments, piece: int) -> Array:
        x = moments.weighted(piece)
        x *= np.float32(1) / self._factors
        return self._arranged(x)

    def _sizes_of(self, moments: Moments, piece: int) -> tuple[Array, Array]:
        x = self._inputs_of(moments, piece)
        return np.einsum("tk,tk->k", x, x), np.abs(x, out=x).max(axis=0, initial=0)

    def _codes(self, moments: Moments, steps: Array) -> Array:
        """[columns, tokens]. In 8 bits, products are far faster, and the damping hides their error."""
        starts = np.cumsum([0, *map(len, moments.pieces)])
        codes = np.empty((len(steps), moments.tokens), np.int8)
        ratios = 1 / np.where(steps < 1e-30, np.inf, steps)

        def fill(piece: int) -> None:
            x = self._inputs_of(moments, piece)
            x *= ratios
            codes[:, starts[piece] : starts[piece + 1]] = np.rint(x, out=x).astype(np.int8).T[self.order]

        in_parallel(fill, range(len(moments.pieces)))
        return codes

    def _diagonal_after_rotation(self, damping: Array) -> Array:
        return damping.reshape(-1, ROTATION).mean(axis=1).repeat(ROTATION) if self._is_rotated else damping

    def _add_damping(self, hessian: Array, damping: Array) -> None:
        """``damping`` has a row for each group of columns. A rotation spreads it over the group's square."""
        basis = HADAMARD if self._is_rotated else np.eye(BLOCK_SIZE, dtype=np.float32)
        places = np.argsort(self.order).reshape(damping.shape)
        hessian[places[:, :, None], places[:, None, :]] += (basis * damping[:, None, :]) @ basis
        np.fill_diagonal(hessian, hessian.diagonal() * (1 + _SAFETY))


def _activation_order(diagonal: Array) -> Array:
    """The blocks with the largest inputs come last, as do such columns within a block."""
    activity = diagonal.reshape(-1, BLOCK_SIZE)
    blocks = np.argsort(activity.sum(axis=1), kind="stable")
    return np.ravel(blocks[:, None] * BLOCK_SIZE + np.argsort(activity[blocks], kind="stable"))


def _lower_moments(codes: Array, steps: Array) -> Array:
    """x @ x.T for x = codes * steps, from the diagonal down. The sums are exact for 131,071 tokens."""
    size = len(steps)
    hessian = np.zeros((size, size), np.float32)

    def fill_strip(strip: slice) -> None:
        below = slice(strip.start, size)
        operands = (codes[below], codes[strip], steps[below], steps[strip])
        hessian[below, strip] = run_op(
            quant_matmul, *operands, trans_b=1, a_mode="token", b_mode="channel", out_dtype="float32"
        )

    # An expert may have had no token at all.
    if codes.size:
        in_parallel(fill_strip, slices(0, size, _WIDE_STRIP if size > 4 * _WIDE_STRIP else _WIDE_STRIP // 2))
    return hessian


def _cholesky_in_place(matrix: Array) -> None:
    """Overwrites the lower triangle with its factor. NumPy's function would make two copies."""
    for strip in slices(0, len(matrix), _STRIP):
        _take_earlier_columns(matrix, strip, strip)
        corner = np.linalg.cholesky(matrix[strip, strip].astype(np.float64))
        matrix[strip, strip] = corner
        inverse = np.linalg.inv(corner).T.astype(np.float32)
        in_parallel(
            partial(_finish_rows, matrix, strip, inverse), slices(strip.stop, len(matrix), _ROWS_AT_ONCE)
        )


def _take_earlier_columns(matrix: Array, strip: slice, rows: slice) -> None:
    matrix[rows, strip] -= matrix[rows, : strip.start] @ matrix[strip, : strip.start].T


def _finish_rows(matrix: Array, strip: slice, inverse_corner: Array, rows: slice) -> None:
    _take_earlier_columns(matrix, strip, rows)
    matrix[rows, strip] = matrix[rows, strip] @ inverse_corner


def _divide_rows(factor: Array, pivots: Array, rows: slice) -> None:
    factor[rows, : rows.stop] /= pivots[: rows.stop]
