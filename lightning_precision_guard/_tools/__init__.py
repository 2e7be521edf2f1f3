"""The command and its tools, the entry points, and the functions that need no guard in a Trainer."""
