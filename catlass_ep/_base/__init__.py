"""Errors, validation, files, arrays and progress bars. Every other package may use these."""
