"""Documents, queries, judgments, run files and eligibility."""
