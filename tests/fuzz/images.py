"""Spoils image files, the requests that hold them, and the settings of models that see."""

import asyncio
import base64
import json
import shutil

from cases import pick
from models import SEEING_EXPORT
from PIL import ExifTags, Image
from seeing_models import asking, file_bytes, noise

import catlass_ep
from fuzz.files import outcome, spoil_bytes, spoil_json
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


def checkpoint_trial(rng, folders):
    source = pick(rng, *sorted(path for name, path in folders.items() if name.startswith("seeing")))
    shutil.rmtree(folders["scratch"] / "copy", ignore_errors=True)
    folder = shutil.copytree(source, folders["scratch"] / "copy")
    path = pick(rng, folder / "config.json", *folder.glob("*processor_config.json"))
    content = json.loads(path.read_text())
    # The text part has a fuzzer of its own.
    kept = {key: content.pop(key) for key in ("text_config", "architectures", "model_type") if key in content}
    section = pick(rng, content, *[content.get("vision_config", content)] * 2)
    section |= spoiled if isinstance(spoiled := spoil_json(rng, section), dict) else {}
    path.write_text(json.dumps(content | kept))

    def export_and_see():
        out = catlass_ep.export.export_llm(folder, folders["scratch"] / "seeing", method="rtn")
        catlass_ep.LLM(out, threads=2).chat(asking(noise(30, 20), "a"), max_new_tokens=1)

    return outcome(export_and_see)
