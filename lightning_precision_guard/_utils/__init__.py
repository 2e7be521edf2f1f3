"""Helpers that know nothing of checks or of Lightning."""
