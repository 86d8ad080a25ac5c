"""adapter_config.json, as PEFT reads it."""

import math
import re
from pathlib import Path

from catlass_ep._base.errors import InputError
from catlass_ep._base.files import Fields
from catlass_ep.export._families.fields import ConfigFields

# The other ways to start training also change the base's weights, and the adapter does not hold that change.
_PLAIN_STARTS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_NOT_IMPLEMENTED = (
    *("layer_replication", "alora_invocation_tokens", "use_qalora"),
    *("arrow_config", "use_bdlora", "kasa_config"),
)
# These serve only training, or say what the adapter's tensors show.
_NOT_NEEDED = (
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *(
        "bias",
        "lora_bias",
        "fan_in_fan_out",
        "ensure_weight_tying",
        "modules_to_tie",
        "target_modules_to_tie",
    ),
    *("revision", "task_type", "auto_mapping", "inference_mode"),
    *("megatron_config", "megatron_core", "qalora_group_size", "velora_config", "monteclora_config"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)


class LoraSettings:
    def __init__(self, path: Path) -> None:
        self._fields = fields = ConfigFields.read(path)
        fields.require({"peft_type": "LORA", **dict.fromkeys(_NOT_IMPLEMENTED)})
        start = str(fields.get("init_lora_weights", object, True))
        if start.lower() not in _PLAIN_STARTS:
            raise InputError(
                f"init_lora_weights in {path} is {start!r}, so the adapter was trained on changed weights; "
                "save it with PEFT's path_initial_model_for_weight_conversion, or export the merged model"
            )
        self.base = str(fields.get("base_model_name_or_path", object, ""))
        self.uses_dora = fields.flag("use_dora")
        self._uses_rslora = fields.flag("use_rslora")
        self._alpha = fields.positive("lora_alpha", 8)
        self._alphas = fields.get("alpha_pattern", dict, {})
        self._saved_modules = tuple(map(str, fields.get("modules_to_save", list, [])))
        self._parameters = [f".{name}" for name in fields.get("target_parameters", list, [])]
        self._token_indices = fields.get("trainable_token_indices", object, [])
        self.unknown = [key for key in fields.unread() if key not in _NOT_NEEDED]

    def strength(self, target: str, rank: int) -> float:
        """The factor of the update of a module, or of a parameter of ``target_parameters``."""
        where = f"alpha_pattern in {self._fields.where}"
        try:
            key = next((key for key in self._alphas if re.fullmatch(rf"(.*\.)?({key})", target)), None)
        except re.error as error:
            raise InputError(f"{where} has a key that is no regular expression: {error}") from None
        alpha = self._alpha if key is None else Fields(where, self._alphas).positive(key)
        return alpha / (math.sqrt(rank) if self._uses_rslora else rank)

    def is_copied(self, module: str) -> bool:
        """Whether PEFT trains a copy of the module, which is then tied to nothing."""
        return module.endswith(self._saved_modules)

    def targeted_parameters(self, module: str) -> list[str]:
        """The full names of the module's parameters that have an update, the outermost wrapper's first."""
        parameters = ("down_proj", "gate_up_proj") if module.endswith(".experts") else ("weight",)
        names = (f"{module}.{parameter}" for parameter in parameters)
        return [name for name in names if f".{name}".endswith(tuple(self._parameters))]

    def trained_tokens(self, module: str) -> list[int]:
        """The rows of an embedding or of the output layer that the adapter replaces."""
        indices = self._token_indices
        if isinstance(indices, dict):
            indices = next((rows for name, rows in indices.items() if module.endswith(name)), [])
        key = "trainable_token_indices"
        return Fields(self._fields.where, {key: indices}).token_ids(key)
