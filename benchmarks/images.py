"""Times the first token after an image, beside llama.cpp and transformers, and what an image costs others.

Exits with 1 if a target is missed.
"""

import argparse
import base64
import contextlib
import io
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openai
import prepare
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw
from report import Targets, print_markdown
from servers import llama_server, our_server
from turns import median_ratio, take_turns

import catlass_ep
from catlass_ep._provider.machine import cpu_name

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The width, the height and the file's format.
PICTURES = {
    "Screenshot": (1920, 1080, "PNG"),
    "Photo": (4032, 3024, "JPEG"),
    "Line of text": (900, 120, "PNG"),
}
QUESTION = "Describe this image."
OURS, OUR_SERVER, TRANSFORMERS = "catlass_ep", "catlass_ep serve", "transformers"
# llama.cpp's decoder is in its fastest format. Its vision part has these.
LLAMA_CPP = {"llama.cpp, Q8_0": "q8_0", "llama.cpp, F16": "f16"}

# Takes an image's file, and returns the prompt's length once the answer's first token has come.
Asker = Callable[[bytes], int]
_numbers = itertools.count()


def new_picture(width: int, height: int, kind: str) -> bytes:
    """Each differs from all before, so that no cache has it."""
    number = next(_numbers)
    colours = np.random.default_rng(number).integers(256, size=(9, 12, 3), dtype=np.uint8)
    image = Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)
    ImageDraw.Draw(image).text((20, 20), f"Picture number {number}", "black", font_size=width // 20)
    file = io.BytesIO()
    image.save(file, kind)
    return file.getvalue()


def messages_about(picture: bytes) -> list[Any]:
    url = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def ask_llm(llm: catlass_ep.LLM, picture: bytes) -> int:
    return llm.chat(messages_about(picture), max_new_tokens=1).prompt_tokens


def ask_server(url: str, picture: bytes) -> int:
    with openai.OpenAI(base_url=url, api_key="none") as client:
        usage = client.chat.completions.create(model="", messages=messages_about(picture), max_tokens=1).usage
    assert usage is not None
    return usage.prompt_tokens


def transformers_asker(dtype: torch.dtype) -> Asker:
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
    auto_processor: Any = transformers.AutoProcessor
    processor = auto_processor.from_pretrained(MODEL)
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)

    def ask(picture: bytes) -> int:
        inputs = processor(text=text, images=[Image.open(io.BytesIO(picture))], return_tensors="pt").to(dtype)
        model.generate(**inputs, max_new_tokens=1)
        return len(inputs["input_ids"][0])

    return ask


def projector(kind: str) -> Path:
    """llama.cpp's file for the vision part."""
    path = prepare.WORK / Path(MODEL).name / f"mmproj-{kind}.gguf"
    if not path.exists():
        for name in ("preprocessor_config.json", "processor_config.json"):
            hf_hub_download(MODEL, name)
        prepare.convert_to_gguf(MODEL, prepare.WORK, path, f"--vision={kind}")
    return path


@contextlib.contextmanager
def askers(export: Path, threads: int) -> Iterator[dict[str, Asker]]:
    torch.set_num_threads(threads)
    decoder = prepare.gguf(MODEL, prepare.WORK, "Q4_0")
    with contextlib.ExitStack() as servers:
        found: dict[str, Asker] = {OURS: partial(ask_llm, catlass_ep.LLM(export, threads=threads))}
        found[OUR_SERVER] = partial(ask_server, servers.enter_context(our_server(export, threads)))
        for name, kind in LLAMA_CPP.items():
            url = servers.enter_context(llama_server(decoder, threads, "--mmproj", str(projector(kind))))
            found[name] = partial(ask_server, url)
        found[f"{TRANSFORMERS}, bf16"] = transformers_asker(torch.bfloat16)
        found[f"{TRANSFORMERS}, fp32"] = transformers_asker(torch.float32)
        yield found


def longest_pauses(llm: catlass_ep.LLM) -> tuple[float, float]:
    """The longest wait for a stream's next token: by itself, and while another call's photo is read."""

    def longest(is_over: Callable[[], bool]) -> float:
        arrivals = []
        for _ in llm.stream([1], 4000, ignore_eos=True, speculate=False):
            arrivals.append(time.perf_counter())
            if is_over():
                break
        return float(np.diff(arrivals).max())

    end = time.perf_counter() + 2
    alone = longest(lambda: time.perf_counter() > end)
    with ThreadPoolExecutor() as threads:
        return alone, longest(threads.submit(ask_llm, llm, new_picture(*PICTURES["Photo"])).done)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    export = prepare.default_export(MODEL, prepare.WORK)
    targets = Targets()
    rows = []
    with askers(export, arguments.threads) as contenders:
        lengths: dict[str, int] = {}

        def timed(name: str, shape: tuple[int, int, str]) -> float:
            picture = new_picture(*shape)
            start = time.perf_counter()
            lengths[name] = contenders[name](picture)
            return time.perf_counter() - start

        for name in contenders:
            timed(name, PICTURES["Line of text"])
        for title, shape in PICTURES.items():
            timers = [partial(timed, name, shape) for name in contenders]
            seconds = dict(zip(contenders, take_turns(timers, arguments.turns), strict=True))
            rows.append(
                [title, *(f"{statistics.median(seconds[name]):.2f} ({lengths[name]})" for name in seconds)]
            )
            for peer, ours, target in [("llama.cpp", OUR_SERVER, 2), (TRANSFORMERS, OURS, 3)]:
                ratios = [
                    median_ratio(seconds[name], seconds[ours]) for name in seconds if name.startswith(peer)
                ]
                targets.at_least(f"{title}: over the faster of {peer}", min(ratios), target)
    print(
        f"Seconds to the first token, and the prompt's tokens, on {arguments.threads} threads of {cpu_name()}"
    )
    print_markdown(["Image", *contenders], rows)
    alone, beside = longest_pauses(catlass_ep.LLM(export, threads=arguments.threads))
    targets.at_most(f"A stream's longest pause beside a photo, in seconds ({alone:.2f} alone)", beside, 0.25)
    targets.print_and_exit()


if __name__ == "__main__":
    main()
