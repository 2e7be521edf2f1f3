"""The adapter for Fabric."""

from ..lightning_imports import import_keeping_logger

import_keeping_logger("lightning")
