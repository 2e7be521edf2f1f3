"""``precision-guard run --watch``: replaces functions of a program, as it defines them, with watched ones.

This package is imported as each of the program's processes starts. So it imports only the standard library until a
watched function is called.
"""
