"""Spoils image files, and the requests that hold them."""

import asyncio
import base64
import json

from cases import pick
from models import SEEING_EXPORT
from PIL import ExifTags, Image
from seeing_models import file_bytes, noise

from fuzz.files import spoil_bytes, spoil_json
from fuzz.server import app_for, call

FORMS = [("PNG", "RGBA"), ("PNG", "P"), ("JPEG", "RGB"), ("JPEG", "CMYK"), ("WEBP", "RGB"), ("GIF", "P")]
FORMS += [("TIFF", "L"), ("BMP", "RGB"), ("AVIF", "RGB")]


def trial(rng, _):
    kind, mode = pick(rng, *FORMS)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = pick(rng, 1, 6)
    content = file_bytes(noise(pick(rng, 1, 9), 7).convert(mode), kind, exif=exif.tobytes())
    spoils_image = pick(rng, True, True, False)
    data = base64.b64encode(spoil_bytes(rng, content) if spoils_image else content).decode()
    url = f"data:image/png;base64,{data}"
    path, turns, limit, part = pick(
        rng,
        ("chat/completions", "messages", "max_tokens", {"type": "image_url", "image_url": {"url": url}}),
        ("messages", "messages", "max_tokens", {"type": "image", "source": {"type": "base64", "data": data}}),
        ("responses", "input", "max_output_tokens", {"type": "input_image", "image_url": url}),
    )
    body = {turns: [{"role": "user", "content": [part if spoils_image else spoil_json(rng, part)]}], limit: 2}
    status, text = asyncio.run(call(app_for(SEEING_EXPORT), path, json.dumps(body).encode()))
    assert status in (200, 400), text
    return "ran" if status == 200 else "refused"
