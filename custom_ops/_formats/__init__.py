"""The formats of quantized weights, one to a file. csrc/formats/ has their twins."""
