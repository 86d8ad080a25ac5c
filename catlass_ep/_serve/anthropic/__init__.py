"""Anthropic's API: its request bodies, responses and errors."""
