"""Learns the mixer (see csrc/guessing/mixer.h), on text that neither the head nor the n-grams have seen."""

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._engine.guesser import Guesser
from catlass_ep.export._guesser.adam import Adam
from catlass_ep.export._guesser.transcript import Transcript

_WIDTH = 32
_BATCH = 128
_EPOCHS = 12
_RATE = 0.03
# The mixer tells how likely a token is to be the model's favourite. Sampling's noise is added afterwards.
_TARGET_TEMPERATURE = 0.3
_NO_CANDIDATE = -30


def mixer_tensors(guesser: Guesser, text: Transcript) -> dict[str, Array]:
    """``guesser`` has all its other parts."""
    examples = [
        guesser.examples(answer.prompt, answer.tokens, answer.hidden_rows()) for answer in text.answers
    ]
    candidates, features = map(np.concatenate, zip(*examples, strict=True))
    next_places = text.places_followed_by(1) + 1
    is_match = candidates[:, :, None] == text.best_tokens[next_places, None]
    targets = np.vecdot(is_match, text.probabilities(_TARGET_TEMPERATURE)[next_places, None])
    is_given = candidates >= 0
    mean = features[is_given].sum(axis=0) / np.float32(max(is_given.sum(), 1))
    parameters = _train(features - mean, is_given, targets)
    parameters["hidden_bias"] -= mean @ parameters["hidden"]
    parameters["bias"] -= mean @ parameters["direct"]
    return {f"mixer.{name}": values for name, values in parameters.items()}


def _train(features: Array, is_given: Array, targets: Array) -> dict[str, Array]:
    random = np.random.default_rng(0)
    inputs = features.shape[-1]
    parameters = {
        "hidden": 0.3 * random.standard_normal((inputs, _WIDTH), np.float32),
        "hidden_bias": np.zeros(_WIDTH, np.float32),
        "output": np.zeros(_WIDTH, np.float32),
        "direct": np.zeros(inputs, np.float32),
        "bias": np.full(1, -2, np.float32),
    }
    optimizer = Adam(parameters, dict.fromkeys(parameters, _RATE))
    steps = _EPOCHS * -(-len(features) // _BATCH)
    for step in range(steps):
        places = random.integers(len(features), size=_BATCH)
        x = features[places].reshape(-1, inputs)
        units = np.maximum(x @ parameters["hidden"] + parameters["hidden_bias"], 0)
        log_odds = units @ parameters["output"] + x @ parameters["direct"] + parameters["bias"]
        odds = np.exp(np.where(is_given[places], log_odds.reshape(_BATCH, -1), _NO_CANDIDATE).clip(-30, 30))
        d_log_odds = (odds / (1 + odds.sum(axis=1, keepdims=True)) - targets[places]).ravel()
        d_units = np.outer(d_log_odds, parameters["output"]) * (units > 0)
        gradients = {
            "hidden": x.T @ d_units,
            "hidden_bias": d_units.sum(axis=0),
            "output": d_log_odds @ units,
            "direct": d_log_odds @ x,
            "bias": d_log_odds.sum(keepdims=True),
        }
        optimizer.step(gradients, step / steps)
    return parameters
