"""The layer that turns a graph's hidden states into logits. A head starts from its rows."""

from pathlib import Path

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._base.graph_files import load_with_weights
from catlass_ep._engine.runners import Runner
from catlass_ep._model.graph_names import HIDDEN_STATES
from catlass_ep.custom_ops import quant_linear
from catlass_ep.custom_ops._formats.weight import Weight
from catlass_ep.export._graph.weights import array_of


class OutputLayer:
    def __init__(self, graph_file: Path) -> None:
        outputs = {value.name: value for value in load_with_weights(graph_file).graph.outputs}
        nodes = [node for node in outputs[HIDDEN_STATES].consumers() if node.op_type == quant_linear.name]
        if not nodes:
            raise InputError(
                f"no QuantLinear in {graph_file} reads '{HIDDEN_STATES}'; export the model again"
            )
        site = quant_linear.site(nodes[0])
        self._attributes = site.attributes
        ports = [port for port in ("weight", "scales", "zero_points") if port in site.inputs]
        try:
            self._weight = Weight(*(array_of(site.inputs[port]) for port in ports))
        except ValueError as error:
            # onnx_ir refuses a link, which could bring a private file's bytes into the guesser.
            raise InputError(
                f"the weights of {graph_file} cannot be read: {error} "
                "If you trust that file, put a copy in place of the link."
            ) from None

    def rows(self, tokens: Array) -> Array:
        return self._weight.rows(tokens).decode(
            self._attributes["k"], self._attributes["block_size"], np.float32
        )


def output_layer_of(model: Runner) -> OutputLayer | None:
    """None for a graph that gives no hidden states, and so can feed no head."""
    return OutputLayer(model.folder.model) if HIDDEN_STATES in model.output_widths else None
