"""Decides when to check, reacts to a divergence, and keeps the guard's saved state."""

from .._legacy import add_moved_modules

add_moved_modules(__name__)
