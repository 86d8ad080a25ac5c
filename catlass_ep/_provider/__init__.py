"""The plugin library, and onnxruntime sessions that run on it."""
