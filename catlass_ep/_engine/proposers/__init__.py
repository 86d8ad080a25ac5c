"""Speculative decoding: proposers guess the next tokens, and one step checks several guesses at once."""
