"""Measures what matters to the logits: which matrices, and which tokens at each.

With gradients, one pass forward and one back rate every matrix. Trying them in turn would take a pass for
each.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from catlass_ep._base.progress import Meter
from catlass_ep._engine.divergence import divergence_of_change, label_gradient
from catlass_ep.custom_ops._definition import Array
from catlass_ep.custom_ops._formats.format import BLOCK_SIZE
from catlass_ep.custom_ops._formats.integers import Integers
from catlass_ep.export._quantize.calibrated.products import multiply
from catlass_ep.export._quantize.calibrated.rounding import Feedback, round_with_feedback
from catlass_ep.export._quantize.calibrated.shelf import Shelf
from catlass_ep.export._quantize.calibrated.stages import Stage, Step, second_moments

_TRIAL_CANDIDATES = 4


@dataclass
class Sensitivity:
    losses: dict[ir.Value, float] = field(default_factory=dict)  # of each matrix at 4 bits
    emphasis: dict[ir.Node, list[Array]] = field(default_factory=dict)  # of each token, batch by batch


def measure(
    stages: list[list[ir.Node]], batches: list[Array], rate_matrices: bool, shelf: Shelf, meter: Meter
) -> Sensitivity:
    """``batches`` are the first stage's inputs."""
    for index, nodes in enumerate(stages):
        shelf.put(f"input {index}", np.concatenate(batches))
        batches = _go_forward(Stage(nodes), batches, rate_matrices, index == len(stages) - 1, shelf)
        meter.advance(0.3 / len(stages))
    found, random = Sensitivity(), np.random.default_rng(0)
    ends = np.cumsum([len(batch) for batch in batches])[:-1]
    gradients: list[Array | None] = [None] * len(batches)
    for index in reversed(range(len(stages))):
        stage = Stage(stages[index])
        changes = {
            step: _trial_change(step, shelf) for step in stage.steps if rate_matrices and step.is_rated
        }
        for number, x in enumerate(np.split(shelf.take(f"input {index}"), ends)):
            values, backwards = stage.forward(x)
            given = gradients[number]
            dy = label_gradient(values[stage.output], random) if given is None else given
            gradients[number], products = stage.backward(backwards, dy)
            for step, g in products.items():
                # The norm and not its square, which lets a few tokens drown the rest.
                found.emphasis.setdefault(step.node, []).append(np.sqrt(np.vecdot(g, g)))
                if step in changes:
                    by_row = divergence_of_change(g, multiply(values[step.operands["x"]], changes[step].T))
                    for weight, rows in step.parts():
                        found.losses[weight] = found.losses.get(weight, 0.0) + float(by_row[rows].sum())
        meter.advance(0.7 / len(stages))
    return found


def _go_forward(stage: Stage, batches: list[Array], trial: bool, is_last: bool, shelf: Shelf) -> list[Array]:
    """Returns the next stage's inputs, and shelves a quick 4-bit rounding of each matrix."""
    rated = [step for step in stage.steps if trial and step.is_rated]
    moments = {step: np.zeros((step.matrix.shape[1],) * 2, np.float32) for step in rated}
    outputs = []
    for x in batches:
        values = stage.forward(x, until_logits=is_last)[0]
        outputs.append(x if is_last else values[stage.output])
        for step in moments:
            moments[step] += second_moments(values[step.operands["x"]])
    for step, total in moments.items():
        weight = round_with_feedback(
            step.name, step.matrix, Feedback.of(total), Integers(4), _TRIAL_CANDIDATES
        )
        shelf.put_weight(f"trial {step.name}", weight)
    return outputs


def _trial_change(step: Step, shelf: Shelf) -> Array:
    rounded = shelf.take_weight(f"trial {step.name}").decode(step.matrix.shape[1], BLOCK_SIZE, np.float32)
    return np.asarray(rounded - step.matrix)
