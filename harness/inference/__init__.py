"""Local models: where they run, how they are loaded, and what they truncate."""
