"""Reads a Hugging Face config as a description of its decoder."""
