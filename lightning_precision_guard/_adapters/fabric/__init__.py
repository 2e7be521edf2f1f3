"""The adapter for Fabric."""
