"""A decoder's source in torch: its predictions, and what each matrix's rounding costs."""

import copy
import importlib.util
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from catlass_ep._base.arrays import Array, as_array
from catlass_ep._base.errors import InputError
from catlass_ep._base.progress import track
from catlass_ep._engine.divergence import divergence_of_change, label_gradient
from catlass_ep._model.folder import is_hub_id
from catlass_ep._tools.compare.flat_model import FlatModel
from catlass_ep._tools.compare.matrices import Match, match_matrices
from catlass_ep._tools.compare.pieces import layer_of
from catlass_ep._tools.compare.results import Effect, bounded

# Gradients cost three times a plain run, and a ranking needs fewer tokens than a mean does.
_RANKED_WINDOWS = 4


class Source:
    def __init__(self, source: Any, vocabulary: int) -> None:
        try:
            import torch
            import transformers
        except ImportError as error:
            raise InputError(f"a source model needs {error.name}: install catlass-ep[export]") from None
        self._torch = torch
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__
        model: Any
        if isinstance(source, str | os.PathLike):
            has_adapter = not is_hub_id(source) and os.path.exists(
                os.path.join(source, "adapter_config.json")
            )
            if has_adapter and not importlib.util.find_spec("peft"):
                raise InputError(
                    f"the source {source} has an adapter, which transformers reads only with peft"
                )
            try:
                model = _auto_class(transformers, source).from_pretrained(
                    source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
                )
            except (OSError, ValueError) as error:
                raise InputError(f"cannot load the source {source}: {str(error).splitlines()[0]}") from None
        elif isinstance(source, torch.nn.Module) and hasattr(source, "get_input_embeddings"):
            model = copy.deepcopy(source).float()
        else:
            raise InputError(f"the source is a {self.name}; give a folder, a hub id or a transformers model")
        self._model: Any = model.eval().requires_grad_(False)
        if (found := len(self._model.get_input_embeddings().weight)) != vocabulary:
            raise InputError(f"the source {self.name} has {found} tokens, but the model has {vocabulary}")
        self._linears = {name: m for name, m in self._model.named_modules() if isinstance(m, torch.nn.Linear)}

    def logits(self, window: Sequence[int]) -> Array:
        return as_array(self._model(self._torch.tensor([window]), use_cache=False).logits[0])

    def matrix_effects(self, flat: FlatModel, windows: Sequence[Sequence[int]]) -> list[Effect]:
        """Estimated from gradients, for each matrix that the graph holds quantized."""
        matches = match_matrices(flat, {name: as_array(m.weight) for name, m in self._linears.items()})
        totals = dict.fromkeys(matches, 0.0)
        hooks = [
            self._linears[name].register_forward_hook(self._watcher(name, match, totals))
            for name, match in matches.items()
        ]
        embedding = self._model.get_input_embeddings()
        hooks.append(embedding.register_forward_hook(lambda module, ids, rows: rows.requires_grad_()))
        random, windows = np.random.default_rng(0), windows[:_RANKED_WINDOWS]
        try:
            for window in track(windows if matches else [], "Ranking matrices"):
                with self._torch.enable_grad():
                    logits = self._model(self._torch.tensor([window]), use_cache=False).logits
                logits.backward(self._torch.from_numpy(label_gradient(as_array(logits), random)))
        finally:
            for hook in hooks:
                hook.remove()
        tokens = sum(map(len, windows))
        effects = [
            Effect(layer_of(n), n.rpartition(".")[2], bounded(kl / tokens)) for n, kl in totals.items()
        ]
        return sorted(effects, key=lambda effect: -effect.kl)

    def _watcher(self, name: str, match: Match, totals: dict[str, float]) -> Callable[..., None]:
        def on_forward(module: Any, inputs: tuple[Any, ...], output: Any) -> None:
            x = inputs[0].detach()

            def on_backward(gradient: Any) -> None:
                change = x @ (self._torch.from_numpy(match.matrix()) - module.weight).T
                # A layer of experts drops the axis of the sequence.
                rows = (as_array(x).reshape(1, -1, x.shape[-1]) for x in (gradient, change))
                totals[name] += divergence_of_change(*rows).sum()

            output.register_hook(on_backward)

        return on_forward


def _auto_class(transformers: Any, source: str | os.PathLike[str]) -> Any:
    """Some models that see images have no class for their text part alone."""
    config, _ = transformers.PreTrainedConfig.get_config_dict(source)
    types = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    only_with_images = "vision_config" in config and config.get("model_type") not in types
    return transformers.AutoModelForImageTextToText if only_with_images else transformers.AutoModelForCausalLM


def by_layer(effects: Sequence[Effect]) -> list[Effect]:
    totals: dict[str, float] = defaultdict(float)
    for effect in effects:
        totals[effect.layer] += effect.kl
    return sorted((Effect(layer, "", kl) for layer, kl in totals.items()), key=lambda effect: -effect.kl)
