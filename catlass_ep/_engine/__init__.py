"""Turns requests into tokens. `engine.Engine` is the way in."""
