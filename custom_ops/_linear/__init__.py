"""The ops that read a decoder's weights."""
