"""The callback, the Fabric plugin and ``LoopGuard``. Each describes its framework, and hands over its steps."""

from .._legacy import add_moved_modules

add_moved_modules(__name__)
