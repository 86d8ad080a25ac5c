"""The modules that sentence-transformers lists in modules.json after the encoder itself."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError, check_choice
from catlass_ep.export._checkpoint.base import FLOATS
from catlass_ep.export._checkpoint.locations import Location
from catlass_ep.export._checkpoint.safetensors_files import read_header
from catlass_ep.export._families.fields import ConfigFields

# Older versions have a flag for each mode. Several modes are concatenated in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLING_MODES = tuple(_POOLING_FLAGS.values())
_ACTIVATIONS = {
    "Identity": "none",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu_erf",
    "SiLU": "silu",
}
_EMBEDDING = "sentence_embedding"


class Pooling(NamedTuple):
    modes: tuple[str, ...]
    includes_prompt: bool = True


@dataclass(frozen=True)
class Dense:
    weight: Array
    bias: Array | None
    activation: str
    has_residual: bool = False
    residual_weight: Array | None = None  # needed if the layer changes the width
    gives_scores: bool = False


@dataclass(frozen=True)
class LayerNorm:
    weight: Array
    bias: Array
    epsilon: float = 1e-5  # torch's default


@dataclass(frozen=True)
class Normalize:
    pass


VectorStep = Dense | LayerNorm | Normalize


def activation_of(what: str, class_path: str) -> str:
    """Our name for the activation that a class of torch computes."""
    name = class_path.rpartition(".")[2] if class_path.startswith("torch.") else class_path
    return _ACTIVATIONS[check_choice(what, name, _ACTIVATIONS)]


def read_pooling(location: Location, folder: str) -> Pooling:
    fields = ConfigFields.read(location.need(f"{folder}/config.json"))
    known = {"word_embedding_dimension", "embedding_dimension", "pooling_mode", "include_prompt"}
    fields.refuse_others(known | set(_POOLING_FLAGS))
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if fields.flag(flag)]
    modes: Any = fields.get("pooling_mode", object, "") or flagged or "mean"
    checked = (
        check_choice(f"the pooling in {fields.where}", mode, POOLING_MODES)
        for mode in (modes if isinstance(modes, list) else [modes])
    )
    return Pooling(tuple(checked), fields.flag("include_prompt", True))


def read_scored_tokens(location: Location, folder: str, vocabulary: int) -> tuple[int, ...]:
    """A LogitScore module's tokens: the one that says yes, and perhaps one that says no."""
    fields = ConfigFields.read(location.need(f"{folder}/config.json"))
    fields.require({"module_input_name": "causal_logits"})
    keys = ["true_token_id", "false_token_id"] if fields.token_ids("false_token_id") else ["true_token_id"]
    return tuple(fields.count(key, most=vocabulary - 1, lowest=0) for key in keys)


def read_vector_steps(location: Location, modules: list[tuple[str, str]], width: int) -> list[VectorStep]:
    """``modules`` has the class and the folder of each. ``width`` is that of the pooled vector."""
    steps: list[VectorStep] = []
    for kind, folder in modules:
        if kind == "Dense":
            steps.append(dense := _read_dense(location, folder, width))
            width = len(dense.weight)
        elif kind == "LayerNorm":
            weight = _tensor(location, folder, "norm.weight", width)
            steps.append(LayerNorm(weight, _tensor(location, folder, "norm.bias", width)))
        elif kind == "Normalize":
            if path := location.find(f"{folder}/config.json"):
                ports = dict.fromkeys(["module_input_name", "module_output_name"], _EMBEDDING)
                ConfigFields.read(path).require(ports)
            steps.append(Normalize())
        elif kind != "Dropout":
            raise InputError(
                f"modules.json of {location.name} has a {kind} after the pooling, but only Dense, LayerNorm, "
                "Normalize and Dropout are implemented"
            )
    return steps


def _read_dense(location: Location, folder: str, width: int) -> Dense:
    path = location.need(f"{folder}/config.json")
    fields = ConfigFields.read(path)
    fields.require({"in_features": width, "module_input_name": _EMBEDDING})
    rows = fields.count("out_features")
    has_residual = fields.flag("use_residual")
    is_projected = has_residual and rows != width
    return Dense(
        weight=_tensor(location, folder, "linear.weight", rows, width),
        bias=_tensor(location, folder, "linear.bias", rows) if fields.flag("bias", True) else None,
        activation=activation_of(
            f"activation_function in {path}", fields.get("activation_function", str, "torch.nn.Tanh")
        ),
        has_residual=has_residual,
        residual_weight=_tensor(location, folder, "residual.weight", rows, width) if is_projected else None,
        gives_scores=fields.choice("module_output_name", (_EMBEDDING, "scores"), _EMBEDDING) == "scores",
    )


def _tensor(location: Location, folder: str, name: str, *shape: int) -> Array:
    path = location.need(f"{folder}/model.safetensors")
    tensor = read_header(path).get(name)
    if tensor is None or tensor.shape != list(shape) or tensor.dtype not in FLOATS:
        found = "missing" if tensor is None else f"{tensor.dtype} {tensor.shape}"
        raise InputError(f"'{name}' in {path} is {found}, but the model needs floats of shape {list(shape)}")
    return tensor.read().astype(np.float32)
