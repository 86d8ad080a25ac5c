"""The peers' quantized models, for quality.py to score as it scores ours."""

from pathlib import Path

import onnxruntime as ort
import prepare
from runtimes import LlamaCpp, Setup

import catlass_ep
from catlass_ep._model.folder import open_folder
from catlass_ep._tools.compare import predictions

LLAMA_CPP = ("IQ4_NL", "Q4_K_M", "Q5_K_M")
GENAI = {"int4": [], "k_quant_last": ["algo_config=k_quant_last"]}
_THREADS = 2
# The model's own text for the importance matrix: this many samples, of so many tokens.
_SAMPLES, _SAMPLE_TOKENS = 24, 256


def export(name: str, model: str, work: Path) -> Path:
    if name in GENAI:
        return prepare.build_with_genai(prepare.checkpoint(model, prepare.WORK), work / name, GENAI[name])
    path = work / f"calibrated-{name}.gguf"
    wide = prepare.bf16_gguf(model, prepare.WORK)
    quantizer = prepare.llama_program(prepare.WORK, "llama-quantize")
    prepare.run(quantizer, "--imatrix", _importance_matrix(model, wide), wide, path, name)
    return path


def _importance_matrix(model: str, wide: Path) -> Path:
    matrix = wide.with_name("imatrix.gguf")
    if not matrix.exists():
        llm = catlass_ep.LLM(prepare.our_export(model, prepare.WORK, "w8a8"))
        prompts = [f"Write about anything. This is text number {number}." for number in range(_SAMPLES)]
        text = wide.with_name("sampled.txt")
        samples = llm.generate(prompts, _SAMPLE_TOKENS, temperature=1, seed=0, ignore_eos=True)
        text.write_text("\n".join(samples), "utf-8")
        program = prepare.llama_program(prepare.WORK, "llama-imatrix")
        prepare.run(program, "-m", wide, "-f", text, "-o", matrix, "--no-ppl")
    return matrix


def predictor(path: Path) -> predictions.Predictor:
    """Each peer runs its own file."""
    if path.is_dir():
        session = ort.InferenceSession(path / "model.onnx", providers=["CPUExecutionProvider"])
        return predictions.predictor(open_folder(path), session)
    engine = LlamaCpp(Setup("llama.cpp", str(path), _THREADS, llama_cpp=str(prepare.llama_cpp(prepare.WORK))))
    return lambda window: engine.logits(list(window))
