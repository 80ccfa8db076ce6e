"""Rankers that find their own documents: the first stage, corpus searches and run files."""
