"""Reranks live queries with the rankers that an experiment evaluates."""
