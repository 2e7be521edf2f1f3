"""Strict FP32: regions of code that run in full precision, forward and backward.

A *region* is one stay in strict FP32, and ``execution.py`` opens every one of them. A *mark* makes a module, a function
or a statement open a region whenever it runs, and ``mark_registry.py`` counts the marks. Both have a
``Strength``.
"""
