"""Turns a conversation into a prompt, through the model's chat template."""
