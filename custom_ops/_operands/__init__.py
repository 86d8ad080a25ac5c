"""How the general ops store a matrix: its elements and its layout."""
