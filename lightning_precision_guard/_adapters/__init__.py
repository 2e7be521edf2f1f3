"""The only code, beside ``cli``, that imports Lightning."""
