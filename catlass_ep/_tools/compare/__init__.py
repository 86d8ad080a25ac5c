"""Finds where two ways to run a model part. docs/accuracy.md describes the method."""
