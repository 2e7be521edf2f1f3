"""The adapter for the Trainer."""

from .. import import_keeping_logger

import_keeping_logger("lightning")
