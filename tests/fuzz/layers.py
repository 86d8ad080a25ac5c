"""Spoils the constants and inputs of float layers and convolutions, and runs them at each precision."""

import numpy as np
from cases import pick
from layer_graphs import WIDTH, Graph, feed_forward, tangle
from nodes import kernels_of, normal, quiet_options

import catlass_ep
from catlass_ep._provider.plugin import describe
from fuzz.graphs import INTEGERS, outcome, spoil_array


def convolution(graph):
    rng = graph.rng
    axes = pick(rng, 1, 2)
    lengths = {"strides": axes, "dilations": axes, "pads": 2 * axes}
    settings = {name: rng.integers(1, 3, length).tolist() for name, length in lengths.items()}
    if rng.random() < 0.4:
        # onnxruntime would spend minutes on an output that huge padding has made huge.
        settings[pick(rng, "strides", "dilations")][0] = pick(rng, *INTEGERS)
    x = graph.input(2, 32, *[9] * axes)
    return graph.op("Gelu", graph.op("Conv", x, normal(rng, 17, 32, *[3] * axes), graph.row(17), **settings))


def trial(rng, _):
    graph = Graph(rng, pick(rng, np.float32, np.float32, np.float16))
    rows = pick(rng, 1, 9, 100)
    outputs = pick(
        rng,
        lambda: [feed_forward(graph, graph.input(2, rows, WIDTH))],
        lambda: tangle(graph, graph.input(2, rows, WIDTH)),
        lambda: [graph.op("Add", graph.linear(graph.input(2, rows, WIDTH)), graph.input(2, rows, WIDTH))],
        lambda: [convolution(graph)],
    )()
    for _ in range(pick(rng, 0, 1, 1, 2)):
        arrays = pick(rng, graph.feeds, graph.constants)
        name = pick(rng, *arrays)
        with np.errstate(all="ignore"):
            arrays[name] = spoil_array(rng, arrays[name])
    model, feeds = graph.model(*outputs, fixed_sizes=pick(rng, True, False))
    for value in model.graph.input if rng.random() < 0.3 else []:
        value.type.tensor_type.ClearField("shape")
    options = {
        "weights": pick(rng, "stored", "bf16", "int8", "int4"),
        "kernel.op.MatMul": pick(rng, *kernels_of("MatMul")),
        "isa": pick(rng, *describe()["isas"]),
        "threads": pick(rng, 1, 3),
        "_may_decline": 1,
    }
    return outcome(lambda: catlass_ep.create_session(model, options, quiet_options()), feeds)
