"""Exporters: torch modules and Hugging Face checkpoints to ONNX graphs of ``ai.catlass`` operators."""

from catlass_ep.export._guesser.learning import LearnReport, learn_guesser
from catlass_ep.export._llm import export_llm
from catlass_ep.export._module import export
from catlass_ep.export._modules.report import ExportReport
from catlass_ep.export._verify.options import set_verify_golden_data, set_verify_options
from catlass_ep.export._verify.verifier import PassVerificationError

__all__ = [
    "ExportReport",
    "LearnReport",
    "PassVerificationError",
    "export",
    "export_llm",
    "learn_guesser",
    "set_verify_golden_data",
    "set_verify_options",
]
