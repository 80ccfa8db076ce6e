"""Recommendation feeds: a dataset from an interaction log, in which a user's history is a query."""
