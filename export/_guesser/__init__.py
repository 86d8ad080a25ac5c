"""Learns a guesser from text that the model writes itself."""
