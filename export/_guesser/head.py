"""Learns the head, a small recurrent network that csrc/guessing/head.h describes.

With so little text, it must start from what the model knows. A linear regression predicts the model's next
hidden state, and the rows of the model's output layer score that. The head begins as the strongest
directions of this map, and gradient descent then trains it on the model's own probabilities.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep.export._guesser.adam import Adam
from catlass_ep.export._guesser.transcript import Transcript

_MAX_REGRESSION_ROWS = 1 << 16
_REGRESSION_CHUNK = 4096
# What the regression and the whitening add to the diagonal: in rows, and as a share of the variance.
_RIDGE = 600
_WHITENING_FLOOR = 0.1
_TARGET_TEMPERATURE = 0.9
# The weight of the loss that keeps a state like the model's own, beside that of the probabilities.
_STATE_LOSS = 20.0
BATCH = 256
_RATES = {
    "input": 8e-4,
    "input_bias": 8e-3,
    "down": 8e-4,
    "embeddings": 3e-2,
    "output": 4e-3,
    "output_bias": 2e-2,
}


class HeadShape(NamedTuple):
    state: int
    embedding: int
    width: int  # of the hidden layer


class HeadTrainer:
    """``vocabulary`` lists the tokens that the head knows, and ``output_rows`` the model's row of each."""

    def __init__(self, text: Transcript, vocabulary: Array, output_rows: Array, shape: HeadShape) -> None:
        self._text = text
        self._shape = shape
        self._random = np.random.default_rng(0)
        self._places = text.places_followed_by(2)
        self._token_rows = _rows_of(text.tokens, vocabulary)
        best_rows = _rows_of(text.best_tokens, vocabulary)
        self._targets = np.where(best_rows < len(vocabulary), text.probabilities(_TARGET_TEMPERATURE), 0)
        self._target_rows = best_rows % len(vocabulary)
        sample = self._random.permutation(self._places)[:_MAX_REGRESSION_ROWS]
        hidden_states = text.hidden_states(sample[: 4 * _REGRESSION_CHUNK])
        self._mean = hidden_states.mean(axis=0)
        self._deviations = hidden_states.std(axis=0) + np.float32(1e-6)
        self._whitening = (
            _whitening((hidden_states - self._mean) / self._deviations) / self._deviations[:, None]
        )
        centred_rows = output_rows - output_rows.mean(axis=0)
        # The last row is for the tokens that the head does not know.
        embeddings = np.vstack([_principal_parts(centred_rows, shape.embedding), np.zeros(shape.embedding)])
        self._parameters = {"embeddings": embeddings.astype(np.float32)}
        self._start_from_regression(sample, centred_rows)

    def _inputs(self, whitened: Array, places: Array) -> Array:
        return np.hstack([whitened, self._parameters["embeddings"][self._token_rows[places]]])

    def _whitened(self, places: Array) -> Array:
        return np.asarray((self._text.hidden_states(places) - self._mean) @ self._whitening)

    def _start_from_regression(self, sample: Array, output_rows: Array) -> None:
        state, embedding, width = self._shape
        inputs = len(self._mean) + embedding
        moments = _RIDGE * np.eye(inputs, dtype=np.float32)
        products = np.zeros((inputs, len(self._mean)), np.float32)
        for start in range(0, len(sample), _REGRESSION_CHUNK):
            places = sample[start : start + _REGRESSION_CHUNK]
            x = self._inputs(self._whitened(places), places)
            moments += x.T @ x
            products += x.T @ (self._text.hidden_states(places + 1) - self._mean)
        regression = np.linalg.solve(moments, products)
        # The state holds the directions in which the predictions vary most, each scaled like its element.
        scales = self._deviations
        predicted = products.T @ regression / np.outer(scales, scales) / len(sample)
        variances, directions = (part[..., -state:] for part in np.linalg.eigh(predicted))
        sizes = np.maximum(variances, 1e-6) ** 0.25
        self._to_state = directions / scales[:, None] / sizes
        from_state = (directions * scales[:, None] * sizes).T
        self._state_weights = 2 * _STATE_LOSS / len(scales) * sizes**2
        self._state_to_input = from_state @ self._whitening
        hidden_layer = self._random.standard_normal((inputs, width), np.float32) / np.float32(inputs**0.5)
        self._parameters |= {
            "input": np.hstack([regression @ self._to_state, hidden_layer]),
            "input_bias": np.zeros(state + width, np.float32),
            "down": np.zeros((width, state), np.float32),
            "output": output_rows @ from_state.T,
            "output_bias": output_rows @ self._mean,
        }

    def train(self, progresses: Iterable[float]) -> None:
        """Takes one step for each item, which is the share of the training that lies before it."""
        optimizer = Adam(self._parameters, _RATES)
        waiting = self._places[:0]
        for progress in progresses:
            if len(waiting) < BATCH:
                waiting = self._random.permutation(self._places)
            optimizer.step(self._gradients(waiting[:BATCH]), progress)
            waiting = waiting[BATCH:]

    def _forward(self, x: Array) -> tuple[Array, Array]:
        """The hidden layer and the next state."""
        parameters = self._parameters
        direct, hidden = np.hsplit(x @ parameters["input"] + parameters["input_bias"], [self._shape.state])
        hidden = np.maximum(hidden, 0)
        return hidden, direct + hidden @ parameters["down"]

    def _gradients(self, places: Array) -> dict[str, Array]:
        parameters = self._parameters
        x = self._inputs(self._whitened(places), places)
        hidden, states = self._forward(x)
        # Half of the rows go a level deeper, from the head's own state, as they do in a tree.
        deeper = places[: len(places) // 2] + 1
        deeper_x = self._inputs(states[: len(deeper)] @ self._state_to_input, deeper)
        x, hidden, states = map(
            np.vstack, zip((x, hidden, states), (deeper_x, *self._forward(deeper_x)), strict=True)
        )
        places = np.concatenate([places, deeper])

        d_logits = self._logit_gradients(states @ parameters["output"].T, places + 1)
        true_states = (self._text.hidden_states(places + 1) - self._mean) @ self._to_state
        d_states = d_logits @ parameters["output"] + self._state_weights * (states - true_states)
        d_input = np.hstack([d_states, np.where(hidden > 0, d_states @ parameters["down"].T, 0)])
        d_embeddings = np.zeros_like(parameters["embeddings"])
        d_embedded = d_input @ parameters["input"][len(self._mean) :].T
        for row, gradient in zip(self._token_rows[places].tolist(), d_embedded, strict=True):
            d_embeddings[row] += gradient
        return {
            "input": x.T @ d_input,
            "input_bias": d_input.sum(axis=0),
            "down": hidden.T @ d_states,
            "embeddings": d_embeddings,
            "output": d_logits.T @ states,
            "output_bias": d_logits.sum(axis=0),
        }

    def _logit_gradients(self, logits: Array, places: Array) -> Array:
        """Of the cross-entropy with the model's probabilities. Works in place, a few rows at a time."""
        for start in range(0, len(logits), 16):
            rows = logits[start : start + 16]
            targets = self._targets[places[start : start + 16]]
            rows += self._parameters["output_bias"]
            rows -= rows.max(axis=1, keepdims=True)
            # The floor keeps out subnormal numbers, which are slow.
            np.exp(np.maximum(rows, -30, out=rows), out=rows)
            rows *= (targets.sum(axis=1, keepdims=True) + 1e-6) / rows.sum(axis=1, keepdims=True)
        np.subtract.at(
            logits, (np.arange(len(places))[:, None], self._target_rows[places]), self._targets[places]
        )
        return logits

    def weights(self) -> dict[str, Array]:
        """In fp32, by their names in a guesser's file. A matrix has a row for each output."""
        parameters = self._parameters
        from_whitened, from_embedding = np.vsplit(parameters["input"], [len(self._mean)])
        scales = 1 / self._deviations
        return {
            "hidden_mean": self._mean,
            "hidden_scales": scales,
            "first": np.vstack([self._whitening @ from_whitened / scales[:, None], from_embedding]).T,
            "later": np.vstack([self._state_to_input @ from_whitened, from_embedding]).T,
            "down": parameters["down"].T,
            **{name: parameters[name] for name in ("input_bias", "embeddings", "output", "output_bias")},
        }


def _rows_of(tokens: Array, vocabulary: Array) -> Array:
    """Each token's index in the vocabulary, or the vocabulary's length if it is not there."""
    rows = np.full(max(tokens.max(), vocabulary.max()) + 1, len(vocabulary))
    rows[vocabulary] = np.arange(len(vocabulary))
    return np.asarray(rows[tokens])


def _whitening(standard: Array) -> Array:
    """A matrix that makes the rows' elements nearly uncorrelated, which speeds training up."""
    floor = _WHITENING_FLOOR * np.eye(standard.shape[1], dtype=np.float32)
    return np.linalg.inv(np.linalg.cholesky(standard.T @ standard / len(standard) + floor)).T


def _principal_parts(rows: Array, count: int) -> Array:
    """The rows along the directions in which they vary most, each with a variance of 1."""
    standard = rows / (rows.std(axis=0) + np.float32(1e-9))
    variances, directions = np.linalg.eigh(standard.T @ standard / len(rows))
    return np.asarray(standard @ (directions / np.sqrt(np.maximum(variances, 1e-3)))[:, -count:])
