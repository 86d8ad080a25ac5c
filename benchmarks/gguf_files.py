"""Writes llama.cpp's files, with its own converter and quantizer. ``source`` is what prepare.py has built."""

import ctypes
import sys
from pathlib import Path
from typing import Any

from runtimes import import_llama_cpp


def convert(source: Path, checkpoint: Path, path: Path, with_tokenizer: bool) -> None:
    """Keeps the weights in bf16. Without a tokenizer, the file runs only on token ids."""
    import torch

    inner = source / "vendor" / "llama.cpp"
    sys.path[:0] = [str(inner), str(inner / "gguf-py")]
    import conversion
    import gguf

    def write_only_vocabulary_size(converter: Any) -> None:
        converter.gguf_writer.add_tokenizer_model("none")
        converter.gguf_writer.add_vocab_size(converter.hparams["vocab_size"])

    config = conversion.ModelBase.load_hparams(checkpoint, False)
    kind = conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))
    if not with_tokenizer:
        # The converter knows only published tokenizers, and expects any layer that predicts further tokens.
        kind.set_vocab = write_only_vocabulary_size
        kind.no_mtp = True
    with torch.inference_mode():
        kind(checkpoint, gguf.LlamaFileType.MOSTLY_BF16, path).write()


def quantize(source: Path, wide: Path, path: Path, quant: str) -> None:
    llama = import_llama_cpp(source)
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quant}")
    if llama.llama_model_quantize(bytes(wide), bytes(path), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {wide} to {quant}")
