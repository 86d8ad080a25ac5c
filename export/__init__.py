"""Exporters: torch modules and Hugging Face checkpoints to ONNX graphs of ``ai.catlass`` operators."""

from catlass_ep.export._llm import export_llm
from catlass_ep.export._module import export
from catlass_ep.export._report import ExportReport
from catlass_ep.export._verify import PassVerificationError
from catlass_ep.export._verify_options import set_verify_golden_data, set_verify_options

__all__ = [
    "ExportReport",
    "PassVerificationError",
    "export",
    "export_llm",
    "set_verify_golden_data",
    "set_verify_options",
]
