"""Tools that need no guard in a Trainer: doctor, audit, compare and the demo."""
