"""Turns the images of a conversation into the tokens and the pixels that a model takes."""
