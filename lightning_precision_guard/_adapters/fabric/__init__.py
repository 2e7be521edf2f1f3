"""The adapter for Fabric."""

from .. import import_keeping_logger

import_keeping_logger("lightning")
