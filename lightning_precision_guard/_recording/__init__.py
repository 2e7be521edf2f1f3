"""The second way to compute a step again: record the torch calls of the real step, and make those again."""
