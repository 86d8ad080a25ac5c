"""Keeps long prompts' caches on disk, so that they outlast the process."""
