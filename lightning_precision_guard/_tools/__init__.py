"""Tools that need no guard in a Trainer: doctor, audit, compare, selftest and the demo."""
