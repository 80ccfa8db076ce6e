"""Derives judgments and boosts from impression and outcome logs."""
