"""Adapters that PEFT itself trains and saves."""

import warnings

import peft
import torch
import transformers

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


def adapted(base, settings, folder, vocabulary=None, **saving):
    """Saves the base and a trained adapter in folders of those names, and returns the adapted model."""
    if not (folder / "base").exists():
        base.save_pretrained(folder / "base")
    base = type(base).from_pretrained(folder / "base", attn_implementation="eager")
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, **ATTENTION} | settings))
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter", **saving)
    return model.eval()


def three_adapters(checkpoint, tmp_path_factory):
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    kinds = [
        {"target_modules": "all-linear"},
        {"r": 20},
        {"r": 1, "target_modules": ["lm_head", "gate_proj"]},
    ]
    folders = [tmp_path_factory.mktemp("lora") for _ in kinds]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for settings, folder in zip(kinds, folders, strict=True):
            adapted(base, settings, folder, save_embedding_layers=False)
    return [folder / "adapter" for folder in folders]
