"""A model's folder: its config, its tokenizer and its chat template."""
