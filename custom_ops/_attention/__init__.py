"""The attention ops, and what they share."""
