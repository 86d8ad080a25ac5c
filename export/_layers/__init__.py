"""A decoder's graph, layer by layer."""
