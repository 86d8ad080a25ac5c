"""Reads the tensors with which a reranker turns one pooled vector into a score."""

import numpy as np

from catlass_ep._base.errors import InputError
from catlass_ep.export._checkpoint.base import Checkpoint
from catlass_ep.export._checkpoint.sentence_modules import Dense, LayerNorm, VectorStep
from catlass_ep.export._checkpoint.tensors import Tensors
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._families.encoders import EncoderConfig


def head_steps(
    checkpoint: Checkpoint, config: EncoderConfig, root: str, activation: str
) -> tuple[VectorStep, ...]:
    """The head of a checkpoint for sequence classification. ``activation`` is that of the score."""
    head = config.head
    assert head is not None
    hidden = config.body.hidden
    steps: list[VectorStep] = []
    if dense := head.dense.format(root=root):
        bias = checkpoint.floats(f"{dense}.bias", hidden) if head.dense_bias else None
        steps.append(Dense(checkpoint.floats(f"{dense}.weight", hidden, hidden), bias, head.activation))
    if head.norm:
        assert isinstance(config.body, DecoderConfig)
        gains = checkpoint.floats(f"{head.norm}.weight", hidden)
        has_bias = config.body.norm_bias
        bias = checkpoint.floats(f"{head.norm}.bias", hidden) if has_bias else np.zeros_like(gains)
        steps.append(LayerNorm(gains, bias, config.body.epsilon))
    weight = checkpoint.floats(f"{head.classifier}.weight", 1, hidden)
    bias = checkpoint.floats(f"{head.classifier}.bias", 1) if head.classifier_bias else None
    return (*steps, Dense(weight, bias, activation, gives_scores=True))


def logit_step(
    checkpoint: Checkpoint, config: DecoderConfig, tokens: tuple[int, ...], activation: str
) -> Dense:
    """A language model's logit for the first token, less that for any second. One row of weights gives it."""
    if config.logits_softcap:
        raise InputError(f"{checkpoint.name} caps its logits, which is not implemented for a reranker")
    tensors = Tensors(checkpoint, config, None)
    output_layer = tensors.matrix(tensors.head, config.vocabulary, config.hidden)
    rows = output_layer.take("scored_tokens", np.array(tokens)).floats()
    return Dense(rows[:1] - rows[1:].sum(axis=0), None, activation, gives_scores=True)
