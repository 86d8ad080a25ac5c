"""Exports a model with optimum, and saves real images or speech as its inputs. Runs in optimum's venv.

The arguments are the checkpoint's folder, optimum's task, and the folder to write.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

SPOKEN = [
    "The weather will be cold and windy for the rest of the week.",
    "Please call me back when you get home from work.",
    "She bought three apples and a loaf of bread at the market.",
    "The train to the city leaves early in the morning.",
]
SAMPLE_RATE = 16000


def pixel_values(source: str) -> Any:
    from skimage import data
    from transformers import AutoImageProcessor

    photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    return AutoImageProcessor.from_pretrained(source)(photos, return_tensors="np").pixel_values


def speak(sentence: str) -> Any:
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", file.name, sentence], check=True)
        rate, samples = wavfile.read(file.name)
    return resample_poly(samples / 32768, SAMPLE_RATE, rate)


def input_features(source: str) -> Any:
    from transformers import AutoFeatureExtractor

    extract = AutoFeatureExtractor.from_pretrained(source)
    sounds = [speak(sentence) for sentence in SPOKEN]
    return extract(sounds, sampling_rate=SAMPLE_RATE, return_tensors="np").input_features


def main(source: str, task: str, folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(source, folder, task, library_name="transformers", do_validation=False)
    if task.startswith("image"):
        np.save(folder / "samples.npy", pixel_values(source))
    if "speech" in task:
        np.save(folder / "samples.npy", input_features(source))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
