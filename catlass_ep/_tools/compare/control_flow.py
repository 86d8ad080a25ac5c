"""If, Loop and Scan, one run of a subgraph at a time, so that the caller can look inside each run."""

import itertools
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from catlass_ep._base.graph_files import subgraphs_of
from catlass_ep._tools.subgraphs import CONTROL_FLOW


class Call(NamedTuple):
    """One run of the subgraph in ``attribute``."""

    attribute: str
    inputs: list[Any]
    iteration: int | None = None


# Yields each call, is sent that call's outputs, and returns the node's outputs.
# It returns None if it made no call, since only onnxruntime knows the shapes of such a node's empty outputs.
Steps = Generator[Call, list[Any], list[Any] | None]


def can_step_through(node: onnx.NodeProto) -> bool:
    # Before opset 9, Scan had a batch axis, and one more input than its body.
    if node.op_type == "Scan":
        return len(node.input) == len(subgraphs_of(node)["body"].input)
    return node.op_type in CONTROL_FLOW


def steps_of(node: onnx.NodeProto, inputs: Sequence[Any]) -> Steps:
    """An input that the node leaves out is None."""
    if node.op_type == "If":
        return (yield Call("then_branch" if inputs[0].item() else "else_branch", []))
    return (yield from (_loop if node.op_type == "Loop" else _scan)(node, inputs))


def possible_calls(node: onnx.NodeProto, inputs: Sequence[Any]) -> list[Call]:
    """The calls that the node could start with, if its conditions were other ones."""
    if node.op_type == "If":
        return [Call("then_branch", []), Call("else_branch", [])]
    return [next(_loop(node, [None, None, *inputs[2:]]))] if node.op_type == "Loop" else []


def _loop(node: onnx.NodeProto, inputs: Sequence[Any]) -> Steps:
    trip_count, condition, *carried = inputs
    carried_count = len(carried)
    condition = np.array(True) if condition is None else condition
    # The body says whether its counter and its condition are scalars or vectors of one element.
    counter_shape, condition_shape = (
        [1] * len(value.type.tensor_type.shape.dim) for value in subgraphs_of(node)["body"].input[:2]
    )
    scanned = []
    for iteration in itertools.count() if trip_count is None else range(trip_count.item()):
        if not condition.item():
            break
        controls = [np.full(counter_shape, iteration, np.int64), condition.reshape(condition_shape)]
        condition, *outputs = yield Call("body", controls + carried, iteration)
        carried = outputs[:carried_count]
        scanned.append(outputs[carried_count:])
    return carried + [np.stack(slices) for slices in zip(*scanned, strict=True)] if scanned else None


def _scan(node: onnx.NodeProto, inputs: Sequence[Any]) -> Steps:
    attributes = {attribute.name: attribute for attribute in node.attribute}

    def setting(name: str, index: int) -> int:
        return int(attributes[name].ints[index]) if name in attributes else 0

    state_count = len(inputs) - attributes["num_scan_inputs"].i
    states = list(inputs[:state_count])
    sequences = []
    for index, x in enumerate(inputs[state_count:]):
        slices = np.moveaxis(x, setting("scan_input_axes", index), 0)
        sequences.append(slices[::-1] if setting("scan_input_directions", index) else slices)
    scanned = []
    for iteration in range(len(sequences[0])):
        outputs = yield Call("body", states + [np.array(x[iteration]) for x in sequences], iteration)
        states = outputs[:state_count]
        scanned.append(outputs[state_count:])
    stacked = [
        np.stack(
            y[::-1] if setting("scan_output_directions", index) else y, setting("scan_output_axes", index)
        )
        for index, y in enumerate(zip(*scanned, strict=True))
    ]
    return states + stacked if scanned else None
