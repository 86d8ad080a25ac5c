"""Maps the nodes of any torch module onto our operators."""
