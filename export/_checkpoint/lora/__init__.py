"""Reads PEFT's adapters of the LoRA kind: to merge one into its checkpoint, or to run it beside an export."""
