"""Norms, gates and quantizers, which work on one row at a time."""
