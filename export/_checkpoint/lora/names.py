"""An adapter names weights as a loaded model does, and transformers saves some under other names."""

import re
from typing import NamedTuple

HEAD = "lm_head.weight"
EMBEDDINGS = (
    *("embed_tokens.weight", "wte.weight"),
    *("embeddings.word_embeddings.weight", "embeddings.tok_embeddings.weight"),
)
# The root depends on the class that loaded or saved the model: with or without images, or a head.
_ROOT = re.compile(r"^((model|language_model|text_model|transformer|bert|roberta|mpnet)\.)+")
_SAVED_AND_LOADED = {
    ".block_sparse_moe.": ".mlp.",
    ".mlp.input_linear.weight": ".mlp.experts.gate_up_proj",
    ".mlp.output_linear.weight": ".mlp.experts.down_proj",
    ".router.layer.": ".router.",
    "vision_tower.vision_model.": "vision_tower.",
    "vision_embedder.": "embed_vision.",
    "embed_vision.multimodal_embedder.": "embed_vision.",
}
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,9})\.(gate_proj|up_proj|down_proj|w[123])\.weight")
_HALVES = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


def common_name(name: str) -> str:
    """The same for a weight in an adapter and in any checkpoint of its model."""
    name = _ROOT.sub("", name)
    for saved, loaded in _SAVED_AND_LOADED.items():
        name = name.replace(saved, loaded)
    return name


class ExpertPlace(NamedTuple):
    """Where one expert's matrix lies in the parameter that holds those of all experts."""

    parameter: str
    expert: int
    half: int | None  # the gate's rows come before the up projection's


def expert_place(name: str) -> ExpertPlace | None:
    if not (match := _ONE_EXPERT.fullmatch(name)):
        return None
    half = _HALVES.get(match[3])
    return ExpertPlace(f"{match[1]}.{'down_proj' if half is None else 'gate_up_proj'}", int(match[2]), half)
