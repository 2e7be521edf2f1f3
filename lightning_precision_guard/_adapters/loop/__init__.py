"""The adapter for a loop of the user's own, which imports no Lightning. Fabric's adapter builds on it."""
