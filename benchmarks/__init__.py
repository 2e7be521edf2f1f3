"""Measures what the guard costs in time and memory. See README.md."""
