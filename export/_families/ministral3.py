"""Ministral 3: a query's scale grows with its position."""

from catlass_ep.export._families.dense import with_one_window
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import llama


def ministral3(fields: ConfigFields) -> DecoderConfig:
    rope = ConfigFields(fields.where, fields.get("rope_parameters", dict))
    return with_one_window(fields, llama(fields)).with_attention(
        scale_growth=rope.positive_or_zero("llama_4_scaling_beta"),
        growth_period=rope.count("original_max_position_embeddings", 1),
    )
