"""The families by model_type."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from catlass_ep._base.errors import InputError
from catlass_ep.export._families import dense, sparse
from catlass_ep.export._families.bert import BERTS
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._families.fields import ConfigFields
from catlass_ep.export._families.gemma4 import gemma4
from catlass_ep.export._families.gpt_oss import gpt_oss
from catlass_ep.export._families.granite4 import granite4
from catlass_ep.export._families.lfm2 import lfm2, lfm2_moe
from catlass_ep.export._families.llama import llama
from catlass_ep.export._families.ministral3 import ministral3
from catlass_ep.export._families.olmo3 import olmo3
from catlass_ep.export._families.qwen3_5 import qwen3_5, qwen3_5_moe
from catlass_ep.export._families.smollm3 import smollm3


@dataclass(frozen=True)
class Family:
    architecture: str
    # None for a model that also sees images. Its text_config names the family of its text part.
    read: Callable[[ConfigFields], DecoderConfig] | None = None


FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama),
    "mistral": Family("MistralForCausalLM", dense.mistral),
    # transformers gives this type to a Mistral config that has layer_types.
    "ministral": Family("MistralForCausalLM", dense.ministral),
    "ministral3": Family("Ministral3ForCausalLM", ministral3),
    "mistral3": Family("Mistral3ForConditionalGeneration"),
    "mixtral": Family("MixtralForCausalLM", sparse.mixtral),
    "qwen2": Family("Qwen2ForCausalLM", dense.qwen2),
    "qwen3": Family("Qwen3ForCausalLM", dense.qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", sparse.qwen3_moe),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_5),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration"),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_5_moe),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration"),
    "gemma2": Family("Gemma2ForCausalLM", dense.gemma2),
    "gemma3_text": Family("Gemma3ForCausalLM", dense.gemma3),
    "gemma3": Family("Gemma3ForConditionalGeneration"),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4),
    "gemma4": Family("Gemma4ForConditionalGeneration"),
    "gemma4_unified_text": Family("Gemma4UnifiedForCausalLM", gemma4),
    "gemma4_unified": Family("Gemma4UnifiedForConditionalGeneration"),
    "phi3": Family("Phi3ForCausalLM", dense.phi3),
    "gpt2": Family("GPT2LMHeadModel", dense.gpt2),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss),
    "granite": Family("GraniteForCausalLM", dense.granite),
    "granitemoe": Family("GraniteMoeForCausalLM", sparse.granite_moe),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", granite4),
    "lfm2": Family("Lfm2ForCausalLM", lfm2),
    "lfm2_moe": Family("Lfm2MoeForCausalLM", lfm2_moe),
    "olmo3": Family("Olmo3ForCausalLM", olmo3),
    "smollm3": Family("SmolLM3ForCausalLM", smollm3),
    "idefics3": Family("Idefics3ForConditionalGeneration"),
    "smolvlm": Family("SmolVLMForConditionalGeneration"),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", sparse.deepseek_v2),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", sparse.deepseek_v3),
}
# These model types are only ever encoders. encoders.py reads them.
ENCODERS = (*BERTS, "modernbert")

# Any family's code in transformers may obey these. They hold unless the family reads the field itself.
_ONLY_VALUES = {
    "is_causal": True,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "per_layer_config": None,
}
# transformers copies these into rope_parameters, where the families read them.
_ROTARY_FIELDS = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
# The tensors of the parts that take images and sound.
VISION = r"^(model\.)?(visual|vision_(tower|model|embedder)|multi_modal_projector|connector|embed_vision)\."
HEARING = r"^(model\.)?(audio_tower|embed_audio)\."


def family_of(name: str, config: Mapping[str, Any]) -> Family:
    kind, architectures = config.get("model_type"), config.get("architectures")
    found = f"{name} has an unsupported architecture (model_type {kind!r}, architectures {architectures})"
    if (family := FAMILIES.get(kind) if isinstance(kind, str) else None) is None:
        raise InputError(
            f"{found}; the exporter knows the model types {', '.join([*FAMILIES, *ENCODERS])}, and the "
            "section 'A model family' of docs/architecture.md shows how to add one"
        )
    if architectures not in (None, [], [family.architecture]):
        raise InputError(f"{found}; the exporter needs {family.architecture}")
    return family


def read_config(name: str, config: dict[str, Any]) -> tuple[DecoderConfig, list[str]]:
    """From a config that transformers has resolved. Also returns the fields that the family did not read."""
    family, where = family_of(name, config), f"the config of {name}"
    if family.read is None:
        text = ConfigFields(where, config).get("text_config", dict) | {"architectures": None}
        text["tie_word_embeddings"] = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
        if config["model_type"] == "gemma3":
            # The model with images has a head of its own, whose logits transformers does not cap.
            text["final_logit_softcapping"] = None
        decoder, unread = read_config(name, text)
        names = replace(decoder.names, ignored=f"{decoder.names.ignored}|{VISION}|{HEARING}")
        return replace(decoder, names=names), unread
    fields = ConfigFields(where, config)
    decoder = family.read(fields)
    fields.require({key: value for key, value in _ONLY_VALUES.items() if not fields.was_read(key)})
    return decoder, [key for key in fields.unread() if key not in _ROTARY_FIELDS]
