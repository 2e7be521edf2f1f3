"""The callback, the Fabric plugin and ``LoopGuard``. Each describes its framework, and hands over its steps."""
