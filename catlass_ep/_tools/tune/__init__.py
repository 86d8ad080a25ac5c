"""Finds the fastest right kernels, or the fastest precisions within an error, and writes the tuning file."""
