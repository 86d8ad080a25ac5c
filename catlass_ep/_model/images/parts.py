"""The images among a message's parts. A chat template gets a *slot*, a secret word, in place of each."""

import os
import re
import sys
import uuid
from collections.abc import Mapping
from typing import Any, NamedTuple

from catlass_ep._base.errors import InputError

# Only letters and digits, so that it survives a template's escaping and trimming. No message can spell it.
_SECRET = f"i{uuid.uuid4().hex}"
SLOT = re.compile(rf"{_SECRET}(\d+)i")


class GivenImage(NamedTuple):
    name: str  # for errors
    source: Any  # a data: URL, a path, a file's bytes, or a Pillow image


def slot_for(index: int) -> str:
    return f"{_SECRET}{index}i"


def image_in(part: Any, name: str) -> GivenImage | None:
    """The image that a part is or holds, in OpenAI's form or in that of transformers."""
    if isinstance(part, bytes | os.PathLike) or is_pillow_image(part):
        return GivenImage(name, part)
    if not isinstance(part, Mapping) or part.get("type") not in ("image", "image_url"):
        return None
    if part["type"] == "image":
        source = next((part[key] for key in ("image", "path", "url") if part.get(key) is not None), None)
    else:
        source = part.get("image_url")
        source = source.get("url") if isinstance(source, Mapping) else source
    if not (isinstance(source, str | bytes | os.PathLike) or is_pillow_image(source)):
        found = f"missing from the part {part!r:.60}" if source is None else f"a {type(source).__name__}"
        raise InputError(f"{name} is {found}, but must be a data: URL, a path, bytes or a Pillow image")
    return GivenImage(name, source)


def is_pillow_image(value: object) -> bool:
    # Whoever has such an image has imported Pillow. Nobody else needs to wait for that.
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)
