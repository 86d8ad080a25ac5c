"""What a family's file reads, and what it gives."""

from dataclasses import dataclass
from typing import Any, Literal

import onnx_ir as ir

from catlass_ep._base.arrays import Array
from catlass_ep._base.errors import InputError
from catlass_ep._model.images.settings import ImageText
from catlass_ep._model.images.sizing import Sizing
from catlass_ep.export._families.description import DecoderConfig
from catlass_ep.export._families.fields import ConfigFields


@dataclass(frozen=True)
class VisionConfigs:
    model: ConfigFields
    vision: ConfigFields
    processor: ConfigFields  # the settings of the image processor, and those of the processor around it
    decoder: DecoderConfig
    tokenizer: Any

    def token(self, key: str) -> str:
        """The text of the token whose id the model's config has under this key."""
        id_ = self.model.count(key, lowest=0)
        if (text := self.tokenizer.backend_tokenizer.id_to_token(id_)) is None:
            raise InputError(f"{key} in {self.model.where} is {id_}, but the tokenizer has no such token")
        return str(text)


@dataclass(frozen=True, kw_only=True)
class VisionPart:
    embeddings: ir.Value  # [image tokens, the decoder's hidden size]
    sizing: Sizing
    text: ImageText
    # In which of the decoder's layers the tokens of an image all see each other.
    sees_ahead: Literal["none", "windowed", "all"] = "none"
    pair_axes: Array | None = None  # if the decoder turns an image's tokens by their rows and columns
    stand_in_id: int | None = None  # if the decoder must get another id than the placeholder's
