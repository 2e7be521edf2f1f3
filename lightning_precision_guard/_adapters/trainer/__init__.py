"""The adapter for the Trainer."""
