"""Gives a GGUF file's tensors the names of transformers, and undoes what the converter did to them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from catlass_ep._base.arrays import Array
from catlass_ep.export._checkpoint.gguf.file import Tensor
from catlass_ep.export._families.description import (
    AttentionSettings,
    DecoderConfig,
    GatedDeltaSettings,
    Layer,
    Mamba2Settings,
    Names,
)

# For these, the converter puts the two elements that the rotary embedding turns together side by side.
PAIRED = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid")
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.+)")
_MIXER_MODULES: dict[type, str] = {GatedDeltaSettings: "linear_attn", Mamba2Settings: "mamba"}
_PROJECTIONS = ("gate", "up", "down")


def as_stored(config: DecoderConfig) -> DecoderConfig:
    """The same model, with no matrices fused and with its norms' offsets within their gains."""
    names = config.names
    mlp_in = names.mlp_in if len(names.mlp_in) == 2 else Names.mlp_in
    for index, layer in enumerate(config.layers):
        if layer.mlp.experts:
            config = config.with_mlp([index], experts=replace(layer.mlp.experts, interleaved=False))
    return replace(config, norm_offset=0.0, names=replace(names, qkv=Names.qkv, mlp_in=mlp_in))


def with_paired_rotary(config: DecoderConfig) -> DecoderConfig:
    """The same model, with queries and keys in the file's order, so that their rows need not be moved."""
    # Layers that share a rotary embedding go on sharing it, so that the graph holds its table once.
    paired = {x.rotary: replace(x.rotary, interleaved=True) for x in config.attentions if x.rotary}
    for index, layer in enumerate(config.layers):
        if isinstance(layer.mixer, AttentionSettings) and layer.mixer.rotary:
            config = config.with_attention([index], rotary=paired[layer.mixer.rotary])
    return config


def renamed(stored: Mapping[str, Tensor], config: DecoderConfig, separates_pairs: bool) -> dict[str, Tensor]:
    """A tensor that is not known keeps its name, for the error about unused tensors to show."""
    outer = {
        "token_embd": "model.embed_tokens",
        "output": "lm_head",
        **dict.fromkeys(["output_norm", "token_embd_norm"], f"model.{config.names.final_norm}"),
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
    }
    found: dict[str, Tensor] = {}
    by_layer: dict[int, dict[str, Tensor]] = {}
    for name, tensor in stored.items():
        if within := _IN_LAYER.fullmatch(name):
            by_layer.setdefault(int(within[1]), {})[within[2]] = tensor
        elif not name.startswith("rope_"):
            found[_looked_up(name, outer) or name] = tensor
    for index, layer in enumerate(config.layers):
        tensors = by_layer.get(index, {})
        names = _layer_names(config.names, layer)
        _split_fused(tensors, layer)
        if not isinstance(layer.mixer, AttentionSettings):
            _restore_recurrence(tensors, layer)
        elif separates_pairs:
            _separate_pairs(tensors, layer.mixer.head_size)
        for name, tensor in _single_experts(tensors, layer).items():
            new = _looked_up(name, names)
            found[f"model.layers.{index}.{new}" if new else f"blk.{index}.{name}"] = tensor
    return found


def _looked_up(name: str, names: Mapping[str, str]) -> str | None:
    """``names`` has whole names, and those of modules."""
    module, _, parameter = name.rpartition(".")
    return names.get(name) or (names.get(module) and f"{names[module]}.{parameter}")


def _layer_names(names: Names, layer: Layer) -> dict[str, str]:
    experts = layer.mlp.experts
    mixer = _MIXER_MODULES.get(type(layer.mixer), names.attention)
    mlp = dict(zip(_PROJECTIONS, (*names.mlp_in, names.mlp_out), strict=True))
    found = {
        "attn_norm": names.norms_before[0],
        "ffn_norm": names.norms_before[1],
        "post_attention_norm": names.norms_after[0] or names.norms_before[1],
        "post_ffw_norm": names.norms_after[1],
        **{f"attn_{kind}": f"{mixer}.{kind}_proj" for kind in "qkv"},
        "attn_output": f"{mixer}.{names.attention_out}",
        "attn_q_norm": f"{mixer}.{names.head_norms[0]}",
        "attn_k_norm": f"{mixer}.{names.head_norms[1]}",
        "attn_sinks.weight": f"{mixer}.sinks",
        **{f"ffn_{kind}": f"{names.mlp}.{name}" for kind, name in mlp.items()},
        **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
        **{f"ssm_{name}": f"{mixer}.{name}" for name in ("conv1d", "norm")},
        **{f"ssm_{name}": f"{mixer}.{name}_proj" for name in ("in", "out")},
        "attn_qkv": f"{mixer}.in_proj_qkv",
        "attn_gate": f"{mixer}.in_proj_z",
        "ssm_alpha": f"{mixer}.in_proj_a",
        "ssm_beta": f"{mixer}.in_proj_b",
        "ssm_a": f"{mixer}.A_log",
        "ssm_d": f"{mixer}.D",
        "ssm_dt.bias": f"{mixer}.dt_bias",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    }
    if experts is None:
        return found
    shared = experts.shared.format(layer="", mixture="mlp").lstrip(".")
    stack = "experts" if experts.beside_dense else "mlp.experts"
    return found | {
        "ffn_gate_inp": "router.proj" if experts.beside_dense else "mlp.gate",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "exp_probs_b.bias": "mlp.expert_bias",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        **{f"ffn_{kind}_shexp": f"{shared}.{name}" for kind, name in mlp.items()},
        **{f"ffn_{kind}_exps.bias": f"{stack}.{kind}_proj_bias" for kind in ("gate_up", "down")},
        **{
            f"ffn_{kind}_exps.{index}": f"{stack}.{index}.{kind}_proj"
            for kind in _PROJECTIONS
            for index in range(experts.count)
        },
        **{f"post_ffw_norm_{part}": f"post_feedforward_layernorm_{part}" for part in (1, 2)},
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    }


def _split_fused(tensors: dict[str, Tensor], layer: Layer) -> None:
    def split(fused: str, parts: Sequence[str], last_size: int = 0, axis: int = 0) -> None:
        """All parts but the first have ``last_size`` rows. Without that, two parts are equal."""
        for end in (".weight", ".bias"):
            if tensor := tensors.pop(fused + end, None):
                rows = tensor.shape[axis]
                size = last_size or rows // 2
                ends = [rows - size * later for later in reversed(range(len(parts)))]
                for part, start, stop in zip(parts, [0, *ends], ends, strict=False):
                    tensors[part + end] = tensor[(*[slice(None)] * axis, slice(start, stop))]

    if isinstance(layer.mixer, AttentionSettings):
        split("attn_qkv", ["attn_q", "attn_k", "attn_v"], layer.mixer.kv_heads * layer.mixer.head_size)
    elif isinstance(layer.mixer, GatedDeltaSettings):
        split("attn_qkv_gate", ["attn_qkv", "attn_gate"], layer.mixer.heads * layer.mixer.value_size)
        split("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])
    if "ffn_gate.weight" not in tensors:
        split("ffn_up", ["ffn_gate", "ffn_up"])
    split("ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"], axis=1)


def _separate_pairs(tensors: dict[str, Tensor], head_size: int) -> None:
    for name in tensors.keys() & {f"attn_{kind}.{end}" for kind in "qk" for end in ("weight", "bias")}:
        tensors[name] = tensors[name][separated_rows(tensors[name].shape[0], head_size)]


def separated_rows(rows: int, head_size: int) -> Array:
    """For each row of transformers' queries or keys, its number in a file that has pairs."""
    return np.arange(rows).reshape(-1, head_size // 2, 2).mT.ravel()


def _restore_recurrence(tensors: dict[str, Tensor], layer: Layer) -> None:
    changes: dict[str, Callable[[Array], Array]] = {
        "ssm_a": lambda factors: np.log(-factors.ravel()),
        **dict.fromkeys(["ssm_d", "ssm_norm.weight"], np.ravel),
        **dict.fromkeys(["ssm_conv1d.weight", "shortconv.conv.weight"], lambda taps: taps[:, None]),
    }
    for name in tensors.keys() & changes:
        tensors[name] = tensors[name].changed(changes[name])
    if isinstance(layer.mixer, GatedDeltaSettings):
        _group_value_heads(tensors, layer.mixer)


def _group_value_heads(tensors: dict[str, Tensor], sizes: GatedDeltaSettings) -> None:
    """llama.cpp deals the value heads to the key heads in turn. transformers gives each a run of them."""
    heads = np.arange(sizes.heads).reshape(-1, sizes.key_heads).T.ravel()
    if np.array_equal(heads, np.arange(sizes.heads)):
        return
    values: Array = (heads[:, None] * sizes.value_size + np.arange(sizes.value_size)).ravel()
    keys = 2 * sizes.key_heads * sizes.key_size
    orders = {
        **dict.fromkeys(["attn_qkv.weight", "ssm_conv1d.weight"], np.append(np.arange(keys), keys + values)),
        **dict.fromkeys(["ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"], heads),
        "attn_gate.weight": values,
    }
    for name, order in orders.items():
        # One of another size is left for the check of shapes.
        if name in tensors and tensors[name].shape[0] == len(order):
            tensors[name] = tensors[name][order]
    if (name := "ssm_out.weight") in tensors and tensors[name].shape[-1] == len(values):
        tensors[name] = replace(tensors[name], columns=values)


def _single_experts(tensors: dict[str, Tensor], layer: Layer) -> dict[str, Tensor]:
    """The gate and the up projection may differ in type, so each expert's matrices stand alone."""
    if gate := tensors.pop("ffn_gate_exps.bias", None):
        up = tensors.pop("ffn_up_exps.bias").floats()
        tensors["ffn_gate_up_exps.bias"] = gate.changed(lambda values: np.hstack([values, up]))
    if (share := tensors.get("ffn_gate_inp_shexp.weight")) and len(share.shape) == 1:
        tensors["ffn_gate_inp_shexp.weight"] = share.changed(np.atleast_2d)
    for kind in _PROJECTIONS if layer.mlp.experts else ():
        if stack := tensors.pop(f"ffn_{kind}_exps.weight", None):
            tensors |= {f"ffn_{kind}_exps.{index}.weight": stack[index] for index in range(stack.shape[0])}
    return tensors
