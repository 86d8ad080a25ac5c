"""BERT and its kin, which turn a whole text into an embedding, or a pair of texts into a score."""

from dataclasses import dataclass, replace
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._model.folder import MOST_LAYERS
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import ACTIVATIONS


@dataclass(frozen=True)
class EncoderNames:
    root: str = "bert."  # a checkpoint without a head has none
    layers: str = "encoder.layer"
    head: tuple[str, str] = ("{root}pooler.dense", "classifier")
    head_activation: str = "tanh"
    # The rest is within a layer.
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")


@dataclass(frozen=True)
class EncoderConfig:
    names: EncoderNames
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    positions: int
    first_position: int
    token_types: int
    epsilon: float
    activation: str
    scores_pairs: bool

    @property
    def context(self) -> int:
        return self.positions - self.first_position


_ROBERTA = EncoderNames("roberta.", head=("classifier.dense", "classifier.out_proj"))
ENCODERS = {
    "bert": EncoderNames(),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": replace(
        EncoderNames("distilbert.", "transformer.layer", ("pre_classifier", "classifier"), "relu"),
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        mlp=("ffn.lin1", "ffn.lin2"),
        norms=("sa_layer_norm", "output_layer_norm"),
    ),
}
_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "hidden_act": "activation",
}
_TASKS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
_ACTIVATIONS = ACTIVATIONS | {"gelu": "gelu_erf"}


def is_encoder(config: dict[str, Any]) -> bool:
    return str(config.get("model_type")) in ENCODERS


def read_encoder(name: str, config: dict[str, Any]) -> EncoderConfig:
    names, task = ENCODERS[config["model_type"]], str((config.get("architectures") or ["Model"])[0])
    if config["model_type"] == "distilbert":
        config = config | {key: config.get(own) for key, own in _DISTILBERT_KEYS.items()}
    fields = ConfigFields(f"the config of {name}", config)
    fields.require({"is_decoder": False, "position_embedding_type": "absolute", "quantization_config": None})
    if not task.endswith(_TASKS) or "LMHead" in task:
        raise InputError(f"{name} is a {task}, but an encoder's class must end in one of {', '.join(_TASKS)}")
    if (scores_pairs := task.endswith(_TASKS[-1])) and (labels := len(fields.get("id2label", dict))) != 1:
        raise InputError(f"{name} sorts texts into {labels} classes, but a reranking model gives one score")
    hidden, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    if hidden % heads:
        raise InputError(f"{fields.where} has a hidden size of {hidden}, no multiple of its {heads} heads")
    first_position = fields.count_or_zero("pad_token_id") + 1 if names is _ROBERTA else 0
    return EncoderConfig(
        names=names,
        vocabulary=fields.count("vocab_size"),
        hidden=hidden,
        intermediate=fields.count("intermediate_size"),
        layers=fields.count("num_hidden_layers", most=MOST_LAYERS),
        heads=heads,
        positions=fields.count("max_position_embeddings", lowest=first_position + 1),
        first_position=first_position,
        token_types=fields.count_or_zero("type_vocab_size"),
        epsilon=fields.positive("layer_norm_eps", 1e-12),
        activation=_ACTIVATIONS[fields.choice("hidden_act", _ACTIVATIONS)],
        scores_pairs=scores_pairs,
    )
