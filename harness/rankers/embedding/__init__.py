"""Text to unit vectors, by a local model or an embeddings endpoint."""
