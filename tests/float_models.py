"""Small float models, as the option `weights` meets them."""

import numpy as np
from nodes import make_model, normal
from onnx.helper import make_node

WIDTH = 128


def residual_blocks(gains, shape=(2, 24, WIDTH), seed=0):
    """Each block adds gain * down(relu(up(norm(x)))) to x. A larger gain makes its rounding cost more."""
    rng = np.random.default_rng(seed)
    arrays = {"x": normal(rng, *shape), "scale": 1 + normal(rng, WIDTH) / 8}
    nodes = []
    x = "x"
    for index, gain in enumerate(gains):
        block = f"block.{index}"
        arrays[f"{block}.w1"] = normal(rng, WIDTH, 2 * WIDTH) / WIDTH**0.5
        arrays[f"{block}.w2"] = normal(rng, 2 * WIDTH, WIDTH) * gain / WIDTH**0.5
        y = "y" if index == len(gains) - 1 else f"{block}.y"
        nodes += [
            make_node("LayerNormalization", [x, "scale"], [f"{block}.a"], f"{block}.norm"),
            make_node("MatMul", [f"{block}.a", f"{block}.w1"], [f"{block}.b"], f"{block}.up"),
            make_node("Relu", [f"{block}.b"], [f"{block}.c"], f"{block}.relu"),
            make_node("MatMul", [f"{block}.c", f"{block}.w2"], [f"{block}.d"], f"{block}.down"),
            make_node("Add", [f"{block}.d", x], [y], f"{block}.add"),
        ]
        x = y
    model, feeds = make_model(nodes, arrays, set(arrays) - {"x"}, ["y"])
    for dimension, name in zip(
        model.graph.input[0].type.tensor_type.shape.dim, ["batch", "tokens"], strict=False
    ):
        dimension.dim_param = name
    return model, feeds


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
