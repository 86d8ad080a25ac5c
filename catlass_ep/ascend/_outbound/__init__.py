"""The back end: runs the provider's matmul, attention and norm nodes through torch_npu."""
