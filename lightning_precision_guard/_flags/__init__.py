"""torch's precision switches: reading, overriding and watching them, and probing what a device makes of them."""

from .switches import (
    HAS_TREE,
    Flags,
    all_strict,
    allows_tf32,
    as_flags,
    fingerprint,
    overdue,
    read,
    restore,
    snapshot,
    turned_off,
)

__all__ = [
    "HAS_TREE",
    "Flags",
    "all_strict",
    "allows_tf32",
    "as_flags",
    "fingerprint",
    "overdue",
    "read",
    "restore",
    "snapshot",
    "turned_off",
]
