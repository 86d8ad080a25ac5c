"""Real text, images and speech as inputs for the files of onnx_files.py."""

import json
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import onnxruntime as ort
import prompts
from tokenizers import Tokenizer

Feeds = dict[str, Any]
SENTENCES = [sentence for kind in prompts.KINDS.values() for sentence in kind]
_MOST_SPOKEN_TOKENS = 40
_KOKORO_PHONEMES = "ðə wˈɛðɚ wɪl biː kˈoʊld."  # noqa: RUF001


def _tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    return tokenizer


def _text_feeds(session: ort.InferenceSession, ids: Any) -> Feeds:
    given = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {value.name: given[value.name] for value in session.get_inputs()}


def passages(session: ort.InferenceSession, folder: Path, batch: int, tokens: int) -> Feeds:
    """The starts of the longest pages of Python's built-in help."""
    tokenizer = _tokenizer(folder)
    tokenizer.enable_truncation(tokens)
    pages = sorted(topics.values(), key=len)[-batch:]
    ids = [tokenizer.encode(" ".join(page.split())).ids for page in pages]
    return _text_feeds(session, np.array(ids, np.int64))


def sentences(session: ort.InferenceSession, folder: Path) -> list[Feeds]:
    encodings = _tokenizer(folder).encode_batch(SENTENCES)
    return [_text_feeds(session, np.array([encoding.ids], np.int64)) for encoding in encodings]


def samples(session: ort.InferenceSession, folder: Path) -> list[Feeds]:
    """Each photo for a vision model, or each spoken sentence for Whisper's encoder."""
    name = session.get_inputs()[0].name
    return [{name: sample[None]} for sample in np.load(folder / "samples.npy")]


def stacked(feeds: list[Feeds]) -> Feeds:
    return {name: np.concatenate([one[name] for one in feeds]) for name in feeds[0]}


def phonemes(folder: Path) -> Feeds:
    """For Kokoro. Its voice is seeded, which changes the sound but not the work."""
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    ids = [0, *(vocabulary[phoneme] for phoneme in _KOKORO_PHONEMES), 0]
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return {"input_ids": np.array([ids], np.int64), "style": style, "speed": np.ones(1, np.float32)}


class WhisperDecoding:
    """Greedy decoding on optimum's merged decoder. `feeds` are the inputs of the next step."""

    def __init__(self, decoder: ort.InferenceSession, folder: Path, encoded: Any) -> None:
        self._decoder = decoder
        self._tokenizer = _tokenizer(folder)
        start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        ids = [self._tokenizer.token_to_id(token) for token in start]
        self.feeds: Feeds = {
            "input_ids": np.array([ids] * len(encoded), np.int64),
            "encoder_hidden_states": encoded,
            "use_cache_branch": np.array([False]),
        }
        for value in decoder.get_inputs():
            if value.name.startswith("past_key_values"):
                _, heads, _, width = value.shape
                self.feeds[value.name] = np.zeros((len(encoded), heads, 0, width), np.float32)

    def step(self) -> int:
        """Returns the first sequence's new token."""
        names = [value.name for value in self._decoder.get_outputs()]
        outputs = dict(zip(names, self._decoder.run(None, self.feeds), strict=True))
        is_first = not self.feeds["use_cache_branch"][0]
        for name, value in outputs.items():
            # Only the first step computes the keys and values of the sound.
            if ".decoder." in name or (is_first and ".encoder." in name):
                self.feeds[name.replace("present", "past_key_values")] = value
        self.feeds["use_cache_branch"] = np.array([True])
        self.feeds["input_ids"] = outputs["logits"][:, -1:].argmax(-1)
        return int(self.feeds["input_ids"][0, 0])

    def transcript(self) -> str:
        end = self._tokenizer.token_to_id("<|endoftext|>")
        tokens = [self.step()]
        while tokens[-1] != end and len(tokens) < _MOST_SPOKEN_TOKENS:
            tokens.append(self.step())
        return str(self._tokenizer.decode(tokens)).strip()
