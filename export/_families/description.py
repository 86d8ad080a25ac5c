"""What the graph builder needs to know of a decoder, whatever its family."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from catlass_ep.custom_ops._definition import Array


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: Array
    scale: float = 1.0
    interleaved: bool = False
    context: int = 0  # the length that the scaling was made for
    # A sequence of more than long_after tokens takes these for all its positions.
    long_frequencies: Array | None = None
    long_after: int = 0


@dataclass(frozen=True, kw_only=True)
class AttentionSettings:
    heads: int
    kv_heads: int
    head_size: int
    rotary: Rotary | None
    qkv_bias: bool
    out_bias: bool
    # These five are attributes of PagedAttention, which explains them.
    window: int = 0
    scale: float = 0.0
    softcap: float = 0.0
    scale_growth: float = 0.0
    growth_period: int = 1
    head_norms: bool = False  # a norm of each query and of each key
    value_norm: bool = False  # with head_norms, also a norm of each value, without gains
    whole_norms: bool = False  # one norm over all of a token's queries, and one over its keys
    output_gate: bool = False  # q_proj also gives a gate for each head's result
    sinks: bool = False
    keys_as_values: bool = False  # one projection gives both
    cache_of: int | None = None  # the layer whose keys and values this one reads, in place of making any


@dataclass(frozen=True, kw_only=True)
class EncoderAttentionSettings(AttentionSettings):
    """Attention over whole texts, without a cache. Unless it is causal, a window reaches both ways."""

    causal: bool


@dataclass(frozen=True, kw_only=True)
class LatentSettings:
    """DeepSeek's attention. A query's or key's head has a plain part and a rotary part."""

    heads: int
    q_rank: int  # 0 if queries come from one projection
    kv_rank: int
    plain_size: int
    rope_size: int
    value_size: int
    rotary: Rotary
    scale: float
    has_biases: bool


@dataclass(frozen=True, kw_only=True)
class ShortConvSettings:
    taps: int
    conv_bias: bool = False
    projection_bias: bool = False


@dataclass(frozen=True, kw_only=True)
class LinearAttentionSettings(ShortConvSettings):
    """Linear attention behind a short convolution. The subclass names its rule."""

    key_heads: int
    key_size: int
    heads: int
    value_size: int


class GatedDeltaSettings(LinearAttentionSettings):
    pass


class Mamba2Settings(LinearAttentionSettings):
    pass


@dataclass(frozen=True)
class Experts:
    count: int
    width: int
    routing: Mapping[str, Any]  # the attributes of RouteTokens
    # In these names, {layer}, {mixture} and {router} stand for those modules.
    shared: str = "{mixture}.shared_experts"  # an MLP that every token takes, if it has a width
    shared_width: int = 0
    shared_gate: str = ""  # the sigmoid of this projection weighs the shared MLP
    choice_bias: str = ""
    has_biases: bool = False  # in the router and in each projection
    # The checkpoint holds [experts, K, N], and the gate's columns take turns with the up projection's.
    interleaved: bool = False
    clamping: Mapping[str, float] = field(default_factory=dict)  # attributes of ExpertLinear
    beside_dense: bool = False  # the layer also has its dense MLP, and each of the two has its own norms


@dataclass(frozen=True, kw_only=True)
class MlpSettings:
    width: int
    activation: str
    has_biases: bool
    gated: bool = True
    experts: Experts | None = None


@dataclass(frozen=True)
class Layer:
    mixer: object  # the mixer's settings, whose type is a key of MIXERS in _layers/decoder.py
    mlp: MlpSettings
    name: str = ""  # in the checkpoint, if it does not follow from the layer's index


@dataclass(frozen=True, kw_only=True)
class FurtherTokens:
    """The modules of a layer that predicts the token after the next. It takes no part in the logits."""

    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str  # of the normed embedding, followed by the normed hidden state
    final_norm: str


@dataclass(frozen=True)
class ScoreHead:
    """The modules with which a checkpoint for sequence classification scores a text."""

    pooling: str
    classifier: str
    classifier_bias: bool = True
    dense: str = ""  # before the classifier, if there is one; {root} stands for the encoder's own module
    dense_bias: bool = True
    activation: str = "none"
    norm: str = ""  # after the dense layer's activation


@dataclass(frozen=True)
class Names:
    """The checkpoint's modules. A single name in ``qkv``, or in a gated ``mlp_in``, is a fused matrix."""

    # The first that fits is used. The last three are those of a model that also sees images.
    roots: tuple[str, ...] = ("model.", "language_model.model.", "model.language_model.", "model.text_model.")
    embedding: str = "embed_tokens"
    embedding_norm: str = ""  # if there is one, it also serves as the norm before the first mixer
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


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    vocabulary: int
    hidden: int
    layers: tuple[Layer, ...]
    context: int
    epsilon: float
    tied: bool
    layer_norm: bool = False  # the norms subtract the mean, and are not RMS
    norm_bias: bool = False  # with layer_norm, they also add a bias
    norm_offset: float = 0.0  # added to every gain
    layer_input_size: int = 0  # the width of an embedding that each layer gets for itself
    layer_scalars: bool = False  # each layer multiplies the stream by a number
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what each mixer and MLP adds to the stream
    logits_scale: float = 1.0
    logits_softcap: float = 0.0
    names: Names = Names()
    further_tokens: FurtherTokens | None = None

    @property
    def attentions(self) -> list[AttentionSettings]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSettings)]

    @property
    def experts(self) -> Experts | None:
        """The settings that all layers with experts share."""
        return next((layer.mlp.experts for layer in self.layers if layer.mlp.experts), None)

    @property
    def long_after(self) -> int:
        """The length past which the rotary frequencies change, or 0."""
        rotaries = [getattr(layer.mixer, "rotary", None) for layer in self.layers]
        return max(rotary.long_after if rotary else 0 for rotary in rotaries)

    def with_mixer(self, settings: object, chosen: Iterable[int] | None = None) -> Self:
        """Gives another mixer to the layers of the ``chosen`` indices, or to all."""
        return self._with_layers(chosen, lambda layer: replace(layer, mixer=settings))

    def with_attention(self, chosen: Iterable[int] | None = None, **changes: Any) -> Self:
        """Changes the AttentionSettings of the chosen layers, or of all. Other mixers stay as they are."""

        def change(layer: Layer) -> Layer:
            if not isinstance(layer.mixer, AttentionSettings):
                return layer
            return replace(layer, mixer=replace(layer.mixer, **changes))

        return self._with_layers(chosen, change)

    def with_mlp(self, chosen: Iterable[int] | None = None, **changes: Any) -> Self:
        """Changes the MlpSettings of the chosen layers, or of all."""
        return self._with_layers(chosen, lambda layer: replace(layer, mlp=replace(layer.mlp, **changes)))

    def _with_layers(self, chosen: Iterable[int] | None, change: Callable[[Layer], Layer]) -> Self:
        layers = list(self.layers)
        for index in range(len(layers)) if chosen is None else chosen:
            layers[index] = change(layers[index])
        return replace(self, layers=tuple(layers))
