"""The paths for search: embeddings, reranking and tokenizing."""
