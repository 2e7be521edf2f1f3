"""Isolated re-runs of a step, and their comparison."""
