"""Float graphs in the forms that exporters give to a transformer's layers."""

import numpy as np
import onnx
from cases import pick
from nodes import make_model, normal

ACTIVATIONS = ["Relu", "Tanh", "Sigmoid", "Gelu", "com.microsoft.Gelu", "erf_gelu", "tanh_gelu", "silu"]
WIDTH = 136


class Graph:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self, rng, dtype=np.float32):
        self.rng = rng
        self.dtype = dtype
        self.nodes = []
        self.feeds = {}
        self.constants = {}

    def input(self, *shape):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = normal(self.rng, *shape, dtype=self.dtype)
        return name

    def constant(self, value, dtype=None):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype or self.dtype)
        return name

    def integers(self, *values):
        return self.constant(values, np.int64)

    def weight(self, k, n):
        return self.constant(normal(self.rng, k, n) / k**0.5)

    def row(self, n):
        return self.constant(normal(self.rng, n))

    def op(self, op_type, *inputs, name=None, outputs=1, **attributes):
        domain, _, op_type = op_type.rpartition(".")
        inputs = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        results = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        name = name or f"node{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, inputs, results, name, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def linear(self, x, k=WIDTH, n=WIDTH, bias=True, name=None):
        product = self.op("MatMul", x, self.weight(k, n), name=name)
        return self.op("Add", self.row(n), product) if bias else product

    def activation(self, x, form):
        op = self.op
        if form == "silu":
            return op("Mul", x, op("Sigmoid", x))
        if form == "erf_gelu":
            return op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, 2**0.5)), 1)), 0.5)
        if form == "tanh_gelu":
            cubic = op("Add", x, op("Mul", op("Pow", x, 3), 0.044715))
            return op(
                "Mul", op("Mul", x, 0.5), op("Add", op("Tanh", op("Mul", cubic, (2 / np.pi) ** 0.5)), 1)
            )
        return op(form, x)

    def norm(self, x, width=WIDTH, spelled=False, bias=True):
        op = self.op
        if not spelled:
            return op("LayerNormalization", x, self.row(width), *[self.row(width)] * bias, epsilon=0.01)
        centred = op("Sub", x, op("ReduceMean", x, self.integers(-1)))
        variance = op("ReduceMean", op("Pow", centred, 2), self.integers(-1))
        scaled = op("Mul", op("Div", centred, op("Sqrt", op("Add", variance, 0.01))), self.row(width))
        return op("Add", scaled, self.row(width)) if bias else scaled

    def halves(self, x, width, sliced):
        if not sliced:
            return self.op("Split", x, outputs=2, axis=-1, num_outputs=2)
        bounds = [(0, width), (width, 2 * width)]
        return [self.op("Slice", x, *map(self.integers, (*pair, -1))) for pair in bounds]

    def hidden(self, x, width, activation, gating):
        """The first half of a feed-forward layer."""
        has_bias = pick(self.rng, True, False)
        if gating is None:
            return self.activation(self.linear(x, n=width, bias=has_bias), activation)
        if gating == "matmul":
            pair = [self.linear(x, n=width, bias=pick(self.rng, True, False)) for _ in range(2)]
        else:
            pair = self.halves(self.linear(x, n=2 * width, bias=has_bias), width, gating == "slices")
        gate, up = pair[:: pick(self.rng, 1, -1)]
        return self.op("Mul", self.activation(gate, activation), up)

    def subgraph(self, first_node, outputs, inputs=()):
        """Moves the nodes from this one on into a graph for an If or a Loop. Their constants stay outside."""
        nodes = self.nodes[first_node:]
        # The placeholders keep later nodes from getting the same names.
        self.nodes[first_node:] = [None] * len(nodes)
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        return onnx.helper.make_graph(list(filter(None, nodes)), "inner", inputs, declared)

    def model(self, *outputs, fixed_sizes=False):
        """With its feeds. If all sizes are fixed, onnxruntime turns a MatMul and its bias into a Gemm."""
        nodes = list(filter(None, self.nodes))
        model, feeds = make_model(nodes, self.feeds | self.constants, self.constants, outputs, opset=21)
        for value in [] if fixed_sizes else model.graph.input:
            for axis, size in enumerate(value.type.tensor_type.shape.dim[:-1]):
                size.dim_param = f"{value.name}_{axis}"
        return model, feeds


def feed_forward(graph, x):
    """A random feed-forward layer with its norm and residual, all of which one kernel can run."""
    rng = graph.rng
    normed = graph.norm(x, spelled=pick(rng, True, False), bias=pick(rng, True, False))
    width = pick(rng, 128, 150, 200)
    gating = pick(rng, None, None, "matmul", "split", "slices")
    hidden = graph.hidden(normed, width, pick(rng, *ACTIVATIONS), gating)
    result = graph.linear(hidden, k=width, bias=pick(rng, True, False))
    return graph.op("Add", result, pick(rng, x, normed))


def tangle(graph, x):
    """Random layers that read any earlier value, so that no pattern is sure to have its values to itself."""
    rng = graph.rng
    values = [x]

    def earlier():
        return values[-1] if rng.random() < 0.6 else pick(rng, *values)

    steps = [
        lambda: graph.linear(earlier(), bias=False),
        lambda: graph.linear(earlier(), bias=False),
        lambda: graph.linear(earlier()),
        lambda: graph.op("Add", earlier(), graph.row(WIDTH)),
        lambda: graph.op("Add", earlier(), earlier()),
        lambda: graph.op("Mul", graph.activation(earlier(), pick(rng, "Tanh", "Sigmoid")), earlier()),
        lambda: graph.activation(earlier(), pick(rng, *ACTIVATIONS)),
        lambda: graph.norm(earlier(), spelled=pick(rng, True, False)),
    ]
    values.append(graph.linear(x))
    for _ in range(rng.integers(2, 14)):
        values.append(pick(rng, *steps)())
    return [value for value in values[1:-1] if rng.random() < 0.2] + values[-1:]


def relative_error(found, expected):
    expected = expected.astype(np.float64)
    return np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected)
