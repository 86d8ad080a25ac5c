"""Finds the fastest right kernel for each kind of node, and writes the tuning file."""
