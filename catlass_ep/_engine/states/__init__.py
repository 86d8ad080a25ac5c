"""The kinds of state that a layer can keep from token to token, one to a file."""
