"""The page at the server's root, on which to try a model."""
