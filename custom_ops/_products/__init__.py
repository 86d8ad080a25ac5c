"""The general matrix products."""
