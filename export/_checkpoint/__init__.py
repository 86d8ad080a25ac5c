"""Where a model comes from: a folder, the hub or a transformers model in memory."""
