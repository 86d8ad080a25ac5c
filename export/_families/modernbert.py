"""ModernBERT, whose layers are built as a decoder's are, but whose attention looks both ways."""

from catlass_ep._model.folder import MOST_LAYERS
from catlass_ep.export._families.bert import ENCODER_ACTIVATIONS
from catlass_ep.export._families.description import (
    DecoderConfig,
    EncoderAttentionSettings,
    Layer,
    MlpSettings,
    Names,
    ScoreHead,
)
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import head_size, layers_of_type, whole_head_rotary

_NAMES = Names(
    roots=("model.", ""),
    embedding="embeddings.tok_embeddings",
    embedding_norm="embeddings.norm",
    final_norm="final_norm",
    attention="attn",
    qkv=("Wqkv",),
    attention_out="Wo",
    mlp_in=("Wi",),
    mlp_out="Wo",
    norms_before=("attn_norm", "mlp_norm"),
)


def modernbert(fields: ConfigFields) -> DecoderConfig:
    heads = fields.count("num_attention_heads")
    size = head_size(fields)
    attention = EncoderAttentionSettings(
        heads=heads,
        kv_heads=heads,
        head_size=size,
        rotary=whole_head_rotary(fields, size, "full_attention"),
        qkv_bias=fields.flag("attention_bias"),
        out_bias=fields.flag("attention_bias"),
        causal=False,
    )
    mlp = MlpSettings(
        width=fields.count("intermediate_size"),
        activation=ENCODER_ACTIVATIONS[fields.choice("hidden_activation", ENCODER_ACTIVATIONS)],
        has_biases=fields.flag("mlp_bias"),
    )
    config = DecoderConfig(
        vocabulary=fields.count("vocab_size"),
        hidden=fields.count("hidden_size"),
        layers=(Layer(attention, mlp),) * fields.count("num_hidden_layers", most=MOST_LAYERS),
        context=fields.count("max_position_embeddings"),
        epsilon=fields.positive("norm_eps"),
        tied=False,
        layer_norm=True,
        norm_bias=fields.flag("norm_bias"),
        names=_NAMES,
    )
    return config.with_attention(
        layers_of_type(fields, "sliding_attention"),
        window=fields.count("local_attention") // 2 + 1,
        rotary=whole_head_rotary(fields, size, "sliding_attention"),
    )


def modernbert_head(fields: ConfigFields) -> ScoreHead:
    return ScoreHead(
        pooling=fields.choice("classifier_pooling", ("cls", "mean")),
        classifier="classifier",
        dense="head.dense",
        dense_bias=fields.flag("classifier_bias"),
        activation=ENCODER_ACTIVATIONS[fields.choice("classifier_activation", ENCODER_ACTIVATIONS)],
        norm="head.norm",
    )
