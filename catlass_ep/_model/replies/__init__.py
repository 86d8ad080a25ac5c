"""Parses, constrains and writes a model's reply, all from one description of its format."""
