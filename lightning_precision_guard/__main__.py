"""``python -m lightning_precision_guard``, the same as ``precision-guard``."""

from ._command import main

if __name__ == "__main__":
    raise SystemExit(main())
