"""Rankers trained on the judgments, and scored only on queries that they have not seen."""
