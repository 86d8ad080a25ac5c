"""Cuts a float decoder's graph into stages, so that only one stage's weights need to be in memory."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from catlass_ep.custom_ops._definition import Array
from catlass_ep.export._graph.builder import ENDS_STAGE, NO_DERIVATIVE
from catlass_ep.export._graph.feeds import example_feeds
from catlass_ep.export._graph.weights import array_of, weights_of
from catlass_ep.export._quantize.calibrated.nodes import LoadedNode, SessionNode, Values

_BATCH_SEQUENCES = 2


@dataclass(frozen=True, eq=False)
class Stage:
    """Half a layer, or the output layer."""

    nodes: list[ir.Node]
    inputs: list[ir.Value]
    live: list[ir.Value]  # what later stages read: the residual stream, and whatever layers share
    feeds: dict[str, Array]
    is_last: bool

    def load(self, in_bf16: bool = False) -> list[LoadedNode]:
        activations = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        loaded = []
        for node in self.nodes:
            runner = SessionNode if node.meta.get(NO_DERIVATIVE) and not weights_of(node) else LoadedNode
            loaded.append(runner(node, activations, self.feeds))
            if in_bf16:
                loaded[-1].use_bf16()
        return loaded

    def keep_live(self, values: Values) -> Values:
        return {value: values[value] for value in self.live}


def split_stages(graph: ir.Graph, length: int) -> tuple[dict[ir.Value, ir.Value], list[Stage]]:
    """The table behind each embedding's output, and the stages after those, for ``length`` tokens."""
    tables = {node.outputs[0]: weights_of(node)[0] for node in graph if node.op_type == "QuantEmbedding"}
    feeds = example_feeds(graph, 1, length)
    live = list(tables)
    activations = set(live)
    stages = []
    nodes = []
    for node in graph:
        if activations.isdisjoint(node.inputs):
            continue
        nodes.append(node)
        activations.update(node.outputs)
        is_last = node.outputs[0] is graph.outputs[0]
        if is_last or node.outputs[0].meta.get(ENDS_STAGE):
            inputs = [value for value in live if any(value in reader.inputs for reader in nodes)]
            known = [*live, *(value for writer in nodes for value in writer.outputs)]
            # A value stays live while one of its readers is still to come.
            live = [v for v in known if any(later.outputs[0] not in activations for later in v.consumers())]
            stages.append(Stage(nodes, inputs, live, feeds, is_last))
            nodes = []
    return tables, stages


def embed(tables: dict[ir.Value, ir.Value], tokens: Array) -> list[Values]:
    """The first stage's inputs, batch by batch."""
    rows = {output: array_of(table)[tokens].astype(np.float32) for output, table in tables.items()}
    starts = range(0, len(tokens), _BATCH_SEQUENCES)
    return [{output: x[start : start + _BATCH_SEQUENCES] for output, x in rows.items()} for start in starts]


def token_pieces(batches: list[Values], value: ir.Value) -> list[Array]:
    """An activation as a matrix for each batch, whose rows are the tokens."""
    return [values[value].reshape(-1, values[value].shape[-1]) for values in batches]


def token_rows(batches: list[Values], value: ir.Value) -> Array:
    """An activation over all batches, as one matrix."""
    return np.concatenate(token_pieces(batches, value))
