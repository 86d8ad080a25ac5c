"""Shows a checkpoint with a PEFT adapter of the LoRA kind as one checkpoint."""
