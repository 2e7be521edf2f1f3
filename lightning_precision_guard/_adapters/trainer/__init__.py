"""The adapter for the Trainer."""

from ..lightning_imports import import_keeping_logger

import_keeping_logger("lightning")
