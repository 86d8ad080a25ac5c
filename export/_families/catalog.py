"""The families by model_type."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep.export._families import dense, sparse
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.llama import llama


@dataclass(frozen=True)
class Family:
    architecture: str
    read: Callable[[ConfigFields], DecoderConfig]


FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama),
    "mistral": Family("MistralForCausalLM", dense.mistral),
    # transformers gives this type to a Mistral config that has layer_types.
    "ministral": Family("MistralForCausalLM", dense.ministral),
    "qwen2": Family("Qwen2ForCausalLM", dense.qwen2),
    "qwen3": Family("Qwen3ForCausalLM", dense.qwen3),
    "gemma2": Family("Gemma2ForCausalLM", dense.gemma2),
    "gemma3_text": Family("Gemma3ForCausalLM", dense.gemma3),
    "gemma3": Family("Gemma3ForConditionalGeneration", dense.gemma3),
    "phi3": Family("Phi3ForCausalLM", dense.phi3),
    "gpt2": Family("GPT2LMHeadModel", dense.gpt2),
    "granite": Family("GraniteForCausalLM", dense.granite),
    "granitemoe": Family("GraniteMoeForCausalLM", sparse.granite_moe),
    "mixtral": Family("MixtralForCausalLM", sparse.mixtral),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", sparse.qwen3_moe),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", sparse.deepseek_v2),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", sparse.deepseek_v3),
}

# Any family's code in transformers may obey these.
_ONLY_VALUES = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "per_layer_config": None,
}


def family_of(name: str, config: Mapping[str, Any]) -> Family:
    kind = config.get("model_type")
    family = FAMILIES.get(kind) if isinstance(kind, str) else None
    if family is None or config.get("architectures") not in (None, [], [family.architecture]):
        needed = family.architecture if family else f"one of the model types {', '.join(FAMILIES)}"
        raise InputError(
            f"{name} has an unsupported architecture (model_type {kind!r}, architectures "
            f"{config.get('architectures')}); the exporter needs {needed}"
        )
    return family


def read_config(name: str, config: dict[str, Any]) -> tuple[DecoderConfig, list[str]]:
    """From a config that transformers has resolved. Also returns the fields that the family did not read."""
    family, where, own = family_of(name, config), f"the config of {name}", config
    if config["model_type"] == "gemma3":
        # The model with images has a head of its own, whose logits transformers does not cap.
        head = {"final_logit_softcapping": None, "tie_word_embeddings": config.get("tie_word_embeddings")}
        own = ConfigFields(where, config).get("text_config", dict) | head
    fields = ConfigFields(where, own)
    fields.require(_ONLY_VALUES)
    return family.read(fields), fields.unread()
