"""A decoder's embeddings, where calibration has smoothed the table that they share with the output layer."""

import onnx_ir as ir

from catlass_ep._base.arrays import Array
from catlass_ep.custom_ops import quant_embedding
from catlass_ep.export._output.store import add_initializer

_RESTORED = "restored_embeddings"


def scale_looked_up(table: ir.Value, factors: Array) -> None:
    """Multiplies the rows that are looked up in a table, which undoes a change of its columns."""
    look_up = next(node for node in table.consumers() if node.op_type == quant_embedding.name)
    (rows,) = look_up.outputs
    assert look_up.graph is not None
    users = list(rows.uses())
    constant = add_initializer(look_up.graph, ir.Tensor(factors, name=f"{_RESTORED}.factors"))
    restored = ir.Value(name=f"{_RESTORED}.y", type=rows.type, shape=rows.shape)
    look_up.append(ir.node("Mul", [rows, constant], outputs=[restored], name=_RESTORED))
    for user, index in users:
        user.replace_input_with(index, restored)


def embedding_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The chain that turns ids into the rows of the checkpoint's table."""
    look_up = next(node for node in graph if node.op_type == quant_embedding.name)
    return [look_up, *(node for node in look_up.outputs[0].consumers() if node.name == _RESTORED)]
