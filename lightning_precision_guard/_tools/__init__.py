"""The command and its tools, the entry points, and the functions that need no guard in a Trainer."""

VARIABLE = "PRECISION_GUARD"
"""The environment variable that adds a guard to each Trainer and Fabric."""
