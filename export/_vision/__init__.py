"""Builds the vision graph of a model that sees images. Each family has a file."""
