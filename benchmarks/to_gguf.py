"""Writes a checkpoint as a GGUF file in bf16, for prepare.py, with llama.cpp's own converter.

It is a program of its own, since the converter needs llama.cpp's version of the package gguf.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import conversion
import gguf
import torch


def converter_class(checkpoint: Path) -> Any:
    config = conversion.ModelBase.load_hparams(checkpoint, False)
    return conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))


def convert_seeded(checkpoint: Path, output: Path) -> None:
    """The converter knows only published tokenizers, so the file gets none, and runs only on token ids."""
    kind = converter_class(checkpoint)
    # A seeded checkpoint has no layer that predicts further tokens.
    kind.no_mtp = True
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for path in [checkpoint / "config.json", *checkpoint.glob("model*")]:
            (folder / path.name).symlink_to(path.absolute())
        config = conversion.ModelBase.load_hparams(folder, False)
        if config["model_type"] == "granitemoehybrid":
            # The converter knows the published name of these layers, which transformers has changed.
            config["layer_types"] = [name.removeprefix("full_") for name in config["layer_types"]]
        converter = kind(folder, gguf.LlamaFileType.MOSTLY_BF16, output, hparams=config)
        # Mistral's converter hands its work to another.
        converter = getattr(converter, "impl", converter)
        vocabulary = converter.hparams["vocab_size"]
        # Gemma's converter cuts the embedding to the size of this file's vocabulary.
        tokenizer = {"model": {"vocab": list(range(vocabulary))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

        def set_only_size() -> None:
            converter.gguf_writer.add_tokenizer_model("none")
            converter.gguf_writer.add_vocab_size(vocabulary)

        converter.set_vocab = set_only_size
        # llama.cpp knows a DeepSeek model whose queries have no low rank by its published number of layers.
        if converter.hparams.get("q_lora_rank", 0) is None:
            converter.gguf_writer.add_q_lora_rank(0)
        converter.write()


def convert_vision(checkpoint: Path, output: Path, file_type: str) -> None:
    config = conversion.ModelBase.load_hparams(checkpoint, False)
    architecture = conversion.get_model_architecture(config, conversion.ModelType.MMPROJ)
    kind = conversion.get_model_class(architecture, mmproj=True)
    kind(checkpoint, gguf.LlamaFileType[f"MOSTLY_{file_type.upper()}"], output).write()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seeded", action="store_true", help="for a checkpoint that shapes.py has written")
    parser.add_argument("--vision", metavar="TYPE", help="write the vision part instead, as f16 or q8_0")
    arguments = parser.parse_args()
    with torch.inference_mode():
        if arguments.seeded:
            convert_seeded(arguments.checkpoint, arguments.output)
        elif arguments.vision:
            convert_vision(arguments.checkpoint, arguments.output, arguments.vision)
        else:
            kind = converter_class(arguments.checkpoint)
            kind(arguments.checkpoint, gguf.LlamaFileType.MOSTLY_BF16, arguments.output).write()


if __name__ == "__main__":
    main()
