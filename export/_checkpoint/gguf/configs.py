"""Translates a GGUF file's settings into a config of transformers, with llama.cpp's defaults.

The config has every field that its family reads, since importing transformers for its defaults takes seconds.
"""

from collections.abc import Callable, Mapping
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep._model.folder import MOST_LAYERS
from catlass_ep.export._checkpoint.gguf.file import Tensor
from catlass_ep.export._families.fields import ConfigFields

Config = dict[str, Any]

# These repeat a tensor's shape, or do not bear on a text's logits.
_NOT_NEEDED = (
    *("vocab_size", "feed_forward_length", "expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("attention.value_length", "attention.value_length_swa", "expert_group_used_count"),
    *("rope.dimension_sections", "expert_count", "expert_used_count", "leading_dense_block_count"),
)
# llama.cpp ignores yarn_attn_factor, which its converter also fills from a field that transformers ignores.
_YARN_KEYS = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
    "yarn_log_multiplier": "mscale_all_dim",
}
_KINDS = {False: "full_attention", True: "sliding_attention"}


class Settings(ConfigFields):
    """Those of the file's architecture, without its name in front."""

    def __init__(self, where: str, content: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        whole = ConfigFields(where, dict(content))
        whole.require({"general.type": "model"})
        self.architecture = whole.choice("general.architecture", _ARCHITECTURES)
        self.tensors = tensors
        # Such weights were rotated in a way that the graph would have to undo.
        whole.require({key: None for key in content if "hadamard" in key})
        start = f"{self.architecture}."
        super().__init__(where, {k.removeprefix(start): x for k, x in content.items() if k.startswith(start)})
        self.require({"attention.causal": True, "pooling_type": 0})
        if self.count_or_zero("expert_group_count"):
            self.require({"expert_group_count": 1})
        self._read |= set(_NOT_NEEDED)
        # The last blocks may predict further tokens, and then take no part in the logits.
        self.layers = self.count("block_count", most=MOST_LAYERS) - self.count_or_zero("nextn_predict_layers")
        self.head_size = self.count(
            "attention.key_length", self.count("embedding_length") // self.count("attention.head_count")
        )

    def size_of(self, tensor: str, axis: int = -1) -> int:
        """In the first layer that has this tensor, or 0."""
        names = (f"blk.{index}.{tensor}" for index in range(self.layers))
        return next((self.tensors[name].shape[axis] for name in names if name in self.tensors), 0)

    def layers_with(self, tensor: str) -> list[bool]:
        return [f"blk.{index}.{tensor}" in self.tensors for index in range(self.layers)]

    def for_layers(self, key: str, default: Any = None) -> list[int]:
        """The file gives one number for all layers, or a list."""
        value = self.get(key, object, default)
        values: list[Any] = value[: self.layers] if isinstance(value, list) else [value] * self.layers
        if len(values) != self.layers or not all(isinstance(x, int) for x in values):
            raise InputError(f"{key} in {self.where} must be a whole number, or {self.layers} of them")
        return values

    def rope(self) -> Config:
        # Files from before the scalings had a type have only a linear factor, the oldest under another key.
        kind = self.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
        old_factor = self.get("rope.scale_linear", object, 0.0)
        self.assume(**{"rope.scaling.factor": self.get("rope.scaling.factor", object, old_factor)})
        factor = self.positive_or_zero("rope.scaling.factor") or 1.0
        rope: Config = {"rope_type": "default", "rope_theta": self.positive("rope.freq_base", 1e4)}
        if kind != "none" and factor != 1:
            rope |= {"rope_type": "yarn" if kind == "yarn" else "linear", "factor": factor}
        for key, name in _YARN_KEYS.items():
            if (value := self.get(f"rope.scaling.{key}", object, ())) != ():
                rope[name] = value
        if any(name.startswith("rope_factors_") for name in self.tensors):
            rope |= self._longrope(rope.pop("factor", 1.0))
        if (turned := self.count("rope.dimension_count", self.head_size)) != self.head_size:
            # transformers rounds the product down.
            rope["partial_rotary_factor"] = (turned + 0.5) / self.head_size
        return rope | ({"mscale": 1.0} if "mscale_all_dim" in rope else {})

    def _longrope(self, linear_factor: float) -> Config:
        self.choice("rope.scaling.type", ("none", "linear", "longrope"), "longrope")
        # The magnitude is rope.scaling.attn_factor, as under every scaling.
        rope: Config = {"rope_type": "longrope", "attention_factor": 1.0}
        for length in ("long", "short"):
            factors = self.tensors[f"rope_factors_{length}.weight"].floats()
            rope[f"{length}_factor"] = (factors * linear_factor).tolist()
        return rope

    def windows(self, period: int, default_window: int = 0) -> Config:
        """Unless the file lists them, all layers have a window but the last of each ``period``."""
        window = self.count("attention.sliding_window", default_window, lowest=0)
        pattern = self.get("attention.sliding_window_pattern", object, period)
        if isinstance(pattern, int):
            sliding = [pattern == 0 or (index + 1) % pattern for index in range(self.layers)]
        else:
            sliding = self.for_layers("attention.sliding_window_pattern")
        turned = self.count("attention.key_length_swa", self.head_size)
        self.require({"rope.dimension_count_swa": turned})
        return {"sliding_window": window or 1, "layer_types": [_KINDS[bool(window and x)] for x in sliding]}

    def no_windows(self) -> Config:
        return {"layer_types": ["full_attention"] * self.layers}

    def require_one_rope(self) -> None:
        """For a family whose layers with a window turn as the others do."""
        self.require({"rope.freq_base_swa": self.rope()["rope_theta"]})

    def recurrent(self, tensor: str, kind: str) -> Config:
        return {"layer_types": [kind if has else "full_attention" for has in self.layers_with(tensor)]}

    def experts(self, count_key: str, width_key: str) -> Config:
        return {
            count_key: self.count("expert_count"),
            width_key: self.size_of("ffn_down_exps.weight"),
            "num_experts_per_tok": self.count("expert_used_count"),
        }


def hf_config(file: Settings) -> Config:
    if (table := file.tensors.get("token_embd.weight")) is None:
        raise InputError(f"{file.where} has no tensor 'token_embd.weight', so it is no language model")
    common = {
        "vocab_size": table.shape[0],
        "hidden_size": file.count("embedding_length"),
        "intermediate_size": file.size_of("ffn_down.weight") or 1,
        "hidden_act": "silu",
        "num_hidden_layers": file.layers,
        "num_attention_heads": (heads := file.count("attention.head_count")),
        "num_key_value_heads": max(file.for_layers("attention.head_count_kv", heads), default=0) or heads,
        "head_dim": file.head_size,
        "max_position_embeddings": file.count("context_length"),
        "rms_norm_eps": file.positive("attention.layer_norm_rms_epsilon"),
        "rope_parameters": file.rope(),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": any(file.layers_with("attn_output.bias")),
        "mlp_bias": any(file.layers_with("ffn_down.bias")),
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }
    return common | _ARCHITECTURES[file.architecture](file)


def _llama(file: Settings) -> Config:
    if not file.count_or_zero("expert_count"):
        return {"model_type": "llama"}
    return {"model_type": "mixtral", **file.experts("num_local_experts", "intermediate_size")}


def _qwen3_moe(file: Settings) -> Config:
    experts = file.experts("num_local_experts", "moe_intermediate_size")
    return {"model_type": "qwen3_moe", "norm_topk_prob": True, "decoder_sparse_step": 1, **experts}


def _qwen3_5(file: Settings) -> Config:
    file.assume(**{"attention.recurrent_layers": None, "full_attention_interval": None})
    return {
        "model_type": "qwen3_5_text",
        "rope_parameters": {"partial_rotary_factor": 1.0} | file.rope(),
        **file.recurrent("ssm_a", "linear_attention"),
        "linear_conv_kernel_dim": file.count("ssm.conv_kernel"),
        "linear_num_key_heads": file.count("ssm.group_count"),
        "linear_key_head_dim": file.count("ssm.state_size"),
        "linear_num_value_heads": file.count("ssm.time_step_rank"),
        "linear_value_head_dim": file.count("ssm.inner_size") // file.count("ssm.time_step_rank"),
    }


def _qwen3_5_moe(file: Settings) -> Config:
    return _qwen3_5(file) | {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": file.size_of("ffn_down_shexp.weight"),
        **file.experts("num_experts", "moe_intermediate_size"),
    }


def _gemma(file: Settings, layers_of_27b: int) -> Config:
    """The file lacks the scale of the scores, which is unusual only in the models of 27B."""
    usual = file.count("embedding_length") // file.count("attention.head_count")
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": usual if file.layers == layers_of_27b else file.head_size,
        "final_logit_softcapping": file.positive_or_zero("final_logit_softcapping") or None,
    }


def _gemma2(file: Settings) -> Config:
    file.require_one_rope()
    return {
        "model_type": "gemma2",
        **_gemma(file, 46),
        **file.windows(2, 4096),
        "attn_logit_softcapping": file.positive("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": file.positive("final_logit_softcapping", 30.0),
    }


def _ropes_by_type(file: Settings, sliding_theta: float = 1e4) -> Config:
    """The layers with a window are never scaled."""
    sliding = {"rope_type": "default", "rope_theta": file.positive("rope.freq_base_swa", sliding_theta)}
    return {"rope_parameters": {"full_attention": file.rope(), "sliding_attention": sliding}}


def _gemma3(file: Settings) -> Config:
    return {"model_type": "gemma3_text"} | _gemma(file, 62) | file.windows(6) | _ropes_by_type(file)


def _gemma4(file: Settings) -> Config:
    file.require({"rope.dimension_count": file.head_size})
    config = _gemma(file, 0) | file.windows(6)
    kv_heads = file.for_layers("attention.head_count_kv")
    full = [index for index, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
    widths, shared = file.for_layers("feed_forward_length"), file.count_or_zero("attention.shared_kv_layers")
    config |= _ropes_by_type(file) | {
        "model_type": "gemma4_text",
        "head_dim": file.count("attention.key_length_swa"),
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {"head_dim": file.head_size, "num_key_value_heads": kv_heads[index]} for index in full
        },
        "attention_k_eq_v": file.layers_with("attn_k.weight") != file.layers_with("attn_v.weight"),
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": file.count_or_zero("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": file.tensors["token_embd.weight"].shape[0],
    }
    if file.count_or_zero("expert_count"):
        config |= file.experts("num_experts", "moe_intermediate_size")
        config |= {"enable_moe_block": True, "top_k_experts": config.pop("num_experts_per_tok")}
    return config


def _phi3(file: Settings) -> Config:
    return {
        "model_type": "phi3",
        "sliding_window": file.count_or_zero("attention.sliding_window") or None,
        "original_max_position_embeddings": file.count(
            "rope.scaling.original_context_length", file.count("context_length")
        ),
    }


def _granite(file: Settings) -> Config:
    has_experts = file.count_or_zero("expert_count")
    return {
        "model_type": "granitemoe" if has_experts else "granite",
        "attention_multiplier": file.positive_or_zero("attention.scale") or file.head_size**-0.5,
        "embedding_multiplier": file.positive_or_zero("embedding_scale") or 1.0,
        "residual_multiplier": file.positive_or_zero("residual_scale") or 1.0,
        "logits_scaling": file.positive_or_zero("logit_scale") or 1.0,
        **(file.experts("num_local_experts", "intermediate_size") if has_experts else {}),
    }


def _granite4(file: Settings) -> Config:
    inner, heads = file.count("ssm.inner_size"), file.count("ssm.time_step_rank")
    return {
        "num_local_experts": 0,
        **_granite(file),
        "model_type": "granitemoehybrid",
        **file.recurrent("ssm_a", "linear_attention"),
        "position_embedding_type": "rope" if file.flag("rope.scaling.finetuned", True) else "nope",
        "shared_intermediate_size": file.size_of("ffn_down_shexp.weight") or file.size_of("ffn_down.weight"),
        "mamba_expand": inner // file.count("embedding_length"),
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_d_conv": file.count("ssm.conv_kernel"),
        "mamba_d_state": file.count("ssm.state_size"),
        "mamba_n_groups": file.count("ssm.group_count"),
        "mamba_conv_bias": any(file.layers_with("ssm_conv1d.bias")),
    }


def _lfm2(file: Settings) -> Config:
    return {
        "model_type": "lfm2",
        **file.recurrent("shortconv.conv.weight", "conv"),
        "norm_eps": file.positive("attention.layer_norm_rms_epsilon"),
        "conv_L_cache": file.count("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(file: Settings) -> Config:
    file.require({"expert_gating_func": 2})  # the sigmoid
    return _lfm2(file) | {
        "model_type": "lfm2_moe",
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "num_dense_layers": sum(file.layers_with("ffn_down.weight")),
        "use_expert_bias": any(file.layers_with("exp_probs_b.bias")),
        **file.experts("num_experts", "moe_intermediate_size"),
    }


def _gpt_oss(file: Settings) -> Config:
    file.require_one_rope()
    return file.windows(2) | {
        "model_type": "gpt_oss",
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "rope_parameters": {"truncate": False} | file.rope(),
        **file.experts("num_local_experts", "intermediate_size"),
    }


def _smollm3(file: Settings) -> Config:
    turns = file.for_layers("attention.rope_pattern", [(index + 1) % 4 for index in range(file.layers)])
    return {"model_type": "smollm3", "no_rope_layers": [int(bool(x)) for x in turns], **file.no_windows()}


def _mistral3(file: Settings) -> Config:
    if not (growth := file.positive_or_zero("attention.temperature_scale")):
        return {"model_type": "llama"}
    rope = {"original_max_position_embeddings": file.count("context_length"), "llama_4_scaling_beta": growth}
    return {"model_type": "ministral3", "rope_parameters": rope | file.rope()}


def _olmo(file: Settings) -> Config:
    return {"model_type": "olmo3"} | file.windows(4) | _ropes_by_type(file, file.rope()["rope_theta"])


_ARCHITECTURES: dict[str, Callable[[Settings], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda file: {"model_type": "qwen2", **file.no_windows()},
    "qwen3": lambda file: {"model_type": "qwen3", **file.no_windows()},
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    "granite": _granite,
    "granitemoe": _granite,
    "granitehybrid": _granite4,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
    "gpt-oss": _gpt_oss,
    "smollm3": _smollm3,
    "olmo2": _olmo,
}
