"""A config's fields, with a record of those that were read."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from catlass_ep._base.errors import InputError, check_choice
from catlass_ep._base.files import Fields

# Configs often hold these, although transformers does not declare them. They are not worth a note.
_HARMLESS = re.compile(
    r"_.*|.*(_version|dropout|\.js_config)|unsloth_.*|auto_map|task_specific_params|n_ctx|is_llama_config"
    r"|cache_implementation|quantization_config|transformers_weights|seq_aux|aux_loss_alpha|ep_size"
    r"|sliding_window_pattern|full_attention_interval|mtp_.*|mamba_ssm_dtype"
)


class ConfigFields(Fields):
    def __init__(self, where: str, content: dict[str, Any]) -> None:
        super().__init__(where, content)
        self._read: set[str] = set()

    def _value(self, key: str, default: Any) -> Any:
        self._read.add(key)
        return super()._value(key, default)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.get(key, bool, default)

    def count_or_zero(self, key: str) -> int:
        return self.count(key, 0, lowest=0)

    def positive_or_zero(self, key: str) -> float:
        return self.positive(key) if self._value(key, 0) else 0.0

    def choice(self, key: str, valid: Collection[str], default: str | None = None) -> str:
        return check_choice(f"{key} in {self.where}", self.get(key, str, default), valid)

    def require(self, supported: Mapping[str, Any]) -> None:
        """For fields that would change the result, and of which only one value is implemented."""
        for key, value in supported.items():
            self._read.add(key)
            found = self._content.get(key)
            if found is not None and found != value and (found or value):
                raise InputError(f"{key} in {self.where} is {found!r}, but only {value!r} is implemented")

    def refuse_others(self, known: Collection[str]) -> None:
        """For a file whose keys are a constructor's arguments, any of which may change the result."""
        if unknown := self._content.keys() - known:
            raise InputError(f"{self.where} has {min(unknown)!r}, which is not implemented")

    def assume(self, **values: Any) -> None:
        """For a family that lacks some of Llama's fields, or ignores them, or has other names for them."""
        self._content = self._content | values
        self._read |= set(values)

    def was_read(self, key: str) -> bool:
        return key in self._read

    def for_each_layer(self, key: str) -> list[Any]:
        count = self.count("num_hidden_layers")
        entries = self.get(key, list)
        if len(entries) != count:
            raise InputError(
                f"{key} in {self.where} has {len(entries)} entries, but there are {count} layers"
            )
        return entries

    def unread(self) -> list[str]:
        known = (key for key, value in self._content.items() if value and key not in self._read)
        return sorted(key for key in known if not _HARMLESS.fullmatch(key))
