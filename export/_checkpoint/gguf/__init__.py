"""A GGUF file of llama.cpp, seen as the checkpoint that it was converted from."""
