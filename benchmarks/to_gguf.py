"""Writes a checkpoint as a GGUF file in bf16, for prepare.py, with llama.cpp's own converter.

It is a program of its own, since the converter needs llama.cpp's version of the package gguf.
"""

import argparse
from pathlib import Path
from typing import Any

import conversion
import gguf
import torch


def write_only_vocabulary_size(converter: Any) -> None:
    converter.gguf_writer.add_tokenizer_model("none")
    converter.gguf_writer.add_vocab_size(converter.hparams["vocab_size"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seeded", action="store_true", help="the file will run only on token ids")
    arguments = parser.parse_args()
    config = conversion.ModelBase.load_hparams(arguments.checkpoint, False)
    kind = conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))
    if arguments.seeded:
        # The converter knows only published tokenizers, and expects any layer that predicts further tokens.
        kind.set_vocab = write_only_vocabulary_size
        kind.no_mtp = True
    with torch.inference_mode():
        kind(arguments.checkpoint, gguf.LlamaFileType.MOSTLY_BF16, arguments.output).write()


if __name__ == "__main__":
    main()
