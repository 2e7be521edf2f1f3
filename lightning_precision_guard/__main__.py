"""``python -m lightning_precision_guard``, the same as ``precision-guard``."""

from ._tools.main import main

if __name__ == "__main__":
    raise SystemExit(main())
