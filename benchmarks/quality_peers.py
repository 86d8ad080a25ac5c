"""The peers' quantized models, for quality.py to score as it scores ours.

llama.cpp's need llama-imatrix, llama-quantize and convert_hf_to_gguf.py on the PATH, and the package gguf.
"""

import shutil
import sys
from functools import partial
from pathlib import Path

import onnxruntime as ort
import prepare
import torch
import transformers

import catlass_ep
from catlass_ep._model.folder import open_folder
from catlass_ep._tools.compare import predictions
from catlass_ep._tools.compare.source import Source

LLAMA_CPP = ("IQ4_NL", "Q4_K_M", "Q5_K_M")
GENAI = {"int4": [], "k_quant_last": ["algo_config=k_quant_last"]}


def export(name: str, checkpoint: Path, work: Path) -> Path:
    if name in GENAI:
        return prepare.build_with_genai(checkpoint, work / name, GENAI[name])
    wide, text, importance = work / "f16.gguf", work / "sampled.txt", work / "imatrix.dat"
    if not importance.exists():
        converter = shutil.which("convert_hf_to_gguf.py") or sys.exit(__doc__)
        prepare.run(sys.executable, converter, checkpoint, "--outtype=f16", "--outfile", wide)
        # As much of the model's own text as our default method calibrates on.
        llm = catlass_ep.LLM(prepare.our_export(str(checkpoint), work, "w8a8"))
        samples = (
            llm.generate("Write about anything.", 256, temperature=1, seed=seed, ignore_eos=True)
            for seed in range(24)
        )
        text.write_text("\n".join(samples), "utf-8")
        # Older converters lose the rotary base under transformers 5, so the checkpoint's config counts.
        base = transformers.AutoConfig.from_pretrained(checkpoint).rope_parameters["rope_theta"]
        prepare.run(
            "llama-imatrix",
            "-m",
            wide,
            "-f",
            text,
            "-o",
            importance,
            "--no-ppl",
            "--rope-freq-base",
            str(base),
        )
    prepare.run("llama-quantize", "--imatrix", importance, wide, work / f"{name}.gguf", name)
    return work / f"{name}.gguf"


def predictor(path: Path, checkpoint: Path) -> predictions.Predictor:
    if path.is_dir():
        session = ort.InferenceSession(path / "model.onnx", providers=["CPUExecutionProvider"])
        return predictions.predictor(open_folder(path), session)
    # Its weights, decoded. That spares it the rounding of its activations.
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    model = load(checkpoint)
    model.load_state_dict(load(path.parent, gguf_file=path.name).state_dict())
    return Source(model, model.config.vocab_size).logits
