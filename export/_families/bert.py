"""BERT and its kin, whose layers have their norms after each half."""

from dataclasses import dataclass, replace
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._model.folder import MOST_LAYERS
from catlass_ep.export._families.description import ScoreHead
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import ACTIVATIONS

ENCODER_ACTIVATIONS = ACTIVATIONS | {"gelu": "gelu_erf"}
_BERT_HEAD = ScoreHead("cls", "classifier", dense="{root}pooler.dense", activation="tanh")


@dataclass(frozen=True)
class BertNames:
    root: str = "bert."  # a checkpoint without a head has none
    layers: str = "encoder.layer"
    distance_bias: str = ""  # a table that all layers share, with a row for each bucket of distances
    head: ScoreHead = _BERT_HEAD
    # The rest is within a layer.
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_out: str = "attention.output.dense"
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")


@dataclass(frozen=True)
class BertConfig:
    names: BertNames
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    positions: int
    first_position: int
    token_types: int
    distance_buckets: int
    epsilon: float
    activation: str

    @property
    def context(self) -> int:
        return self.positions - self.first_position


_ROBERTA = BertNames(
    "roberta.", head=ScoreHead("cls", "classifier.out_proj", dense="classifier.dense", activation="tanh")
)
BERTS = {
    "bert": BertNames(),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": BertNames(
        root="distilbert.",
        layers="transformer.layer",
        head=ScoreHead("cls", "classifier", dense="pre_classifier", activation="relu"),
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_out="attention.out_lin",
        mlp=("ffn.lin1", "ffn.lin2"),
        norms=("sa_layer_norm", "output_layer_norm"),
    ),
    "mpnet": replace(
        _ROBERTA,
        root="mpnet.",
        distance_bias="encoder.relative_attention_bias",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_out="attention.attn.o",
        norms=("attention.LayerNorm", "output.LayerNorm"),
    ),
}
_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "hidden_act": "activation",
}
# transformers uses so many buckets, however many rows the config gives the table.
MPNET_BUCKETS = 32


def first_position_of(fields: ConfigFields) -> int:
    """RoBERTa and its kin count positions from just past the id of the padding token."""
    kind = fields.get("model_type", str, "")
    if kind == "mpnet":
        return 2
    return fields.count_or_zero("pad_token_id") + 1 if kind in ("roberta", "xlm-roberta", "camembert") else 0


def read_bert(where: str, config: dict[str, Any]) -> BertConfig:
    names = BERTS[config["model_type"]]
    if config["model_type"] == "distilbert":
        config = config | {key: config.get(stored) for key, stored in _DISTILBERT_KEYS.items()}
    fields = ConfigFields(where, config)
    fields.require({"is_decoder": False, "position_embedding_type": "absolute"})
    hidden = fields.count("hidden_size")
    heads = fields.count("num_attention_heads")
    if hidden % heads:
        raise InputError(f"{where} has a hidden size of {hidden}, no multiple of its {heads} heads")
    first_position = first_position_of(fields)
    is_mpnet = bool(names.distance_bias)
    return BertConfig(
        names=names,
        vocabulary=fields.count("vocab_size"),
        hidden=hidden,
        intermediate=fields.count("intermediate_size"),
        layers=fields.count("num_hidden_layers", most=MOST_LAYERS),
        heads=heads,
        positions=fields.count("max_position_embeddings", lowest=first_position + 1),
        first_position=first_position,
        token_types=0 if is_mpnet else fields.count_or_zero("type_vocab_size"),
        distance_buckets=fields.count("relative_attention_num_buckets", lowest=MPNET_BUCKETS)
        if is_mpnet
        else 0,
        epsilon=fields.positive("layer_norm_eps", 1e-12),
        activation=ENCODER_ACTIVATIONS[fields.choice("hidden_act", ENCODER_ACTIVATIONS)],
    )
