"""A report as plain data, text, a page or a plot. Nothing here imports torch."""
