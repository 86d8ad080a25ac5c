"""Derives a graph of stock ops, which needs no plugin, from the padded graph."""
