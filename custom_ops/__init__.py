"""The operators of the ``ai.catlass`` domain.

Calling one runs its NumPy reference. Its ``node`` method builds a graph node, and ``attach_bodies`` gives a
model the function bodies with which stock onnxruntime runs those nodes.
"""

from catlass_ep.custom_ops._attention import cached_attention, dot_product_attention
from catlass_ep.custom_ops._definition import DOMAIN, OPS, attach_bodies
from catlass_ep.custom_ops._elementwise import gated_activation, rms_norm
from catlass_ep.custom_ops._linear import quant_embedding, quant_linear

__all__ = [
    "DOMAIN",
    "OPS",
    "attach_bodies",
    "cached_attention",
    "dot_product_attention",
    "gated_activation",
    "quant_embedding",
    "quant_linear",
    "rms_norm",
]
