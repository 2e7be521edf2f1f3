"""Isolated re-runs of a step."""
