"""The operators of the ``ai.catlass`` domain.

Calling one runs its NumPy reference. Its ``node`` method builds a graph node, and ``attach_bodies`` gives a
model the function bodies with which stock onnxruntime runs those nodes.
"""

from catlass_ep.custom_ops._attention import derivatives as _derivatives  # noqa: F401 (registers them)
from catlass_ep.custom_ops._attention.cached import cached_attention
from catlass_ep.custom_ops._attention.dot_product import dot_product_attention
from catlass_ep.custom_ops._attention.encoder import encoder_attention
from catlass_ep.custom_ops._attention.paged import latent_append, paged_attention
from catlass_ep.custom_ops._attention.post import attention_post
from catlass_ep.custom_ops._attention.sequences import attention, mla
from catlass_ep.custom_ops._attention.shared import shared_attention
from catlass_ep.custom_ops._definition import DOMAIN, OPS, attach_bodies
from catlass_ep.custom_ops._linear.dense import quant_embedding, quant_linear
from catlass_ep.custom_ops._linear.experts import expert_linear, route_tokens
from catlass_ep.custom_ops._operands.layouts import format_cast
from catlass_ep.custom_ops._operands.number_types import pack_4bit
from catlass_ep.custom_ops._products.conv import conv
from catlass_ep.custom_ops._products.matmul import group_gemm, matmul
from catlass_ep.custom_ops._products.scaled_matmul import dequant_matmul, mx_matmul, quant_matmul
from catlass_ep.custom_ops._products.special_matmul import (
    complex_matmul,
    compress_2_4,
    sparse_matmul,
    structured_matmul,
)
from catlass_ep.custom_ops._recurrent.conv import causal_conv
from catlass_ep.custom_ops._recurrent.linear_attention import linear_attention
from catlass_ep.custom_ops._rowwise.elementwise import gated_activation, gated_norm, head_norm, rms_norm
from catlass_ep.custom_ops._rowwise.experts import finalize_routing, swi_glu
from catlass_ep.custom_ops._rowwise.quantizers import dynamic_quant, mx_quant

__all__ = [
    "DOMAIN",
    "OPS",
    "attach_bodies",
    "attention",
    "attention_post",
    "cached_attention",
    "causal_conv",
    "complex_matmul",
    "compress_2_4",
    "conv",
    "dequant_matmul",
    "dot_product_attention",
    "dynamic_quant",
    "encoder_attention",
    "expert_linear",
    "finalize_routing",
    "format_cast",
    "gated_activation",
    "gated_norm",
    "group_gemm",
    "head_norm",
    "latent_append",
    "linear_attention",
    "matmul",
    "mla",
    "mx_matmul",
    "mx_quant",
    "pack_4bit",
    "paged_attention",
    "quant_embedding",
    "quant_linear",
    "quant_matmul",
    "rms_norm",
    "route_tokens",
    "shared_attention",
    "sparse_matmul",
    "structured_matmul",
    "swi_glu",
]
