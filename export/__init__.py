"""Exporters: torch modules and Hugging Face checkpoints to ONNX graphs of ``ai.catlass`` operators."""

from catlass_ep.export._llm import export_llm
from catlass_ep.export._module import export

__all__ = ["export", "export_llm"]
