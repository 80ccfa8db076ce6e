"""Probes alter a ranker's input and rank again."""
