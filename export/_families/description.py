"""What the graph builder needs to know of a decoder, whatever its family."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from catlass_ep.custom_ops._definition import Array


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Array
    scale: float = 1.0
    interleaved: bool = False
    context: int = 0  # that the scaling was made for
    # A sequence of more than long_after tokens takes these for all its positions.
    long_frequencies: Array | None = None
    long_after: int = 0


@dataclass(frozen=True)
class Layer:
    rotary: Rotary | None
    window: int = 0
    scale: float = 0.0  # of the scores; 0 for the usual one
    has_experts: bool = False
    mixer: str = "attention"  # a key of MIXERS in _layers/decoder.py
    settings: Any = None  # whatever else that type of layer needs to know
    # Where these are 0, the decoder's own hold.
    head_size: int = 0
    kv_heads: int = 0
    intermediate: int = 0
    keys_as_values: bool = False  # one projection gives both
    cache_of: int | None = None  # it has no keys and values, and attends to those of this layer


@dataclass(frozen=True)
class Experts:
    count: int
    width: int
    routing: Mapping[str, Any]  # the attributes of RouteTokens
    # In these names, {layer}, {mixture} and {router} stand for those modules.
    shared: str = "{mixture}.shared_experts"  # an MLP that every token takes, if it has a width
    shared_width: int = 0
    shared_gate: str = ""  # the sigmoid of this projection weighs it
    choice_bias: str = ""
    has_biases: bool = False  # in the router and in each projection
    # The checkpoint holds [experts, K, N], and the gate's columns take turns with the up projection's.
    interleaved: bool = False
    clamping: Mapping[str, float] = field(default_factory=dict)  # attributes of ExpertLinear
    beside_dense: bool = False  # the layer also has its dense MLP, and each of the two has its own norms


@dataclass(frozen=True)
class Recurrence:
    """The settings of a layer with a short convolution and, if it has heads, linear attention."""

    taps: int
    conv_bias: bool = False
    projection_bias: bool = False
    key_heads: int = 0
    key_size: int = 0
    heads: int = 0
    value_size: int = 0


@dataclass(frozen=True)
class Latent:
    """The sizes of latent attention."""

    q_rank: int  # 0 if queries come from one projection
    kv_rank: int
    plain: int
    rope: int
    value: int


@dataclass(frozen=True)
class Names:
    """Of the checkpoint's modules. One name in ``qkv``, or in a gated ``mlp_in``, is a fused matrix."""

    # The first that fits is used. The last two are those of a model that also sees images.
    roots: tuple[str, ...] = ("model.", "language_model.model.", "model.language_model.")
    embedding: str = "embed_tokens"
    positions: str = ""
    layers: str = "layers"
    final_norm: str = "norm"
    # The rest is within a layer.
    attention: str = "self_attn"
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    attention_out: str = "o_proj"
    head_norms: tuple[str, str] = ("q_norm", "k_norm")
    mlp: str = "mlp"
    mlp_in: tuple[str, ...] = ("gate_proj", "up_proj")
    mlp_out: str = "down_proj"
    norms_before: tuple[str, str] = ("input_layernorm", "post_attention_layernorm")
    norms_after: tuple[str, str] = ("", "")
    transposed: bool = False  # the layers' float matrices are stored [K, N]
    ignored: str = r"rotary_emb\.inv_freq$"  # tensors that do not affect the logits


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: tuple[Layer, ...]
    heads: int
    kv_heads: int
    head_size: int
    context: int
    epsilon: float
    activation: str
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    gated: bool = True
    layer_norm: bool = False  # with a mean and a bias, and not RMS
    norm_offset: float = 0.0  # added to every gain
    head_norms: bool = False  # of each query and key
    value_norm: bool = False  # with those, also of each value, without gains
    whole_norms: bool = False  # one over all of a token's queries, and one over its keys
    output_gate: bool = False  # q_proj also gives a gate for each head's result
    sinks: bool = False
    scale_growth: float = 0.0  # as in CachedAttention
    growth_period: int = 1
    softcap: float = 0.0
    layer_input_size: int = 0  # of an embedding that each layer gets for itself
    layer_scalars: bool = False  # each layer multiplies the stream by a number
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each attention and MLP adds
    logits_scale: float = 1.0
    logits_softcap: float = 0.0
    experts: Experts | None = None
    latent: Latent | None = None
    names: Names = Names()

    @property
    def long_after(self) -> int:
        """The length past which the rotary frequencies change, or 0."""
        return max(layer.rotary.long_after if layer.rotary else 0 for layer in self.layers)
